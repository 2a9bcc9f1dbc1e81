"""A run's end: odd names, lost files, failed writes, and the warnings once more."""

import csv
import hashlib
import json
import shutil
from urllib.parse import quote

import numpy as np
import pytest
from conftest import Run, clients_of

from simulator.cli.main import main
from simulator.errors import RunError
from simulator.evaluation.evaluator import Evaluator
from simulator.job import loop
from simulator.runs import summary

SMALL = "rounds=2 partition.clients=4 model=linear"
NAMES = ["я" * 55, "я" * 55 + "2", "x" * 243, "a\r=1+1", "\x1b[2Jb\nwarning: c", "d\0e", "\ud800", "y" * 140_000]


def fedstack(*words):
    return main([*" ".join(map(str, words)).split(), "device=cpu", "nprocs=1"])


def test_a_clients_name_never_fails_a_run(run, npz, tmp_path, capsys):
    arrays = clients_of([5] * len(NAMES))
    data = npz(**arrays | {"client": np.array(NAMES)[arrays["client"]]}) + " data.test_fraction=0.2"
    result = run(data, "algorithm=fedper rounds=1")
    escaped = quote(NAMES[0])
    shortened = f"{escaped[:180]}+{hashlib.sha256(escaped.encode()).hexdigest()[:16]}"
    assert len(result.personal) == len(NAMES) and {shortened, "x" * 243, "a%0D%3D1%2B1"} < result.personal.keys()
    assert (result.path / "report.html").exists()
    table = (result.path / "clients.csv").read_bytes().decode().replace(NAMES[-1], "y")
    rows = list(csv.reader(table.splitlines(keepends=True)))
    assert len(rows) == 1 + len(NAMES) and {*NAMES[:5]} < {row[0] for row in rows}


def test_control_characters_stay_off_the_terminal(npz, tmp_path, capsys):
    arrays = clients_of([4, 4])
    data = npz(**arrays | {"client": np.array(["\x1b[2J\r\nb", "\x9bc\u202e"])[arrays["client"]]})
    assert main(["data", *data.split(), "--out", str(tmp_path / "split")]) == 0
    assert fedstack(data, f"local.lr=1e38 local.epochs=5 run_dir={tmp_path}/run") == 3
    shown = capsys.readouterr()
    assert r"\x1b[2J\r\nb" in shown.out and r"client \x" in shown.err
    assert all(line.isprintable() for line in (shown.out + shown.err).split("\n"))


@pytest.mark.parametrize("failing", ["personal weights", "callback"])
def test_the_model_is_saved_before_what_is_optional(run, tmp_path, monkeypatch, failing):
    def fail(*_):
        raise RunError("no room")

    overrides = "algorithm=fedper rounds=1 partition.clients=4"
    whole = run(overrides)
    if failing == "callback":
        overrides += " callbacks.any._target_=methods.Counter"
        monkeypatch.setattr(loop.Callbacks, "call", lambda _, event, *__: event == "on_round" and fail())
    else:
        monkeypatch.setattr(loop, "save_personal", fail)
    with pytest.raises(RunError, match="no room"):
        run(overrides, folder=tmp_path / "cut")
    assert Run(tmp_path / "cut").model_bytes == whole.model_bytes


@pytest.mark.parametrize("rounds", [0, 2])
def test_warnings_come_again_in_the_last_lines_and_on_the_page(run, monkeypatch, capsys, rounds):
    def score(self, models, score=Evaluator.score):
        self._fed.notes.warn("something came up")
        return score(self, models)

    monkeypatch.setattr(Evaluator, "score", score)
    result = run(SMALL, f"rounds={rounds} algorithm=local partition.unseen=0.3")
    *before, ending, _ = capsys.readouterr().out.splitlines()
    repeated = [line for line in result.log.splitlines() if line.startswith("warning: ")]
    assert ending.startswith("finished") and before[-len(repeated) :] == repeated
    assert "get no scores" in repeated[0] and "warning: something came up" in repeated
    page = (result.path / "report.html").read_text()
    assert page.count("get no scores") == page.count("something came up") == 1


def test_a_sweep_goes_on_past_lost_files(tmp_path, capsys):
    sweep = f"-m {SMALL} seed=0,1 run_dir={tmp_path} resume=auto"
    assert fedstack(sweep) == 0
    model = Run(tmp_path / "seed=1").model_bytes
    shutil.rmtree(tmp_path / "seed=0/checkpoints")
    (tmp_path / "seed=1/model.safetensors").unlink()
    assert fedstack(sweep) == 0
    assert "seed=0 has finished already" in capsys.readouterr().out
    assert Run(tmp_path / "seed=1").model_bytes == model
    assert fedstack(sweep, "local.lr=0.3") == 2
    assert fedstack(sweep, "rounds=3") == 1
    assert "seed=0 holds a finished run, but its checkpoints are gone" in capsys.readouterr().err
    assert [Run(tmp_path / f"seed={seed}").summary["round"] for seed in (0, 1)] == [2, 3]


def test_a_lost_model_of_an_earlier_best_round_is_named(run):
    overrides = f"{SMALL} local.lr=0 data.val_fraction=0.2 early_stop.metric=val/loss"
    path = run(overrides).path
    (path / "model.safetensors").unlink()
    with pytest.raises(RunError, match=r"model.safetensors is gone, which was that of the best round, 1"):
        run("resume=true", folder=path)


def test_a_cut_config_is_named(run, tmp_path, capsys):
    path = run(SMALL).path
    text = (path / "config.yaml").read_text()
    (path / "config.yaml").write_text(text[: text.index("partition:")])
    assert fedstack("eval", path) == 0
    assert "config.yaml is cut short or garbled, so the checkpoint's config is used" in capsys.readouterr().err
    shutil.rmtree(path / "checkpoints")
    assert fedstack("repeat", path, f"run_dir={tmp_path}/again") == main(["report", str(path)]) == 2
    assert capsys.readouterr().err.count("config.yaml is cut short or garbled") == 2
    (path / "config.yaml").write_text("profile: false\nmodel: &m {name: *m}")
    assert main(["report", str(path)]) == 2
    assert "config.yaml: its aliases recur" in capsys.readouterr().err


def test_a_run_that_has_lost_its_data_hints_at_the_key(run, npz, tmp_path, capsys):
    path = run(npz(**clients_of([5, 5])), "rounds=1 data.test_fraction=0.2").path
    (tmp_path / "data0.npz").rename(tmp_path / "moved.npz")
    for command in (f"eval {path}", f"repeat {path} run_dir={tmp_path}/again", f"run_dir={path} resume=true"):
        assert fedstack(command) == 2
        assert capsys.readouterr().err.count("add data.path=NEW_PLACE") == 1
        assert fedstack(command, f"data.path={tmp_path}/moved.npz") == 0


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_failed_write_at_start_up_is_recorded(run, tmp_path, monkeypatch, name):
    def replace_file(path, content, write=summary.replace_file):
        write(path / "missing" / "folder" if path.name == name else path, content)

    monkeypatch.setattr(summary, "replace_file", replace_file)
    with pytest.raises(RunError, match="can't write"):
        run(SMALL, folder=tmp_path / "run")
    ending = json.loads((tmp_path / "run/summary.json").read_text())
    assert ending["status"] == "failed" and name in ending["error"]
