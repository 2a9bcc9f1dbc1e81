"""FedProto, HeteroFL, FedDF, IFCA and the LoRA methods, against numbers worked by hand and plain loops."""

import itertools
import math

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import BOWL, after, clients_of, custom, engines, position, rounds_of, slopes

from simulator.errors import ConfigError

SIZES = [4, 9, 6]
ONE_STEP = "local.lr=0.5 local.batch_size=99"


@pytest.fixture
def arrays():
    return clients_of(SIZES)


def by_client(arrays):
    x, y = torch.tensor(arrays["x"]), torch.tensor(arrays["y"])
    return [(x[arrays["client"] == k], y[arrays["client"] == k]) for k in np.unique(arrays["client"])]


def features(w, x, width=1):
    """Of nets.Plain."""
    return torch.tanh(F.linear(x, w["a.weight"], w["a.bias"]) / width)


def logits(w, x, width=1):
    return F.linear(features(w, x, width), w["b.weight"], w["b.bias"])


def stepped(w, loss, lr=0.5):
    gradient = torch.func.grad(loss)(w)
    return {name: w[name] - lr * gradient[name] for name in w}


def first(w, units):
    return w | {"a.weight": w["a.weight"][:units], "a.bias": w["a.bias"][:units], "b.weight": w["b.weight"][:, :units]}


def mean(models, sizes):
    return {name: sum(n * w[name] for n, w in zip(sizes, models, strict=True)) / sum(sizes) for name in models[0]}


def assert_close(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def test_a_prototype_is_weighted_by_class_counts_and_predicts_by_nearness(run, npz):
    x = np.array([[0, 0], [4, 0], [4, 0], [4, 0], [0, 9]], np.float32)
    tests = {"x_test": np.array([[2, 1], [1, 7]], np.float32), "y_test": [0, 1], "client_test": [1, 0]}
    common = f"{npz(x=x, y=[0, 0, 0, 0, 1], client=[0, 1, 1, 1, 1], **tests)} {custom('Transparent')} local.lr=1e-9"
    assert after(1, f"{common} algorithm=fedproto")[1]["classes"]["prototypes"].tolist() == [[3, 0], [0, 9]]
    assert run(common, "algorithm=fedproto rounds=1").summary["personal/accuracy"] == 1


@engines
def test_fedproto_agrees_with_a_plain_loop(npz, arrays, engine):
    overrides = f"{npz(**arrays)} {custom('Plain')} {engine} {ONE_STEP} algorithm=fedproto algorithm.alignment=2"
    clients, models, c = by_client(arrays), [after(0, overrides)[1]["model"]] * 3, None
    for _ in range(2):
        for k, (x, y) in enumerate(clients):

            def loss(w, x=x, y=y, c=c):
                return F.cross_entropy(logits(w, x), y) + (0 if c is None else 2 * F.mse_loss(features(w, x), c[y]))

            models[k] = stepped(models[k], loss)
        h = torch.cat([features(w, x) for w, (x, _) in zip(models, clients, strict=True)])
        c = torch.stack([h[torch.cat([y for _, y in clients]) == label].mean(0) for label in range(3)])
    fed, state = after(2, overrides)
    assert_close(state["classes"]["prototypes"], c)
    # Each class's 8 features, with a flag on the way down and a count on the way up.
    assert (fed.metrics["bytes/down"], fed.metrics["bytes/up"]) == (3 * 3 * 33, 3 * 3 * 36)


def test_fedproto_without_alignment_is_local_training_and_takes_several_widths(run, npz, arrays):
    common = npz(**arrays), "rounds=2 local.batch_size=4 model.hidden=[8,4]"
    alone, local = run(*common, "algorithm=fedproto algorithm.alignment=0"), run(*common, "algorithm=local")
    assert_close(alone.personal, local.personal)
    narrow = run(*common, "algorithm=fedproto algorithm.widths=[1,0.5]").personal
    shapes = [[tuple(w.shape) for name, w in sorted(own.items()) if "weight" in name] for own in narrow.values()]
    assert shapes[:2] == [[(8, 6), (4, 8), (3, 4)], [(4, 6), (4, 4), (3, 4)]]


@engines
@pytest.mark.parametrize("masks", [False, True])
def test_heterofl_agrees_with_a_plain_loop(npz, arrays, engine, masks):
    arrays["y"][(arrays["client"] == 1) & (arrays["y"] == 2)] = 0
    method = f"algorithm=heterofl algorithm.widths=[0.25,0.7] algorithm.label_mask={masks}"
    overrides = f"{npz(**arrays)} {custom('Plain')} {engine} {ONE_STEP} {method}"
    start = after(0, overrides)[1]["model"]
    sums, counts = ({name: torch.zeros_like(w) for name, w in start.items()} for _ in range(2))
    for (x, y), width, units in zip(by_client(arrays), [0.25 / 0.7, 1, 0.25 / 0.7], [2, 6, 2], strict=True):
        held = (torch.bincount(y, minlength=3) > 0) | (not masks)
        own = stepped(first(start, units), lambda w: F.cross_entropy(logits(w, x, width) * held, y))  # noqa: B023
        for name, w in own.items():
            rows = held if name.startswith("b.") else slice(None)
            first(sums, units)[name][rows] += w[rows]
            first(counts, units)[name][rows] += 1
    fed, state = after(1, overrides)
    assert_close(
        state["model"], {name: (sums[name] / counts[name]).where(counts[name] > 0, start[name]) for name in start}
    )
    assert fed.metrics["bytes/up"] == fed.metrics["bytes/down"] == 4 * (10 * (2 + 6 + 2) + 3 * 3)


@pytest.mark.parametrize(
    ("method", "fedavg"),
    [
        ("algorithm=heterofl algorithm.widths=[1]", "aggregator.weighting=uniform"),
        ("algorithm=ifca algorithm.clusters=1", "aggregator.weighting=uniform"),
        ("algorithm=feddf algorithm.server_steps=0 data.server_fraction=0.2", "data.server_fraction=0.2"),
    ],
)
def test_with_one_model_a_method_is_fedavg(npz, arrays, method, fedavg):
    common = f"{npz(**arrays)} local.batch_size=4 server.momentum=0.5"
    assert_close(*(after(2, f"{common} {each}")[1]["model"] for each in (method, fedavg)))


def test_heterofl_measures_batch_norms_statistics_on_all_training_data(run, npz, arrays):
    result = run(npz(**arrays), custom("Normed"), "algorithm=heterofl algorithm.widths=[1,0.5] rounds=1")
    w = result.weights
    inputs = [F.linear(x, w["a.weight"], w["a.bias"]) for x, _ in by_client(arrays)]
    assert_close(w["norm.running_mean"], torch.cat(inputs).mean(0))
    assert_close(w["norm.running_var"], sum((len(h) - 1) * h.var(0) for h in inputs) / (sum(SIZES) - 3))


@engines
def test_feddf_agrees_with_a_plain_loop(npz, engine):
    method = "algorithm=feddf algorithm.widths=[1,0.5] algorithm.server_steps=3 algorithm.server_lr=0.02"
    arrays = clients_of([8, 12, 16])
    overrides = f"{npz(**arrays)} {custom('Plain')} {engine} {ONE_STEP} {method} data.server_fraction=0.25"
    fed, state = after(1, overrides)
    start, data = after(0, overrides)[1]["model"], fed.data
    x, y, public = torch.tensor(arrays["x"]), torch.tensor(arrays["y"]), data.server_rows
    rows = fed.splits.rows_of_each("train", np.arange(3))
    assert len(public) == 9
    assert sorted([*public, *np.concatenate(rows)]) == list(range(36))
    models = [
        stepped(first(start, units), lambda w: F.cross_entropy(logits(w, x[own]), y[own]))  # noqa: B023
        for own, units in zip(rows, [8, 4, 8], strict=True)
    ]
    teacher = torch.stack([logits(w, x[public]) for w in models]).mean(0).softmax(1)
    students = {"model": mean(models[::2], [len(own) for own in rows[::2]]), "model of width 0.5": models[1]}
    for key, w in students.items():
        adam = torch.optim.Adam([each.requires_grad_() for each in w.values()])
        for step in range(3):
            adam.zero_grad()
            adam.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 3))
            F.kl_div(logits(w, x[public]).log_softmax(1), teacher, reduction="batchmean").backward()
            adam.step()
        assert_close(state[key], w, 1e-4)


@engines
def test_ifca_trains_the_best_model_of_each_client_with_an_optimiser_for_each(npz, engine):
    data = slopes(npz, [[1, 0], [3, 0], [3, 0], [9, 0]], [0, 1, 1, 2])
    rounds = rounds_of(f"{data} {BOWL} {engine} algorithm=ifca algorithm.clusters=3 server.momentum=0.5")
    fed, _, state = next(rounds)
    keys = ["model", "model 1", "model 2"]
    for key, a in zip(keys, (0, 10, 50), strict=True):
        state[key]["a"].fill_(a)
    found = [[state[key]["a"].item() for key in keys] for _, _, state in itertools.islice(rounds, 2)]
    assert found == [[2, 9, 50], [3, 8.5, 50]]
    assert (fed.metrics["bytes/down"], fed.metrics["bytes/up"]) == (3 * 3 * 8, 3 * 8)
    assert position(after(0, f"{data} {BOWL} algorithm=ifca")[1]) == [0, 0]


def test_ifcas_models_start_apart(npz, arrays):
    state = after(0, f"{npz(**arrays)} {custom('Plain')} algorithm=ifca algorithm.clusters=3")[1]
    assert len({state[key]["a.weight"].sum().item() for key in ("model", "model 1", "model 2")}) == 3


BASE, A, B = "a.base_layer.weight", "a.lora_A.default.weight", "a.lora_B.default.weight"


def merged(w):
    return w[BASE] + 2 * w[B] @ w[A]


@engines
@pytest.mark.parametrize("name", ["fedex_lora", "ffa_lora"])
def test_the_lora_methods_give_the_mean_of_the_clients_merged_weights(run, npz, arrays, engine, name):
    common = (
        npz(**arrays),
        custom("Adapted"),
        engine,
        ONE_STEP,
        f"algorithm={name} local.epochs=3 local.weight_decay=0.1",
    )
    w = run(*common, "rounds=0").weights
    trained = [key for key in w if "base_layer" not in key and (key != A or name == "fedex_lora")]
    for _ in range(2):
        models = []
        for x, y in by_client(arrays):

            def loss(own, w=w, x=x, y=y):
                layers = w | own | {"a.weight": merged(w | own), "a.bias": w["a.base_layer.bias"]}
                return F.cross_entropy(logits(layers, x), y) + 0.05 * sum(p.square().sum() for p in own.values())

            own = stepped(stepped(stepped({key: w[key] for key in trained}, loss), loss), loss)
            models.append(w | own | {"merged": merged(w | own)})
        w = mean(models, SIZES)
        w[BASE] = w[BASE] + w.pop("merged") - merged(w)
    result, start = run(*common, "rounds=2"), run(*common, "rounds=0").weights
    assert_close(result.weights, w, 2e-6)
    assert [torch.equal(result.weights[key], start[key]) for key in (A, BASE)] == [name == "ffa_lora"] * 2
    # In the second round, a client of FedEx-LoRA also gets the residual, which is smaller whole than as factors.
    sent, residual = sum(w[key].numel() for key in trained), 48 * (name == "fedex_lora")
    assert result.summary["bytes/down"] == 3 * 4 * (2 * sent + residual)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=ffa_lora", "the model has no LoRA adapter"),
        (f"algorithm=fedex_lora {custom('AdaptedAndTied')}", "which another layer shares"),
        ("algorithm=feddf", "data.server_fraction=0: must be above 0"),
        ("algorithm=heterofl algorithm.widths=[1,2]", "above 0 and at most 1"),
        (f"algorithm=heterofl {custom('Recurrent')}", "narrow"),
        ("algorithm=splitfed local.clip=1", "no party has the whole gradient"),
        ("algorithm=hierarchical", "from 1 to the 3 clients"),
        ("algorithm=qfedavg local.optimizer=adam", "sgd for qfedavg"),
    ],
)
def test_a_method_refuses_what_it_cannot_train(npz, arrays, overrides, message):
    with pytest.raises(ConfigError, match=message):
        after(0, f"{npz(**arrays)} {overrides}")


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ("algorithm=fedproto", 10 * 64 * 4 + 10),
        ("algorithm=gossip", 0),
        ("algorithm=scaffold", 2 * 4810 * 4),
        ("algorithm=heterofl algorithm.widths=[1,0.5]", (4810 + 2410) * 4 // 2),
        ("algorithm=ifca algorithm.clusters=3", 3 * 4810 * 4),
        ("algorithm=splitfed", 65 * 64 * 4),
        ("selection=power_of_choice selection.candidates=4", 4810 * 4),
    ],
)
def test_a_client_that_drops_out_costs_what_it_has_received(run, settings, each):
    summary = run(settings, "rounds=1 partition.clients=4 system.client_dropout=0.9999").summary
    assert (summary["train/clients"], summary["bytes/down"]) == (0, 4 * each)


def test_a_narrow_client_that_was_polled_needs_no_second_download(run):
    polled = "selection=power_of_choice selection.candidates=4 partition.clients=4 rounds=1"
    assert run("algorithm=heterofl algorithm.widths=[1,0.25]", polled).summary["bytes/down"] == 4 * 4810 * 4


def test_heterofl_without_a_whole_model_is_fedavg_on_the_widest(run, npz, tmp_path):
    common = npz(**clients_of([5, 9])), "aggregator.weighting=uniform local.batch_size=4"
    hetero = *common, custom("Plain"), "algorithm=heterofl algorithm.widths=[0.5]"
    corners = {"a.weight": np.s_[:4], "a.bias": np.s_[:4], "b.weight": np.s_[:, :4], "b.bias": np.s_[:]}
    first, found = (run(*hetero, f"rounds={rounds}").weights for rounds in (0, 2))
    safetensors.torch.save_file(
        {n: first[n][part].contiguous() for n, part in corners.items()}, tmp_path / "narrow.safetensors"
    )
    narrow = run(*common, custom("Plain +model.width=4"), f"init_weights={tmp_path}/narrow.safetensors rounds=2")
    torch.testing.assert_close({name: found[name][part] for name, part in corners.items()}, narrow.weights)
    assert not found["a.weight"][4:].any() and not found["b.weight"][:, 4:].any()
    with pytest.raises(ConfigError, match="Add a width of 1"):
        run("algorithm=heterofl algorithm.widths=[0.5] model=resnet20 model.norm=group")
