"""Whole runs of odd models under the default engine: which route they take, and that it gives the serial result."""

import itertools
import json
import math

import nets
import numpy as np
import odd_parts
import pytest
import torch
import torch.nn.functional as F
from conftest import Run, clients_of, custom
from torch import nn

import simulator
from simulator.engine.stacked import audit
from simulator.engine.stacked.passes import RecordedPasses
from simulator.errors import ConfigError, RunError
from simulator.record import batching
from simulator.runs import checkpoints

SIZES = [1, 3, 4, 5, 9, 14, 19, 16]
SMALL = "rounds=2 local.batch_size=4 local.lr=0.1 pack_size=4 eval.every=0"
NOT_PADDED = "only batches of equal size are stacked"


@pytest.fixture
def train(tmp_path):
    numbers, arrays = itertools.count(), clients_of(SIZES)

    def train(overrides, data=arrays, **objects):
        path = tmp_path / f"run{next(numbers)}"
        simulator.run(
            f"device=cpu partition=natural data.test_fraction=0 {overrides} run_dir={path}", data=data, **objects
        )
        return Run(path)

    return train


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.weights, expected.weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize("part", odd_parts.PARTS)
def test_an_odd_model_is_stacked_and_gives_the_serial_result(train, part):
    found, expected = (
        train(f"{SMALL} {how}", model=lambda: odd_parts.model(part)) for how in ("kernels=false", "engine=serial")
    )
    assert (found.summary["engine"], found.summary["routes"]) == ("stacked", {"recorded": 1})
    assert_close(found, expected)
    assert part in odd_parts.BY_SIZE or (NOT_PADDED in found.log) == (part in odd_parts.NOT_PADDED)


@pytest.mark.parametrize("part", odd_parts.SERIAL)
def test_a_model_that_no_record_can_stand_for_trains_serially_and_says_why(train, part):
    found = train(SMALL, model=lambda: odd_parts.model(part))
    assert (found.summary["engine"], found.summary["routes"]) == ("serial", {"serial": 1})
    (line,) = [line for line in found.log.splitlines() if "not stacking" in line]
    assert odd_parts.SERIAL[part][1] in line
    with pytest.raises(ConfigError, match="engine=stacked: the model can't be stacked"):
        train(f"{SMALL} engine=stacked", model=lambda: odd_parts.model(part))


@pytest.mark.parametrize(
    "more",
    ["nprocs=1", pytest.param("nprocs=2", marks=pytest.mark.slow), "algorithm=heterofl algorithm.widths=[1,0.5]"],
)
def test_a_given_modules_hooks_run(train, more):
    module = nets.Plain()
    module.a.weight.register_hook(lambda gradient: 0 * gradient)
    trained = train(f"{SMALL} {more}", model=module).weights
    assert torch.equal(trained["a.weight"], module.a.weight)
    assert not torch.equal(trained["a.bias"], module.a.bias)


def balanced_in_the_batch(output, y):
    """It mixes samples only where the batch has a positive."""
    positives = y.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(
        output, y, pos_weight=(y.numel() - positives) / positives, reduction="none"
    )


def test_a_loss_that_mixes_only_rare_samples_is_not_padded(train):
    data = clients_of(SIZES) | {"y": (np.arange(sum(SIZES)) % 23 == 22).astype(int)}
    objects = {"model": lambda: nets.Plain(classes=1), "loss": balanced_in_the_batch}
    found, expected = (train(f"{SMALL} engine={engine}", data, **objects) for engine in ("auto", "serial"))
    assert found.summary["engine"] == "stacked"
    assert_close(found, expected)


def test_mixed_precision_casts_as_it_does_for_one_client(train):
    common = f"{SMALL} precision=bf16 task=classification task.class_weights=balanced"
    found, expected = (train(f"{common} engine={engine}", model=odd_parts.Rotary) for engine in ("stacked", "serial"))
    assert found.summary["routes"] == {"recorded": 1}
    assert_close(found, expected, 3e-3)


class Noise(nn.Linear):
    """With zeros for features, the gradient of its weights is the noise alone."""

    def __init__(self, draw):
        super().__init__(200, 3, bias=False)
        self.draw = draw
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return super().forward(x + self.draw(x))


@pytest.mark.parametrize(
    ("draw", "engine"),
    [(torch.randn_like, "stacked"), (lambda x: torch.from_numpy(np.random.normal(size=x.shape)).float(), "serial")],
)
def test_each_client_gets_noise_of_its_own(train, draw, engine):
    data = {"x": np.zeros((64, 200), "f"), "y": np.arange(64) % 3 * (np.arange(64) < 3), "client": np.arange(64)}
    found = train("rounds=1 local.lr=1 pack_size=32", data, model=lambda: Noise(draw))
    assert found.summary["engine"] == engine
    # Each client moves the weights by noise times a vector whose square is 2 / 3, and 64 of those are averaged.
    assert found.weights["weight"].norm() == pytest.approx(math.sqrt(200 * 2 / 3 / 64), rel=0.15)


class Late(nets.Plain):
    """It reads a value only in a batch of three, which the trial's is not."""

    def between(self, h):
        return h.tanh() if len(h) != 3 or not self.training or h.sum() > 0 else h.sin()


def test_a_shape_that_cannot_be_recorded_sends_the_round_to_the_serial_trainer(run, npz):
    common = npz(**clients_of(SIZES)), SMALL, "model=custom model._target_=test_routes.Late algorithm=scaffold"
    found = run(*common, nprocs=2)
    assert "from round 1 on, clients train serially, since the local step can't be recorded" in found.log
    assert found.summary["routes"] == {"serial": 1}
    assert_close(found, run(*common, "engine=serial"), 1e-6)
    with pytest.raises(ConfigError, match="engine=stacked: the local step can't be recorded"):
        run(*common, "engine=stacked")


class Sly(nets.Plain):
    """Its record is right only for its first steps, and nothing that a recorder sees gives that away."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def between(self, h):
        self.steps += self.training
        return torch.tanh(h * (1 + (self.steps > 9) * torch.compiler.is_compiling()))


SLY = "model=custom model._target_=test_routes.Sly algorithm=scaffold local.batch_size=4 pack_size=2"


def test_the_audit_finds_a_late_difference_and_all_ranks_and_a_resumed_run_leave_alike(run, npz):
    common = npz(**clients_of([12] * 6)), SLY, "schedule.rounds=6"
    one = run(*common, "rounds=6")
    assert "from round 4 on, clients train serially, since the audit has failed" in one.log
    assert (one.summary["engine"], one.summary["kernels"], one.summary["routes"]["serial"]) == ("serial", False, 0.5)
    assert_close(one, run(*common, "rounds=6 engine=serial"))
    assert run(*common, "rounds=6", nprocs=3).outcome == one.outcome
    for rounds in (3, 5):
        part = run(*common, f"rounds={rounds}", nprocs=2)
        assert run("resume=true rounds=6", folder=part.path).outcome == one.outcome
        assert part.summary["routes"] == one.summary["routes"]


def test_a_failed_audit_ends_a_run_whose_engine_is_forced(run, npz, tmp_path):
    with pytest.raises(ConfigError, match="engine=stacked: the audit has failed: a client's"):
        run(npz(**clients_of([12] * 6)), SLY, "rounds=6 engine=stacked", nprocs=2, folder=tmp_path / "forced")
    assert len(Run(tmp_path / "forced").metrics) == 3


def test_audits_come_at_new_shapes_and_in_rounds_that_are_powers_of_two(run, npz, monkeypatch):
    counts, difference = [], audit.difference
    monkeypatch.setattr(audit, "difference", lambda *arguments: counts.append(1) or difference(*arguments))
    common, totals = (npz(**clients_of([8] * 4)), "local.batch_size=4 pack_size=2 schedule.rounds=9"), []
    part = run(*common, "rounds=0")
    for rounds in range(1, 10):
        run(f"resume=true rounds={rounds}", folder=part.path)
        totals.append(len(counts))
    assert np.diff([0, *totals]).tolist() == [2, 1, 0, 1, 0, 0, 0, 1, 0]  # In the first round, each pack's.
    newest = checkpoints.committed(part.path / "checkpoints")[0]
    assert len(json.loads((newest / "checkpoint.json").read_text())["route"]["audited"]) == 1


@pytest.mark.parametrize("options", ["", "local.optimizer=adam local.lr=0.01", "precision=bf16"])
def test_the_audit_catches_a_wrong_rule_with_dropout_on(run, npz, monkeypatch, options):
    rule = batching._rule

    def spoilt(operator):
        return (lambda given: 1.5 * rule(operator)(given)) if "tanh_backward" in operator.__name__ else rule(operator)

    common = npz(**clients_of([8] * 4)), SMALL, custom("NormedWithDropout"), options
    assert run(*common).summary["engine"] == "stacked"
    monkeypatch.setattr(batching, "_rule", spoilt)
    assert run(*common).outcome == run(*common, "engine=serial").outcome


@pytest.mark.parametrize("engine", ["auto", "stacked"])
def test_a_fault_of_the_engines_own_is_not_swallowed(run, npz, monkeypatch, engine):
    def broken(*_):
        raise IndexError("the engine's own fault")

    monkeypatch.setattr(RecordedPasses, "backward", broken)
    with pytest.raises((IndexError, RunError), match="the engine's own fault"):
        run(npz(**clients_of(SIZES)), SMALL, f"algorithm=moon engine={engine}")


class WarmingUp(simulator.FedAvg):
    """Its hook counts its steps in Python."""

    def update(self, pack, model):
        steps = []

        def gradient(step):
            steps.append(step)
            return {name: g * min(len(steps) / 3, 1) for name, g in step.gradient().items()}

        return pack.update(model, gradient=gradient)


def test_a_hook_with_python_state_is_called_once_a_step(train):
    found, expected = (
        train(f"{SMALL} pack_size=1 engine={engine}", algorithm=WarmingUp()) for engine in ("stacked", "serial")
    )
    assert found.summary["routes"] == {"called": 1}
    assert_close(found, expected)


def test_a_long_batch_that_comes_once_is_called_and_not_recorded(train):
    data, common = clients_of([50, 41, 41, 7]), "rounds=1 local.batch_size=64 pack_size=4 kernels=false"
    found, expected = (train(f"{common} engine={engine}", data, model=nets.Normed) for engine in ("auto", "serial"))
    assert found.summary["routes"] == {"called": 0.25, "recorded": 0.75}
    assert_close(found, expected)
