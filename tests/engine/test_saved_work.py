"""A frozen front that is computed once, and tables of which clients touch few rows. Neither changes a result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import after, clients_of
from hypothesis import given, settings, strategies as st
from torch import nn

import simulator
from simulator.engine.stacked import fronts, scoring, tables, trainer
from simulator.engine.trainer import Trainer

COMMON = "data.test_fraction=0.25 local.batch_size=4 local.lr=0.1 local.epochs=2 clients_per_round=3"


@pytest.fixture(autouse=True, scope="module")
def small_is_worth_it():
    """In this process alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "SCORED_PRODUCTS", 0)
        patch.setattr(tables, "LEAST_NUMBERS", 100)
        yield


class Probe(nn.Module):
    def __init__(self, kind="plain", width=8):
        super().__init__()
        self.kind, self.first, self.second = kind, nn.Conv2d(1, width, 3), nn.Linear(9 * width, 12)
        self.norm = nn.BatchNorm2d(1) if kind == "norm" else nn.Identity()
        self.requires_grad_(False).head = nn.Linear(12, 3)
        self.skip = nn.Linear(width, 3)

    def forward(self, x):
        x = {"dropout": lambda: F.dropout(x, 1e-9, self.training), "mixes": lambda: x - x.mean(0)}.get(
            self.kind, lambda: x
        )()
        h = F.max_pool2d(self.first(self.norm(x)).relu(), 2)
        output = self.head(self.second(h.flatten(1)).tanh())
        return output + self.skip(h.mean((2, 3))) if self.kind == "skip" else output


class Thaws(simulator.FedAvg):
    def round(self, fed, state):
        return fed.add_to_frozen(super().round(fed, state), {"second.bias": torch.full((12,), 0.3)})


class Shifts(simulator.FedAvg):
    def update(self, pack, model):
        return pack.update(model, gradient=lambda step: step.gradient(x=step.x + 1))


def model(name, **arguments):
    return f"model=custom model._target_={__name__}.{name} " + " ".join(f"+model.{k}={v}" for k, v in arguments.items())


def both_engines(tmp_path, overrides):
    """Asserts that they agree, and gives the stacked trainer after a round."""
    found, expected = (
        simulator.run(
            f"{overrides} rounds=2 device=cpu engine={engine} run_dir={tmp_path}/{len(list(tmp_path.iterdir()))}"
        )
        for engine in ("stacked", "serial")
    )
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), atol=3e-6, rtol=1e-4)
    for key in ("test/loss", "personal/accuracy", "train/loss", "bytes/up"):
        assert found.summary[key] == pytest.approx(expected.summary[key], rel=1e-5)
    return after(1, f"{overrides} engine=stacked")[0].trainer


@pytest.fixture
def pictures(npz):
    return f"{npz(**clients_of([45, 9, 14, 30], (1, 8, 8)))} {COMMON}"


@pytest.mark.parametrize(
    ("kind", "more", "is_kept"),
    [
        ("plain", "", True),
        ("skip", "kernels=false pack_size=3 local.momentum=0.5 +model.width=5", True),
        ("plain", "algorithm=ditto local.batch_size=32 local.accumulate=2", True),
        ("plain", f"algorithm=custom algorithm._target_={__name__}.Thaws", True),
        ("plain", f"algorithm=custom algorithm._target_={__name__}.Shifts", False),
        ("plain", "data.augment=[flip]", False),
        ("plain", "attack=backdoor attack.fraction=0.5 attack.size=2", False),
        ("dropout", "", False),
        ("norm", "", False),
        ("mixes", "", False),
    ],
)
def test_a_frozen_front_is_kept_only_where_that_changes_nothing(pictures, tmp_path, kind, more, is_kept):
    own = both_engines(tmp_path, f"{pictures} {model('Probe', kind=kind)} {more}")._training_fronts
    assert bool(own and own._kept) == is_kept


def test_each_sample_goes_through_the_front_once_in_a_run(pictures, tmp_path, monkeypatch):
    chunks, run_stacked = [], fronts.run_stacked
    monkeypatch.setattr(fronts, "run_stacked", lambda *given: chunks.append(1) or run_stacked(*given))
    simulator.run(f"{pictures} {model('Probe')} clients_per_round=4 rounds=5 device=cpu run_dir={tmp_path}/run")
    assert len(chunks) == 3 + 1  # 73 samples to train on, and 25 to test.


class Words(nn.Module):
    def __init__(self, kind="plain", rows=400, width=5):
        super().__init__()
        self.kind, self.head = kind, nn.Linear(width, 3)
        self.table = (nn.EmbeddingBag if kind == "bag" else nn.Embedding)(
            rows, width, padding_idx=2 if kind == "padded" else None
        )
        self.other = nn.Embedding(rows + 7, width)

    def forward(self, x):
        if self.kind == "pairs":  # A user, an item, and a number.
            return self.head(self.table(x[:, 0]) * self.other(x[:, 1]) + x[:, 2:3] / 400)
        h = self.table(x)
        if self.kind == "padded":
            h = h * (x != 3)[..., None] + self.other(x.masked_fill(x == 1, 4))
        h = h if self.kind == "bag" else h.mean(1)
        extra = {"tied": lambda: self.table.weight.mean(0), "magnitudes": lambda: x[:, :1] / 400}.get(self.kind, int)()
        return self.head(h + extra)


def texts(sizes, seed=0):
    arrays, rng = clients_of(sizes, seed=seed), np.random.default_rng(seed)
    ids = rng.integers(400, size=(sum(sizes), 4))
    return arrays | {"x": np.where(rng.random(ids.shape) < 0.4, ids % 6, ids)}


@pytest.mark.parametrize(
    ("kind", "more", "names"),
    [
        ("plain", "", ["table"]),
        (
            "padded",
            "algorithm=fedprox algorithm.mu=0.5 local.momentum=0.5 local.clip=0.3 server=adam",
            ["table", "other"],
        ),
        ("pairs", "kernels=false local.optimizer=adam local.lr=0.001", ["table", "other"]),
        ("bag", "algorithm=fedper algorithm.head=head", ["table"]),
        ("plain", "algorithm=ditto aggregator=median", ["table"]),
        ("plain", "algorithm=scaffold", ["table"]),
        ("plain", "local.weight_decay=0.1", ["table"]),
        ("tied", "", []),
        ("magnitudes", "", []),
    ],
)
def test_a_client_trains_only_its_rows_where_that_changes_nothing(npz, tmp_path, kind, more, names):
    own = both_engines(tmp_path, f"{npz(**texts([20, 5, 9, 14]))} {COMMON} {model('Words', kind=kind)} {more}")
    assert [name for each in own._stacking.tables for name in each.names] == [f"{name}.weight" for name in names]
    is_used = bool(own._touched and own._touched._small._workspaces._kept)
    assert is_used == (bool(names) and "scaffold" not in more and "decay" not in more)


@settings(max_examples=8)
@given(st.lists(st.integers(4, 20), min_size=3, max_size=6), st.sampled_from([1, 16, 19]), st.integers(1, 4))
def test_touched_rows_agree_with_the_serial_engine_at_any_size(tmp_path_factory, sizes, width, pack):
    np.savez(path := tmp_path_factory.mktemp("rows") / "texts.npz", **texts(sizes, width))
    overrides = f"data=npz data.path={path} {COMMON} {model('Words', kind='padded', width=width)} pack_size={pack}"
    assert both_engines(path.parent, overrides)._stacking.sends_rows


@pytest.mark.parametrize("kind", ["front", "table"])
def test_the_bits_are_the_same_on_two_ranks_and_after_a_resume(run, npz, pictures, kind):
    common = (
        f"{pictures} {model('Probe')}"
        if kind == "front"
        else f"{npz(**texts([20, 5, 9, 14]))} {COMMON} {model('Words', rows=30000)}"
    )
    part = run(common, "rounds=2 pack_size=1", nprocs=2)
    assert (
        run("resume=true rounds=4", folder=part.path, nprocs=2).outcome
        == run(common, "rounds=4 pack_size=1", nprocs=3).outcome
    )


class Scaled(simulator.FedAvg):
    """Its loss reads a tensor that it changes in place."""

    scale = torch.ones(())

    def update(self, pack, model):
        Scaled.scale.fill_(pack.info.number)
        return pack.update(model, loss=lambda module, batch: batch.loss(module(batch.x * Scaled.scale)))


def test_a_front_holds_no_tensor_that_may_change_unseen(pictures, tmp_path):
    own = both_engines(tmp_path, f"{pictures} {model('Probe')} algorithm=custom algorithm._target_={__name__}.Scaled")
    assert not own._training_fronts._kept


@pytest.mark.parametrize("more", ["", "partition.unseen=[1] eval.metrics=[auroc] data.val_fraction=0.2"])
def test_a_shared_body_sees_each_test_sample_once_with_personal_heads(npz, tmp_path, monkeypatch, more):
    overrides = f"{npz(**clients_of([40] * 4, (7,)))} {COMMON} model.hidden=[11] algorithm=fedper kernels=false {more}"
    both_engines(tmp_path, overrides)
    rows, run_stacked = [], scoring.run_stacked

    def counting(graph, own, shared):
        bodies = [call for call in graph.calls if call.name == "addmm" and call.output.shape[1] == 11]
        rows.append(len(bodies) * own[graph.inputs[0]].sum().item())
        return run_stacked(graph, own, shared)

    monkeypatch.setattr(scoring, "run_stacked", counting)
    monkeypatch.setattr(Trainer, "scorer", lambda *given, plain=Trainer.scorer: plain(*given) if more else None)
    simulator.run(f"{overrides} engine=stacked rounds=1 device=cpu run_dir={tmp_path}/once")
    assert sum(rows) == (3 * (10 + 6) if more else 40)
