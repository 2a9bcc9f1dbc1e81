"""Both trainers against a loop written by hand, and the choice between them."""

import itertools

import nets
import numpy as np
import pytest
import reference
import safetensors.torch
import torch
from conftest import clients_of, custom

from simulator.errors import ConfigError

ENGINES = ["stacked", "serial"]
# With batches of 4: one sample, B - 1, B, B + 1, and longer ones with every remainder.
SIZES = [1, 3, 4, 5, 9, 14, 19, 16]
FULL = {"epochs": 2, "momentum": 0.8, "weight_decay": 0.01, "mu": 0.3}


@pytest.fixture
def compare(run, npz, tmp_path):
    def compare(name, engine, settings, arrays=None, more="", rates=None, tolerance=1e-5):
        arrays = arrays or clients_of(SIZES)
        torch.manual_seed(1)
        model = getattr(nets, name)()
        safetensors.torch.save_file({k: w.clone() for k, w in model.state_dict().items()}, tmp_path / "first")
        settings = {"batch_size": 4, "mu": 0.0, **settings}
        typed = [f"{'algorithm' if key == 'mu' else 'local'}.{key}={value}" for key, value in settings.items()]
        result = run(
            npz(**arrays),
            custom(name),
            f"algorithm=fedprox rounds=3 local.shuffle=false engine={engine} init_weights={tmp_path / 'first'}",
            *typed,
            more,
        )
        weights, losses = reference.train(model, arrays, 3, rates, **settings)
        assert result.summary["engine"] == engine
        assert (result.summary["routes"].keys() <= {"recorded", "compiled"}) == (engine == "stacked")
        torch.testing.assert_close(result.weights, dict(weights), atol=tolerance, rtol=0)
        assert [row["train/loss"] for row in result.metrics] == pytest.approx(losses, abs=1e-5)
        return result

    return compare


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["Plain", "Normed", "FrozenAndTied", "InPlace"])
@pytest.mark.parametrize("settings", [{}, FULL], ids=["sgd", "full"])
def test_ragged_clients_match_the_hand_loop(compare, name, engine, settings):
    assert ("padding" in compare(name, engine, settings).log) == (name == "Normed" and engine == "stacked")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("settings", [{}, FULL, {"accumulate": 2, "clip": 0.5}], ids=["sgd", "full", "accumulate"])
def test_convolutions_match_the_hand_loop(compare, engine, settings):
    compare("Convolutional", engine, settings, clients_of(SIZES, (2, 8, 8)))


@pytest.mark.parametrize("engine", ENGINES)
def test_embeddings_and_attention_match_the_hand_loop(compare, engine):
    arrays = clients_of(SIZES)
    arrays["x"] = np.random.default_rng(0).integers(7, size=(sum(SIZES), 5))
    assert not compare("Attending", engine, FULL, arrays).weights["embed.weight"][0].any()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "settings",
    [
        {"mu": 0.5},
        {"weight_decay": 0.1},
        {"mu": 0.5, "weight_decay": 0.1, "epochs": 3},
        {"steps": 7},
        {"batch_size": 1000},
        {"label_smoothing": 0.2},
        {**FULL, "nesterov": True},
        {**FULL, "clip": 0.3},
        {**FULL, "accumulate": 3},
        {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1, "mu": 0.3, "epochs": 2},
        {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1, "clip": 0.3},
        {"optimizer": "adam", "lr": 0.05, "amsgrad": True, "steps": 6, "accumulate": 2},
    ],
    ids=str,
)
def test_every_local_option_matches_the_hand_loop(compare, engine, settings):
    compare("Plain", engine, settings)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("settings", [{**FULL, "accumulate": 2}, {"steps": 5}], ids=str)
def test_batch_norm_with_accumulation_or_steps(compare, engine, settings):
    compare("Normed", engine, settings)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("schedule=cosine schedule.floor=0.01", [0.05, 0.04, 0.02]),
        ("schedule=cosine schedule.warmup=1", [0.025, 0.05, 0.025]),
        ("schedule=cosine schedule.rounds=2", [0.05, 0.025, 0]),
        ("schedule=step schedule.every=2 schedule.gamma=0.5", [0.05, 0.05, 0.025]),
        ("schedule.warmup=4", [0.01, 0.02, 0.03]),
    ],
)
def test_the_rate_follows_its_schedule_across_rounds(compare, engine, schedule, rates):
    result = compare("Plain", engine, {}, more=schedule, rates=rates)
    assert [row["train/lr"] for row in result.metrics] == pytest.approx(rates)


@pytest.mark.parametrize("name", ["Centring", "FaintlyMixing", "DividingByBatch", "Counting", "Remembering"])
@pytest.mark.parametrize("settings", [FULL, {"accumulate": 2}], ids=["full", "accumulate"])
def test_a_model_that_mixes_samples_is_not_padded(compare, name, settings):
    assert "only batches of equal size are stacked" in compare(name, "stacked", settings).log


def test_an_update_does_not_depend_on_its_neighbours(run, npz):
    common = npz(**clients_of(SIZES)), custom("Normed"), "rounds=3 local.batch_size=4 local.epochs=3 local.momentum=0.9"
    common += ("algorithm=fedprox system.stragglers=0.5 clients_per_round=6",)
    expected = run(*common, "engine=serial")
    for engine, pack_size in itertools.product(ENGINES, [1, 3, 8]):
        found = run(*common, f"engine={engine} pack_size={pack_size}")
        torch.testing.assert_close(found.weights, expected.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Branching", "needs a tensor's values in Python"),
        ("Noisy", "draws random numbers outside torch"),
        ("Normed +model.momentum=null", "in item"),
    ],
)
def test_a_model_that_cannot_be_stacked_says_why(run, npz, name, reason):
    common = npz(**clients_of(SIZES)), custom(name), "rounds=1"
    result = run(*common)
    assert result.summary["engine"] == result.config["engine"] == "serial"
    (line,) = [line for line in result.log.splitlines() if "not stacking" in line]
    assert reason in line
    with pytest.raises(ConfigError, match="engine=stacked: the model can't be stacked"):
        run(*common, "engine=stacked")


@pytest.mark.parametrize("name", ["Recurrent", "Hooked", "Damping", "Aliasing"])
def test_recurrent_layers_hooks_and_aliases_are_stacked(run, npz, name):
    common = npz(**clients_of(SIZES)), custom(name), "rounds=2"
    torch.testing.assert_close(
        run(*common, "engine=stacked").weights, run(*common, "engine=serial").weights, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("name", ["NormedWithDropout", "lazy"])
def test_random_and_lazy_layers_are_stacked(run, npz, name):
    assert run(npz(**clients_of(SIZES)), custom(name), "rounds=1").summary["engine"] == "stacked"


@pytest.mark.parametrize("engine", ENGINES)
def test_batch_norm_statistics_are_averaged_and_keep_their_form(run, npz, engine):
    x = np.array([[-1, 1, -1, 1, -1, 1, 3, 5]], np.float32).T
    data = npz(x=x, y=np.arange(8) % 2, client=[0] * 6 + [1] * 2)
    weights = run(data, custom("InputNorm"), f"rounds=2 engine={engine} server.lr=5 server.momentum=0.9").weights
    assert weights["norm.running_mean"].item() == pytest.approx(1)
    assert weights["norm.running_var"].item() == pytest.approx(0.75 * 1.2 + 0.25 * 2)
    torch.testing.assert_close(weights["norm.num_batches_tracked"], torch.tensor(2))


def test_statistics_of_very_unlike_scales_all_survive(run, npz):
    x = np.array([[-1e6, -0.01], [1e6, 0.01]] * 2, np.float32)
    weights = run(
        npz(x=x, y=[0, 1, 0, 1], client=[0, 0, 1, 1]), custom("InputNorm +model.features=2"), "rounds=2"
    ).weights
    assert weights["norm.running_var"].tolist() == pytest.approx([2e12, 2e-4], rel=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_clients_without_samples_change_nothing(run, npz, engine, tmp_path):
    arrays = clients_of([5, 7])
    common = custom("Plain"), f"rounds=2 engine={engine} pack_size=2 server.momentum=0.5"
    (listed := tmp_path / "rows.json").write_text(
        str([np.flatnonzero(arrays["client"] == k).tolist() for k in range(4)])
    )
    with_empty = f"{npz(**arrays, x_test=arrays['x'][:2] + 1, y_test=[0, 1])} partition=file partition.path={listed}"
    assert run(with_empty, *common).model_bytes == run(npz(**arrays), *common).model_bytes
    few = run(with_empty, *common, "rounds=12 clients_per_round=1")
    idle = [(a, b) for a, b in zip(few.metrics, few.metrics[1:], strict=False) if b["train/clients"] == 0]
    assert idle
    assert all(after["train/loss"] is None and after["test/loss"] == before["test/loss"] for before, after in idle)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_pack_in_which_nobody_can_step(run, npz, engine):
    common = npz(**clients_of([2] + [1] * 30)), custom("Normed"), f"engine={engine} clients_per_round=3"
    result = run(*common, "rounds=1")
    assert result.metrics[0]["train/loss"] is None
    assert result.model_bytes == run(*common, "rounds=0").model_bytes


@pytest.mark.parametrize(
    "model", ["linear", "mlp", "lenet5", "cnn", "resnet20", "resnet20 model.norm=group", "resnet18 model.norm=group"]
)
def test_built_in_models_agree_in_both_engines(run, npz, model):
    common = npz(**clients_of([8, 6], (3, 8, 8))), f"model={model} rounds=1 local.lr=0.001 pack_size=2"
    stacked, serial = (run(*common, f"engine={engine}") for engine in ENGINES)
    assert stacked.summary["routes"].keys() <= {"recorded", "compiled"}
    torch.testing.assert_close(stacked.weights, serial.weights, atol=1e-4, rtol=0)


def test_a_deep_network_is_not_rejected_for_its_rounding(run):
    result = run("model=resnet56 partition.clients=179 clients_per_round=2 engine=stacked rounds=1 eval.every=0")
    assert result.summary["routes"] == {"recorded": 1}


def test_empty_parameters_and_late_buffers_give_the_same_bits(run, npz):
    arrays, many = clients_of(SIZES), clients_of([3000])
    common = npz(**arrays, x_test=many["x"], y_test=many["y"]), custom("Quirky"), "rounds=2 pack_size=4"
    assert run(*common).outcome == run(*common, nprocs=2).outcome


def test_a_counter_that_nothing_reads_is_fine(run):
    assert "warning" not in run(custom("Unfit +model.how=counts"), "rounds=1 clients_per_round=2").log
