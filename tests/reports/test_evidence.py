"""What a report must not pool, or read as whole: edited code, and metrics that were cut."""

import importlib
import re
import sys

import pytest
from conftest import contents

import simulator
from simulator.cli.main import main

NET = """
from torch import nn
import edited_layers

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), edited_layers.last())
"""
LAYERS = "from torch import nn\ndef last():\n    return nn.Identity()\n"
RUN = "rounds=1 partition.clients=4 model=custom model._target_=edited_net.net"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write the user's files, which are then loaded anew, as by a new process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(net=NET, layers=LAYERS):
        for name, text in {"edited_net": net, "edited_layers": layers}.items():
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    write()
    yield write
    write()


def report(capsys, *words):
    capsys.readouterr()
    assert main(["report", *map(str, words)]) == 0
    shown = capsys.readouterr()
    return [line.split() for line in shown.out.splitlines()[:-1]], shown.err


def test_runs_of_edited_code_are_not_pooled(run, write, tmp_path, capsys):
    run(RUN)
    write(net=f'"""Mine."""\nimport os  # Unused.\n{NET}\n\ndef other():\n    return os.name\n')
    run(RUN, "seed=1")
    rows, warnings = report(capsys, tmp_path)
    assert [row[1] for row in rows] == ["runs", "2"] and not warnings
    write(layers=LAYERS.replace("Identity", "Tanh"))
    run(RUN, "seed=1")
    rows, warnings = report(capsys, tmp_path)
    assert rows[0][0] == "code" and sorted(row[1] for row in rows[1:]) == ["1", "2"]
    assert "the code of edited_net.net differs between" in warnings and "repeats" not in warnings


def test_edited_code_is_neither_resumed_nor_scored_until_that_is_accepted(run, write, capsys):
    first = run(RUN)
    (before,) = first.summary["code"].values()
    assert "warning" not in run("resume=true rounds=2", folder=first.path).log
    write(net=NET.replace("(64, 10)", "(8 * 8, 10)"))
    files = contents(first.path)
    for command in (f"eval {first.path}", f"run_dir={first.path} resume=auto rounds=3"):
        assert main(command.split()) == 2
        assert re.search("the code of edited_net.net has changed.*accept_changes=true", capsys.readouterr().err)
    assert main(["eval", str(first.path), "accept_changes=true"]) == 0
    assert contents(first.path) == files
    run("resume=true rounds=3 accept_changes=true", folder=first.path)
    run("resume=true rounds=4", folder=first.path)
    assert first.summary["code"]["edited_net.net"].split("+")[:-1] == [before]
    write(layers=LAYERS.replace("Identity", "Tanh"))
    assert main(["eval", str(first.path)]) == 2


def test_an_edit_that_a_sweep_has_not_loaded_does_not_count(run, write, tmp_path):
    first = run(RUN)
    (tmp_path / "edited_layers.py").write_text(LAYERS.replace("Identity", "Tanh"))
    assert run(RUN, "seed=1").summary["code"] == first.summary["code"]


def test_a_live_object_is_known_by_its_own_code_and_not_its_script(write):
    script = "from torch import nn\nSEED = 0\nclass Net(nn.Linear):\n    def forward(self, x):\n"
    script += "        return super().forward(x.flatten(1))\n"
    hashes = []
    for text in (script, script.replace("SEED = 0", "SEED = 10"), script.replace("(1))", "(1)) * 2")):
        write(net=text)
        sys.path.insert(0, ".")
        model = importlib.import_module("edited_net").Net(64, 10)
        hashes.append(simulator.run("device=cpu rounds=0", model=model).summary["code"]["edited_net.Net"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_cut_metrics_make_a_target_unknown(run, capsys):
    result = run("rounds=5 partition.clients=4 model=linear")
    scores, file = [row["test/accuracy"] for row in result.metrics], result.path / "metrics.jsonl"
    assert scores == sorted(set(scores))
    lines = file.read_text().splitlines(keepends=True)
    for kept in ([*lines[:2], lines[2][:40]], [*lines[:2], lines[4]]):
        file.write_text("".join(kept))
        rows, warnings = report(capsys, result.path, "--target", scores[3])
        assert rows[1][-1] == "unknown" and "metrics.jsonl is whole only up to round 2 of 5" in warnings
        assert report(capsys, result.path, "--target", scores[1])[0][1][-1] == "2.0"
