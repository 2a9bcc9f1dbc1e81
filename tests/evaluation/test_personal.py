"""The personalised baselines, personal scores, unseen clients, and the bytes that every method sends."""

import copy
import csv
import json

import nets
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import clients_of, custom

from simulator.cli.main import main
from simulator.errors import Diverged

SIZES = [6, 10, 3, 8]
PLAIN = "local.shuffle=false local.batch_size=4 local.momentum=0.5 pack_size=3"


@pytest.fixture
def world(npz, tmp_path):
    """The first model, each client's training and test tensors, and the overrides for those."""
    torch.manual_seed(0)
    safetensors.torch.save_file((model := nets.Normed()).state_dict(), tmp_path / "first")
    train, test = clients_of(SIZES), clients_of([20] * 4, seed=1)
    data = npz(**train, **{f"{key}_test": value for key, value in test.items()})
    own = [[[torch.from_numpy(s[key][s["client"] == k]) for key in "xy"] for k in range(4)] for s in (train, test)]
    return model, *own, f"{data} {custom('Normed')} {PLAIN} init_weights={tmp_path / 'first'}"


def fit(model, weights, data, prefixes=("",), epochs=1, lr=0.05, anchor=None):
    (model := copy.deepcopy(model).train()).load_state_dict(weights)
    named = {name: p for name, p in model.named_parameters() if name.startswith(prefixes)}
    optimizer = torch.optim.SGD(named.values(), lr, momentum=0.5)
    for x, y in list(zip(*(each.split(4) for each in data), strict=True)) * epochs:
        optimizer.zero_grad()
        pull = sum((p - anchor[name]).square().sum() for name, p in named.items()) if anchor else 0
        (F.cross_entropy(model(x), y) + 0.3 / 2 * pull).backward()
        optimizer.step()
    return weights | part(model.state_dict(), prefixes)


def part(weights, prefixes):
    return {name: w for name, w in weights.items() if name.startswith(prefixes)}


def mean(everyones):
    sums = {name: sum(n / 27 * each[name] for n, each in zip(SIZES, everyones, strict=True)) for name in everyones[0]}
    return {name: w.round().long() if "batches" in name else w for name, w in sums.items()}


def accuracy(model, weights, data):
    (model := copy.deepcopy(model).eval()).load_state_dict(weights)
    return (model(data[0]).argmax(1) == data[1]).double().mean().item()


def table(result):
    with (result.path / "clients.csv").open() as file:
        return list(csv.DictReader(file))


def assert_scores(result, expected):
    found = [result.summary[f"personal/accuracy{more}"] for more in ("", "_worst10", "_std")]
    assert found == pytest.approx([np.mean(expected), min(expected), np.std(expected)])
    assert [float(row["personal/accuracy"]) for row in table(result)] == pytest.approx(expected)


@pytest.mark.parametrize("engine", ["stacked", "serial"])
@pytest.mark.parametrize(
    ("algorithm", "personal"),
    [
        ("local", ("",)),
        ("fedper", ("b.",)),
        ("fedper algorithm.head=a", ("a.",)),
        ("fedrep algorithm.head_epochs=2", ("b.",)),
        ("fedbn", ("norm.",)),
        ("ditto algorithm.mu=0.3 algorithm.personal_epochs=2", ("",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_baseline_matches_a_plain_loop(run, world, capsys, engine, algorithm, personal):
    model, train, test, common = world
    shared, name = dict(model.state_dict()), algorithm.split()[0]
    own = [part(shared, personal)] * 4
    for _ in range(3):
        if name == "ditto":
            own = [fit(model, each, data, epochs=2, anchor=shared) for each, data in zip(own, train, strict=True)]
            shared = mean([fit(model, shared, data) for data in train])
            continue
        trained = [shared | each for each in own]
        for phase in [(personal, 2), (("a.", "norm."), 1)] if name == "fedrep" else [()]:
            trained = [fit(model, each, data, *phase) for each, data in zip(trained, train, strict=True)]
        shared, own = mean(trained), [part(each, personal) for each in trained]

    result = run(common, f"algorithm={algorithm} engine={engine} rounds=3")
    torch.testing.assert_close(list(result.personal.values()), own, atol=1e-5, rtol=0)
    assert_scores(result, [accuracy(model, shared | each, data) for each, data in zip(own, test, strict=True)])
    if name == "local":
        assert not (result.path / "model.safetensors").exists()
        assert "test/accuracy" not in result.summary
    else:
        torch.testing.assert_close(result.weights, shared, atol=1e-5, rtol=0)
        assert result.summary["test/accuracy"] == pytest.approx(np.mean([accuracy(model, shared, t) for t in test]))
    capsys.readouterr()
    assert main(["eval", str(result.path)]) == 0
    assert json.loads(capsys.readouterr().out).items() <= result.summary.items()


def test_dittos_global_model_is_fedavgs(run):
    common = "rounds=2 clients_per_round=10 local.batch_size=4"
    assert run(common, "algorithm=ditto").model_bytes == run(common).model_bytes


@pytest.mark.parametrize("algorithm", ["fedavg engine=stacked", "fedavg engine=serial", "centralized"])
def test_fine_tuning_changes_the_personal_scores_only(run, world, algorithm):
    model, train, test, common = world
    plain = run(common, f"algorithm={algorithm} rounds=2")
    assert_scores(plain, [accuracy(model, plain.weights, data) for data in test])
    tuned = run(common, f"algorithm={algorithm} rounds=2 eval.finetune.epochs=3 eval.finetune.lr=0.4")
    own = [fit(model, plain.weights, data, epochs=3, lr=0.4) for data in train]
    assert_scores(tuned, [accuracy(model, each, data) for each, data in zip(own, test, strict=True)])
    assert tuned.model_bytes == plain.model_bytes
    for key in ("train/loss", "test/loss", "bytes/up"):
        assert tuned.summary[key] == plain.summary[key]


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper", "centralized", "feddct algorithm.split=2"])
def test_unseen_clients_never_train_and_are_scored_apart(run, npz, algorithm):
    """So a run with them is a run without them, whatever their data."""
    arrays = clients_of([6, 10, 3, 8, 7, 9])
    arrays |= {f"{key}_test": value for key, value in arrays.items()}
    other = arrays | {
        key: np.where(np.isin(arrays["client"], [1, 4])[:, None], -3 * arrays["x"], arrays["x"])
        for key in ("x", "x_test")
    }
    common = f"algorithm={algorithm} partition.unseen=[1,4] rounds=2 data.normalize=true"
    one, two = run(npz(**arrays), common), run(npz(**other), common, nprocs=1 + (algorithm != "centralized"))
    assert one.model_bytes == two.model_bytes
    differing = {key for key, value in one.metrics[-1].items() if two.metrics[-1][key] != value}
    assert {key.split("/")[0] for key in differing} - {"time", "elapsed"} == {"unseen"}
    rows = [row for row in table(one) if row["unseen"] == "1"]
    assert [row["client"] for row in rows] == ["1", "4"]
    scores = [float(row["test/accuracy"]) for row in rows]
    assert one.summary["unseen/accuracy"] == pytest.approx(np.average(scores, weights=[10, 7]))
    assert one.summary["unseen/personal_accuracy"] == pytest.approx(np.mean(scores))


def test_a_fraction_of_clients_is_unseen_and_can_be_fine_tuned(run):
    common = "partition=shards partition.clients=20 partition.unseen=0.25 rounds=2"
    plain, tuned = run(common), run(common, "eval.finetune.epochs=10")
    assert (sum(row["unseen"] == "1" for row in table(plain)), plain.summary["train/clients"]) == (5, 15)
    assert tuned.summary["unseen/accuracy"] == plain.summary["unseen/accuracy"]
    assert tuned.summary["unseen/personal_accuracy"] > plain.summary["unseen/personal_accuracy"] + 0.3


def test_personal_files_load_with_frozen_and_tied_weights_and_any_client_id(run, npz):
    arrays = clients_of([5, 7])
    arrays["client"] = np.array(["../a b", "Größe"])[arrays["client"]]
    result = run(npz(**arrays), custom("FrozenAndTied"), "algorithm=local rounds=1")
    assert list(result.personal) == ["..%2Fa%20b", "Gr%C3%B6%C3%9Fe"]
    for weights in result.personal.values():
        nets.FrozenAndTied().load_state_dict(weights, strict=True)


@pytest.mark.parametrize("algorithm", ["local", "fedper", "fedgkt"])
def test_personal_weights_that_diverge_in_the_last_step_stop_the_run(run, npz, algorithm):
    with pytest.raises(Diverged, match=r"round 1: client \d diverged: its .*weight is not finite"):
        run(npz(**clients_of(SIZES)), f"algorithm={algorithm} precision=fp16 precision.loss_scale=1e9 rounds=1")


BODY, HEAD = 4 * (6 * 8 + 8), 4 * (8 * 3 + 3)
MEMBER_STEM, MEMBER = 4 * (6 * 6 + 6), 4 * (6 * 6 + 6 + 6 * 3 + 3)
CUT = 27 * (2 * 4 * 6 + 2 * 4 * 3 + 8) + 2 * 2 * MEMBER_STEM


@pytest.mark.parametrize(
    ("algorithm", "up", "down"),
    [
        ("fedavg", 8 * (BODY + HEAD), 8 * (BODY + HEAD)),
        ("fedavg system.stragglers=0.5 system.partial_work=drop", 4 * (BODY + HEAD), 8 * (BODY + HEAD)),
        ("ditto", 8 * (BODY + HEAD), 8 * (BODY + HEAD)),
        ("fedrep", 8 * BODY, 8 * BODY),
        ("local", 0, 0),
        ("centralized", 0, 0),
        # H, V, class sums and counts go up. A mixed head comes down and, from the second round, the centroids.
        ("fedpac", 8 * (BODY + HEAD + 4 * (24 + 1 + 24 + 3)), 8 * (BODY + HEAD) + 4 * 4 * 24),
        ("feddct algorithm.split=2 algorithm.mu=0.1", 2 * (4 * MEMBER + CUT), 2 * (4 * MEMBER + CUT)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_bytes_of_two_rounds_of_four_clients(run, npz, algorithm, up, down):
    summary = run(npz(**clients_of(SIZES)), f"model.hidden=[8] algorithm={algorithm} rounds=2").summary
    assert (summary["bytes/up"], summary["bytes/down"]) == (up, down)
