"""The command as a user runs it, and the run folder that it leaves."""

import csv
import json
import os
import pty

import numpy as np
import pytest
from commands import LAUNCH, Command, torchrun
from conftest import Run, clients_of, config_of, custom
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from simulator.errors import ConfigError, Diverged
from simulator.job import job
from simulator.job.prepare import prepare

SHORT = "+experiment=fedprox rounds=3 local.epochs=2 pack_size=3"


@pytest.mark.slow
def test_torchrun_gives_the_bits_of_one_process(run, tmp_path):
    model = custom("NormedWithDropout +model.inputs=64 +model.classes=10")
    with Command(torchrun(3), f"-m {SHORT} {model} clients_per_round=2,20", tmp_path) as command:
        assert command.finish() == 0, command.err
    (sweep,) = (tmp_path / "runs").iterdir()
    for drawn in (2, 20):
        result = Run(sweep / f"clients_per_round={drawn}")
        assert result.summary["world_size"] == 3
        assert result.outcome == run(SHORT, model, f"clients_per_round={drawn}").outcome
    assert command.out.count("round 3/3") == 2


@pytest.mark.slow
def test_torchrun_refuses_bad_config_once(tmp_path):
    with Command(torchrun(2), "clients_per_round=999", tmp_path) as command:
        assert command.finish() != 0
    assert command.err.count("must be at most the 100 clients") == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_two_runs_at_once_listen_on_loopback_only(tmp_path):
    overrides = f"{SHORT} rounds=60 nprocs=2"
    with Command(LAUNCH, overrides, tmp_path) as one, Command(LAUNCH, overrides, tmp_path) as other:
        one.wait_for_round(1)
        sockets = [socket for process in one.family() for socket in process.net_connections()]
        assert sockets
        assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
        assert (one.finish(), other.finish(), one.err, other.err) == (0, 0, "", "")
    first, second = map(Run, (tmp_path / "runs").iterdir())
    assert first.outcome == second.outcome
    *_, result, where = one.out.splitlines()
    assert f"test/accuracy {first.summary['test/accuracy']:.4f}" in result
    assert (tmp_path / where.removeprefix("results are in ") / "summary.json").exists()
    assert "rank 0 on cpu; rank 1 on cpu" in one.out
    assert "\x1b" not in one.out


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    ours, theirs = pty.openpty()
    with Command(LAUNCH, f"{SHORT} nprocs=1", tmp_path, stdout=theirs) as command:
        assert command.finish() == 0
    screen = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert all(part in screen for part in ("━", "train/loss", "test/accuracy", "left", "results are in"))
    assert "round 1/3" not in screen


def test_the_run_folder(run):
    result = run(SHORT, "rounds=5 eval.every=2 data.val_fraction=0.2")
    assert [row["round"] for row in result.metrics if "test/accuracy" in row] == [2, 4, 5]
    last, summary = result.metrics[-1], result.summary
    assert {"train/loss", "val/loss", "personal/accuracy_worst10", "time/train", "time/aggregate"} <= set(last)
    assert last.items() <= summary.items()
    assert (summary["format"], summary["status"], summary["engine"]) == (1, "finished", "stacked")
    assert (result.config["engine"], result.config["schedule"]["rounds"]) == ("stacked", 5)
    assert "round 5/5" in result.log

    clients = list(csv.DictReader((result.path / "clients.csv").read_text().splitlines()))
    assert sum(int(row[f"{split}/samples"]) for row in clients for split in ("train", "val", "test")) == 1797
    scored = [(float(row["test/accuracy"]), int(row["test/samples"])) for row in clients if row["test/accuracy"]]
    accuracies, sizes = zip(*sorted(scored), strict=True)
    assert np.average(accuracies, weights=sizes) == pytest.approx(summary["test/accuracy"])
    assert np.mean(accuracies) == pytest.approx(summary["personal/accuracy"])
    assert np.mean(accuracies[:5]) == pytest.approx(summary["personal/accuracy_worst10"])

    events = EventAccumulator(str(result.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([row["train/loss"] for row in result.metrics])


def test_evaluating_changes_no_result(run):
    model = custom("NormedWithDropout +model.inputs=64 +model.classes=10")
    assert (
        run(SHORT, model, "eval.every=0").model_bytes == run(SHORT, model, "eval.metrics=[dissimilarity]").model_bytes
    )


def test_profiling_writes_a_trace_for_each_rank_and_changes_no_result(run):
    result = run(SHORT, "rounds=5 profile=true", nprocs=2)
    assert result.outcome == run(SHORT, "rounds=5").outcome
    for rank in (0, 1):
        names = [
            event["name"] for event in json.loads((result.path / f"profile/rank{rank}.json").read_text())["traceEvents"]
        ]
        assert names.count("server") == 3
        assert {"train", "aggregate", "evaluate", "aten::index_select"} <= set(names)


def test_nothing_in_a_folder_is_overwritten(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = run("rounds=1", folder=tmp_path).model_bytes
    with pytest.raises(ConfigError, match=r"already holds config\.yaml"):
        run("rounds=2", folder=tmp_path)
    with pytest.raises(ConfigError, match="is a file"):
        run("rounds=2", folder=tmp_path / "notes.txt" / "below")
    assert (Run(tmp_path).model_bytes, (tmp_path / "notes.txt").read_text()) == (before, "mine")


@pytest.mark.parametrize("nprocs", [1, 2])
@pytest.mark.parametrize("engine", ["stacked", "serial"])
def test_a_diverged_client_is_named(run, npz, tmp_path, engine, nprocs):
    arrays = clients_of([4] * 6)
    arrays["x"][arrays["client"] == 4] *= 1e37
    arrays["client"] = np.char.add("site", arrays["client"].astype(str))
    with pytest.raises(Diverged, match="round 1: client site4 diverged"):
        run(npz(**arrays), f"model=linear local.lr=1000 engine={engine}", nprocs=nprocs, folder=tmp_path / "run")
    assert Run(tmp_path / "run").summary["status"] == "diverged"
    assert not (tmp_path / "run/model.safetensors").exists()


def test_idle_ranks_get_one_warning(run):
    assert run("rounds=2 clients_per_round=9 pack_size=9", nprocs=3).log.count("pack_size=3 would fill them") == 1


def test_processes_follow_the_cores_and_the_work(monkeypatch):
    monkeypatch.setattr(job, "cores", lambda: 2)

    def processes(overrides):
        return prepare(config_of(f"+experiment=fedprox device=cpu {overrides}")).processes()

    heavy = "local.epochs=300"
    assert [processes(f"{heavy} {more}") for more in ("", "rounds=1", "threads=2", "pack_size=20")] == [2, 1, 1, 1]
    assert processes("rounds=99999") == 1, "a round is too short to share"
