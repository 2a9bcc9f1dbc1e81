"""A result belongs to the code, objects and data that made it."""

import argparse
import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import Run, clients_of, contents
from sweeping import SMALL, mishaps
from torch import nn

import simulator
from simulator.cli.main import main
from simulator.cli.sweeps import study
from simulator.config.plugins import Plugin
from simulator.job.states import State
from simulator.runs import checkpoints

METHOD = """
import simulator

class Mine(simulator.FedAvg):
    def update(self, pack, model):
        return pack.update(model, lr=RATE)
"""
MINE = "algorithm=custom algorithm._target_=mended.Mine"
STUDY = "axes: {seed: [0, 1]}\nmethods: {Plain: {}, Mine: {algorithm: custom, algorithm._target_: mended.Mine}}"
ARRAYS = tuple(clients_of([12] * 4).values())
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Write the user's algorithm, which is then loaded anew, as by a new process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(rate):
        Path("mended.py").write_text(METHOD.replace("RATE", str(rate)))
        sys.modules.pop("mended", None)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("mended", None)


def fedstack(*words):
    return main(" ".join(words).split())


def rows_of(capsys, *folders):
    capsys.readouterr()
    assert main(["report", *folders]) == 0
    return [line.split() for line in capsys.readouterr().out.partition("\nMean")[0].splitlines()]


def test_a_study_runs_a_mended_method_again_and_keeps_the_old_results(write, monkeypatch, capsys):
    reported = []
    monkeypatch.setattr(study, "write_report", lambda folders, *_: reported.append(folders))
    Path("mine.yaml").write_text(STUDY)
    root, command = Path("studies/mine/runs"), ("study mine.yaml nprocs=1", SMALL)
    write(0.0)
    assert fedstack(*command) == 0
    old, plain = Run(root / "Mine/seed=1").outcome, contents(root / "Plain")
    write(0.05)
    assert fedstack(*command) == 0
    assert "run again: the code of mended.Mine has changed" in capsys.readouterr().out
    assert contents(root / "Plain") == plain
    assert Run(root / "Mine/.stale-1-seed=1").outcome == old
    torch.testing.assert_close(Run(root / "Mine/seed=1").weights, Run(root / "Plain/seed=1").weights)
    assert len(reported[1]) == len(simulator.load_runs(root)) == 4
    everything = contents(root)
    assert fedstack(*command) == 0
    assert contents(root) == everything


def test_a_sweep_runs_again_on_changed_data_and_moves_nothing_if_a_job_is_refused(npz, capsys):
    arrays = clients_of([6, 6])
    sweep = "-m", npz(**arrays), "seed=0,1 rounds=1 nprocs=1 run_dir=all"
    assert fedstack(*sweep) == 0
    np.savez("data0.npz", **arrays | {"x": -arrays["x"]})
    before = contents(Path("all"))
    assert fedstack(*sweep, "resume=auto clients_per_round=9") == 2
    assert contents(Path("all")) == before
    shutil.rmtree("all/seed=1/checkpoints")
    assert fedstack(*sweep, "resume=auto") == fedstack(*sweep, "run_dir=fresh") == 0
    assert "warning" not in "".join(capsys.readouterr())
    for name in ("seed=0", "seed=1"):
        new, fresh, old = (Run(Path(each)) for each in (f"all/{name}", f"fresh/{name}", f"all/.stale-1-{name}"))
        assert new.outcome == fresh.outcome != old.outcome
        assert new.summary["start"] == fresh.summary["start"]


class Editing:
    """A callback that edits the algorithm while the sweep runs."""

    def on_start(self, config, run_dir):
        Path("mended.py").write_text(METHOD.replace("RATE", "0.0"))


@pytest.mark.slow
def test_a_worker_that_replaces_a_killed_one_runs_the_code_that_the_sweep_began_with(write, shared_run):
    write(0.05)
    callbacks = mishaps("SIGKILL", "none"), "seed=0,1"
    words = f"callbacks.e._target_={__name__}.Editing sweep.parallel=2 run_dir=all"
    assert fedstack("-m", SMALL, MINE, *callbacks, words) == 1
    runs = [Run(path) for path in sorted(Path("all").iterdir())]
    assert [each.summary["status"] for each in runs] == ["failed", "failed", "finished", "finished"]
    assert len({each.summary["code"]["mended.Mine"] for each in runs}) == 1
    torch.testing.assert_close(runs[2].weights, shared_run(SMALL).weights)


def test_a_launchers_jobs_are_judged_and_run_on_the_code_that_was_submitted(write, shared_run, monkeypatch):
    def launch(plugin, task, tickets, folder):
        write(0.3)
        return [task(ticket) for ticket in tickets]

    monkeypatch.setattr(Plugin, "launch", launch)
    monkeypatch.setattr("multiprocessing.set_start_method", lambda *_, **__: None)
    for rate in (0.0, 0.05):
        write(rate)
        assert (
            fedstack("-m", SMALL, MINE, "seed=0,1 nprocs=1 hydra/launcher=submitit_slurm run_dir=all resume=auto") == 0
        )
    torch.testing.assert_close(Run(Path("all/seed=0")).weights, shared_run(SMALL).weights)
    assert Path("all/.stale-1-seed=0/model.safetensors").exists()


def test_other_first_weights_in_the_same_file_are_a_change(run):
    shutil.copy(run(SMALL, "rounds=0").path / "model.safetensors", "first")
    result = run(SMALL, "init_weights=first")
    shutil.copy(result.path / "model.safetensors", "first")
    with pytest.raises(simulator.ConfigError, match="the content of init_weights has changed"):
        run("resume=auto", folder=result.path)
    assert main(["eval", str(result.path)]) == 0


HISTORY = []


class Scaled(simulator.FedAvg):
    """It keeps a log and a cache, which don't make it another object."""

    def __init__(self, rate):
        vars(self)["rate"] = rate

    def update(self, pack, model):
        HISTORY.append(len(model))
        vars(self)["tensors"] = len(model)
        return pack.update(model, lr=float(self.rate))


def test_another_object_does_not_get_the_old_result_and_the_same_one_goes_on(capsys):
    def train(words, algorithm):
        return simulator.run(f"device=cpu resume=auto {words}", data=ARRAYS, algorithm=algorithm)

    train("rounds=1 run_dir=all/a", first := Scaled(np.float32(0.25)))
    with pytest.raises(simulator.ConfigError, match=r"algorithm has changed \(rate was 0.25, now 1.0\)"):
        train("rounds=1 run_dir=all/a", Scaled(np.float32(1)))
    assert train("rounds=2 run_dir=all/a", Scaled(np.float32(0.25))).summary["round"] == 2
    train("rounds=2 run_dir=all/b seed=1", first)
    train("rounds=2 run_dir=all/c", Scaled(np.float32(1)))
    assert [row[:2] for row in rows_of(capsys, "all")] == [["state", "runs"], ["rate=0.25", "2"], ["rate=1.0", "1"]]


class Net(nn.Module):
    def __init__(self, use_skip=False, **more):
        super().__init__()
        self.use_skip, self.inner, self.head = use_skip, nn.Linear(6, 6), nn.Linear(6, 3)
        vars(self).update(more)

    def forward(self, x):
        return self.head(self.inner(x) + x * self.use_skip)


def test_a_report_tells_modules_apart_by_their_state_and_not_by_their_random_weights(capsys):
    for use_skip in (False, True):
        for seed in (0, 1):
            simulator.run(f"rounds=0 seed={seed} run_dir=all/{use_skip}{seed}", data=ARRAYS, model=Net(use_skip))
    assert [row[:2] for row in rows_of(capsys, "all")[1:]] == [["use_skip=False", "2"], ["use_skip=True", "2"]]
    assert list(simulator.report("all").index) == ["FedAvg, use_skip = False", "FedAvg, use_skip = True"]
    pretrained = Net(True)
    for seed in (0, 1):
        simulator.run(f"rounds=0 seed={seed} run_dir=all/pretrained{seed}", data=ARRAYS, model=pretrained)
    header, *rows = rows_of(capsys, "all")
    assert "first_weights" in header and [row[header.index("runs")] for row in rows] == ["2"] * 3


def closing_over(value):
    return lambda x: x * value


def with_buffer(value):
    (net := Net()).register_buffer("temperature", torch.tensor(float(value)))
    return net


def with_hook(value):
    (net := Net()).register_forward_hook(lambda layer, x, out: out * value)
    return net


def frozen(value):
    (net := Net()).inner.requires_grad_(value == 1)
    return net


def compiled(text):
    exec(f"def f(x):\n{text}", space := {"__name__": "__main__"})
    return space["f"]


@pytest.mark.parametrize(
    "make",
    [
        closing_over,
        with_buffer,
        with_hook,
        frozen,
        lambda value: functools.partial(closing_over, value=value),
        lambda value: Net(options=argparse.Namespace(depth=value, lock=threading.Lock())),
        lambda value: Net(options={"inner": [{value, 7}]}, seed=np.random.randint(10**9)),
        lambda value: Net(_private=np.arange(5000) * value, rng=np.random.default_rng()),
        lambda value: Net(step=torch.no_grad()(closing_over(value))),
        lambda value: Net(path=Path(str(value))),
        lambda value: nn.CrossEntropyLoss(torch.tensor([1.0, value])),
        lambda value: compiled(f"    return x {'+-'[value - 1]} 1"),
    ],
)
def test_objects_are_equal_if_their_settings_are(make):
    one, again, other = (State(each := make(value), is_model=isinstance(each, Net)).hash for value in (1, 1, 2))
    assert one == again != other


def test_comments_and_layout_do_not_count_but_indentation_does():
    texts = " if x:\n  g(3)\n h()", ' """Words."""\n if x:  # More.\n\n  g(\n3)\n h()', " if x:\n  g(3)\n  h()"
    one, same, other = (State(compiled(text)).hash for text in texts)
    assert one == same != other


@pytest.mark.slow
def test_an_object_has_the_same_hash_in_another_process():
    made = "Net(names={'a', 'b', 'c'}, loss=torch.nn.MSELoss(), rule=Scaled(1), lstm=nn.LSTM(1, 1).forward.__func__)"
    code = f"from {__name__} import *; print(State({made}, is_model=True).hash)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    hashes = [
        subprocess.check_output([sys.executable, "-c", code], env=environment | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert hashes[0] == hashes[1]


def as_first_release(result):
    (path,) = checkpoints.committed(result.path / "checkpoints")
    checkpoint = checkpoints.Checkpoint.read(path)
    server, manifest = checkpoint.file(checkpoints.SERVER).read_bytes(), dict(checkpoint.manifest)
    shutil.rmtree(path)
    manifest["scaling"] |= {"target_shift": [0.0], "target_divisor": [2.0]}
    checkpoints.commit(path.parent, {k: v for k, v in manifest.items() if k not in ("revision", "code")}, server)
    summary = {key: value for key, value in result.summary.items() if key not in ("revision", "code")}
    (result.path / "summary.json").write_text(json.dumps(summary))


def test_a_run_that_was_trained_wrongly_is_scored_has_its_own_row_and_does_not_go_on(run, npz, capsys):
    arrays = clients_of([9, 9])
    common = npz(**arrays | {"y": arrays["x"][:, 0]}), "data.test_fraction=0.3 data.normalize=true rounds=1"
    old, _ = (run(*common, f"task=regression task.loss=torch.nn.MSELoss seed={seed}") for seed in (0, 1))
    as_first_release(old)
    assert main(["eval", str(old.path)]) == 0
    assert [row[:2] for row in rows_of(capsys, ".")] == [["release", "runs"], ["current", "1"], ["earlier", "1"]]
    with pytest.raises(simulator.ConfigError, match=r"trained it wrongly, since task\.loss got standardised targets"):
        run("resume=true rounds=2", folder=old.path)


def test_a_stored_run_keeps_its_hash_and_is_pooled_with_new_seeds(capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "61ec109", "stored"))
    assert fedstack("run_dir=tensors resume=true") == fedstack("repeat tensors seed=1 run_dir=more") == 0
    stored = json.loads((FIXTURES / "61ec109/tensors/summary.json").read_text())
    assert Run(Path("more")).summary["code"] == stored["code"]
    assert [row[1] for row in rows_of(capsys, "tensors", "more")] == ["runs", "2"]
