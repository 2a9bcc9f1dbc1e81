"""Python state that one process has and another lacks: it travels, or the run is refused."""

import argparse
import importlib
import sys
from pathlib import Path

import nets
import odd_parts
import pytest
import torch
from conftest import Run, clients_of, custom

import simulator
from simulator.errors import ConfigError
from simulator.job.forward_state import check_stateless

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
ARRAYS = clients_of([8] * 4)


@pytest.mark.parametrize("part", odd_parts.STATEFUL)
def test_state_that_forward_changes_and_reads_is_named(part):
    (module := odd_parts.model(part)).eval()(X)
    with pytest.raises(
        ConfigError, match=rf"forward (changes|draws from a generator of its own,) {odd_parts.STATEFUL[part][1]}"
    ):
        check_stateless(module, X)


def test_such_a_model_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ConfigError, match="register_buffer"):
        simulator.run(f"run_dir={tmp_path / 'run'}", data=ARRAYS, model=lambda: odd_parts.model("a warm-up"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("part", [*odd_parts.PARTS, *odd_parts.SERIAL])
def test_caches_logs_buffers_and_global_generators_are_fine_and_left_as_they_were(part):
    (module := odd_parts.model(part)).eval()(X)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    check_stateless(module.train(), X)
    torch.testing.assert_close(dict(module.state_dict()), before, atol=0, rtol=0)
    assert all(layer.training for layer in module.modules())


class Cooling:
    def on_round(self, metrics):
        nets.TEMPERATURE["now"] = 1.0 if metrics["round"] < 2 else 0.5


@pytest.mark.parametrize("nprocs", [1, 2])
def test_a_callback_that_changes_what_forward_reads_ends_the_run(run, npz, tmp_path, nprocs):
    words = npz(**ARRAYS), custom("Annealed"), f"rounds=4 callbacks.cool._target_={__name__}.Cooling"
    for name in ("first", "next"):  # The first leaves no trace in its processes.
        with pytest.raises(ConfigError, match=r"callbacks: one has changed TEMPERATURE\.now"):
            run(*words, nprocs=nprocs, folder=tmp_path / name)
        assert len(Run(tmp_path / name).metrics) == 2


SIZES = []


class Tallying(nets.Plain):
    def between(self, h):
        SIZES.append(len(h))
        return h


class Clearing:
    def __init__(self):
        self.totals = []

    def on_start(self, config, run_dir):
        SIZES.clear()

    def on_round(self, metrics):
        self.totals.append(sum(SIZES))
        SIZES.clear()


def test_a_callback_may_read_and_clear_a_tally(tmp_path):
    words = f"rounds=3 data.test_fraction=0 engine=serial device=cpu run_dir={tmp_path}"
    simulator.run(words, data=ARRAYS, model=Tallying, callbacks=[clearing := Clearing()])
    assert clearing.totals == [32] * 3


class Experiment:
    """One object gives both the loss and a callback."""

    def __init__(self, decay):
        self.rows, self.weight, self.decay = [], 1.0, decay

    def loss(self, output, y):
        return self.weight * torch.nn.functional.cross_entropy(output, y, reduction="none")

    def on_round(self, metrics):
        self.rows.append(metrics)
        self.weight *= self.decay


def test_a_callback_may_change_those_of_its_attributes_that_training_does_not_name(tmp_path):
    def train(own):
        simulator.run(f"rounds=2 run_dir={tmp_path / str(own.decay)}", data=ARRAYS, loss=own.loss, callbacks=[own])

    train(steady := Experiment(1.0))
    assert len(steady.rows) == 2
    with pytest.raises(ConfigError, match=r"one has changed \S*weight"):
        train(Experiment(0.5))


def test_a_callback_may_keep_a_record_among_the_settings(tmp_path):
    settings = argparse.Namespace(weight=2.0, rounds=0)

    def loss(output, y):
        return settings.weight * torch.nn.functional.cross_entropy(output, y, reduction="none")

    def train(name, more=""):
        class Counting:
            def on_round(self, metrics):
                vars(settings)[name] += 1

        words = f"rounds=2 nprocs=1 run_dir={tmp_path / (name + more[:1])} {more}"
        simulator.run(words, data=ARRAYS, loss=loss, callbacks=[Counting()])

    train("rounds")
    assert settings.rounds == 2
    with pytest.raises(ConfigError, match=r"one has changed settings\.weight"):
        train("weight")
    train("weight", "accept_changes=true")
    assert settings.weight == 4


MODULE = """
import dataclasses, enum, functools, threading
import torch
import callers_settings

T, LOCK = 1.0, threading.Lock()
Kind = enum.Enum("Kind", "PLAIN OTHER")

@dataclasses.dataclass
class Options:
    shift: float = 0.0
    more: list = dataclasses.field(default_factory=list)

OPTIONS = Options()

@functools.cache
def slope():
    return 1.0

class Net(torch.nn.Linear):
    gain = 1.0

    def __init__(self):
        super().__init__(6, 3)
        self.kind = Kind.PLAIN

    @torch.enable_grad()
    def forward(self, x):
        with LOCK:
            assert self.kind is Kind.PLAIN and isinstance(OPTIONS, Options)
            return super().forward(slope() * x + OPTIONS.shift) * self.gain * callers_settings.SCALE / T

def build():
    return Net()
"""


@pytest.mark.parametrize("is_named", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_ranks_train_what_the_caller_has_and_not_what_the_files_say(tmp_path, monkeypatch, is_named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    Path("callers_settings.py").write_text("SCALE = 1.0")
    Path("callers_net.py").write_text(MODULE)
    try:
        mine = importlib.import_module("callers_net")

        def train(more):
            words = f"rounds=2 pack_size=2 engine=serial device=cpu {more}"
            if is_named:
                return simulator.run(f"{words} model=custom model._target_=callers_net.build", data=ARRAYS)
            return simulator.run(words, data=ARRAYS, model=mine.Net)

        as_written = Run(train("").run_dir)
        mine.T, mine.Net.gain, mine.OPTIONS.shift, mine.callers_settings.SCALE = 4, 3.0, 0.5, 7.0
        edited = MODULE.replace("return 1.0", "return -1.0").replace("/ T", "* T").replace("return Net()", "pass")
        Path("callers_net.py").write_text(edited)
        one, two = (Run(train(more).run_dir) for more in ("", "nprocs=2"))
    finally:
        for name in ("callers_net", "callers_settings"):
            sys.modules.pop(name, None)
    assert two.summary["world_size"] == 2
    assert one.outcome == two.outcome != as_written.outcome
    assert one.summary["states"] == two.summary["states"] != as_written.summary["states"]
