"""Passes without training over a pack's clients: stacked, and one client at a time."""

import numpy as np
import pytest
import torch
from conftest import clients_of, custom, rounds_of

from simulator.engine.batches import chunks
from simulator.engine.stacked import scoring
from simulator.federation.messages import Gather
from simulator.federation.surveys import survey
from simulator.population.cohort import Cohort

SIZES = [3, 3, 7, 40, 12, 3, 9, 12]


@pytest.fixture
def data(npz):
    arrays, test = clients_of(SIZES), clients_of([5, 1, 0, 70, 2, 5, 5, 36], seed=1)
    return npz(**arrays, **{f"{key}_test": values for key, values in test.items()})


@pytest.fixture
def stacked_passes(monkeypatch):
    widths, run_stacked = [], scoring.run_stacked

    def counted(graph, own, shared):
        widths.append(len(own[graph.inputs[0]]))
        return run_stacked(graph, own, shared)

    monkeypatch.setattr(scoring, "run_stacked", counted)
    return widths


def applied(overrides, measure, **how):
    fed, _, state = next(rounds_of(f"{overrides} pack_size=8"))
    fed.begin(1)

    def work(pack):
        own = state["model"]["b.bias"] + torch.from_numpy(pack.clients).float().unsqueeze(1) * torch.tensor([1, 0, -1])
        return {"": Gather(pack.apply(measure, state["model"] | {"b.bias": own}, **how))}

    return survey(fed, Cohort.without_stragglers(np.arange(8)), work)[""]


def of_chunk(module, x, y):
    """A mean and a count, which padding would spoil."""
    return {"mean": module(x).mean(0), "samples": torch.tensor(len(x)), "zeros": (y == 0).sum()}


def of_real_samples(module, x, y, real):
    return {"sum": real @ module(x), "samples": real.sum()}


@pytest.mark.parametrize("model", ["Plain", "Normed", "Centring"])
@pytest.mark.parametrize(("split", "chunk"), [("train", 1024), ("test", 16)])
@pytest.mark.parametrize(("measure", "masked"), [(of_chunk, False), (of_real_samples, True)])
def test_stacked_equals_one_at_a_time(data, monkeypatch, stacked_passes, model, split, chunk, measure, masked):
    monkeypatch.setattr(chunks, "LARGEST_CHUNK", chunk)
    found, expected = (
        applied(f"{data} {custom(model)} engine={engine}", measure, split=split, masked=masked)
        for engine in ("stacked", "serial")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert found["samples"].tolist() == (SIZES if split == "train" else [5, 1, 0, 70, 2, 5, 5, 36])
    assert max(stacked_passes) >= 3


@pytest.mark.parametrize(
    "measure",
    [
        lambda module, x, y: {"": torch.tensor(module(x).sum().item())},
        lambda module, x, y: {"": module(x[y == 0]).sum(0)},
        lambda module, x, y: {"": module(x + torch.randn(x.shape)).sum(0)},
        lambda module, x, y: {"": module(x * np.random.rand()).sum(0)},
    ],
    ids=["item", "mask", "torch draw", "numpy draw"],
)
def test_a_measure_that_cannot_be_stacked_goes_client_by_client(data, measure):
    found, expected = (applied(f"{data} {custom('Plain')} engine={each}", measure) for each in ("stacked", "serial"))
    assert torch.equal(found[""], expected[""])


def test_a_measures_own_error_is_not_hidden(data):
    with pytest.raises(ZeroDivisionError):
        applied(f"{data} {custom('Plain')} engine=stacked", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("model", "is_stacked"), [("Plain", True), ("Normed", True), ("Quirky", False), ("AdaptingInEvaluation", True)]
)
def test_personal_scores_are_the_serial_engines(run, data, stacked_passes, model, is_stacked):
    common = data, custom(model), "algorithm=fedper rounds=1 local.lr=0.01 pack_size=8 eval.metrics=[auroc]"
    found, expected = (run(*common, f"engine={engine}").summary for engine in ("stacked", "serial"))
    personal = [key for key in expected if key.startswith("personal/")]
    assert {"personal/accuracy", "personal/pooled_auroc"} <= set(personal)
    assert [found[key] for key in personal] == pytest.approx([expected[key] for key in personal], abs=1e-6)
    assert (max(stacked_passes, default=0) > 2) == is_stacked


@pytest.mark.parametrize("change", [lambda module: module.train(), lambda module: module.a.weight[:4].zero_()])
def test_a_measure_that_changes_the_module_leaves_the_weights_alone(data, change):
    fed, _, state = next(rounds_of(f"{data} {custom('Normed')} engine=stacked pack_size=8"))
    before = {name: w.clone() for name, w in state["model"].items()}

    def measure(module, x, y):
        change(module)
        return {"": module(x).sum(0)}

    survey(fed, Cohort.without_stragglers(np.arange(8)), lambda pack: {"": Gather(pack.apply(measure, state["model"]))})
    torch.testing.assert_close(state["model"], before, atol=0, rtol=0)
