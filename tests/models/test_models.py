"""The built-in models, and loading weights."""

import nets
import pytest
import safetensors.torch
import torch
from conftest import clients_of, config_of, custom

from simulator.config.config import GROUPS
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.models.parts import output_of


@pytest.mark.parametrize(
    ("model", "shape", "parameters"),
    [
        ("linear", (60,), 610),
        ("mlp", (1, 28, 28), 50_890),
        ("mlp model.hidden=[200,200]", (784,), 199_210),
        ("lenet5", (1, 28, 28), 61_706),
        ("lenet5", (3, 32, 32), 62_006),
        ("cnn", (1, 28, 28), 1_663_370),
        ("fedpac_cnn", (1, 28, 28), 117_066),
        ("pfllib_cnn", (1, 28, 28), 582_026),
        ("pfllib_cnn", (3, 32, 32), 878_538),
        ("emnist_cnn", (3, 32, 32), 1_626_442),
        ("bucketing_cnn", (1, 28, 28), 1_199_882),
        ("tanh_cnn", (1, 28, 28), 26_010),
        ("heterofl_cnn model.width=4", (1, 28, 28), 6_594),
        ("heterofl_cnn model.width=8", (1, 28, 28), 25_274),
        ("wide_resnet", (3, 32, 32), 10_961_370),
        ("resnet20", (3, 32, 32), 272_474),
        ("resnet56", (3, 32, 32), 855_770),
        ("resnet18 model.norm=group", (3, 32, 32), 11_173_962),
    ],
)
def test_sizes_are_the_known_ones(model, shape, parameters):
    assert sum(p.numel() for p in config_of(f"model={model}").model.build(shape, 10).parameters()) == parameters


def test_the_emnist_network_has_the_papers_size_and_dropout():
    module = config_of("model=emnist_cnn").model.build((1, 28, 28), 62)
    assert sum(p.numel() for p in module.parameters()) == 1_206_590
    assert [layer.p for layer in module.body if isinstance(layer, torch.nn.Dropout)] == [0.25, 0.5]


@pytest.mark.parametrize(("name", "side", "stem"), [("pfllib_cnn", 4, (32, 12, 12)), ("emnist_cnn", 6, (64, 12, 12))])
def test_a_network_is_cut_after_its_first_pooling_and_refuses_tiny_images(name, side, stem):
    architecture = config_of(f"model={name}").model
    assert output_of(architecture.build((28, 28), 3), architecture.stem, torch.zeros(2, 28, 28))[0].shape[1:] == stem
    assert architecture.build((side, side), 3)(torch.zeros(2, side, side)).shape == (2, 3)
    with pytest.raises(ConfigError, match=f"{side - 1}x9.*try model=mlp"):
        architecture.build((1, side - 1, 9), 3)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in GROUPS["model"]
        if name
        not in ("custom", "ctpn", "unet", "char_lstm", "transformer", "huggingface", "random_llama", "recommender")
    ],
)
def test_models_size_themselves_from_the_data(name):
    architecture = config_of(f"model={name}").model
    for shape in [(1, 8, 8), (3, 17, 40), (15, 15)]:
        assert architecture.build(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


def test_the_saved_model_loads_into_the_bare_module_and_scores_the_same(run, npz):
    arrays = clients_of([9, 12])
    data = npz(**clients_of([9, 12], seed=1), x_test=arrays["x"], y_test=arrays["y"]), custom("FrozenAndTied")
    result = run(*data, "rounds=2")
    module = nets.FrozenAndTied()
    module.load_state_dict(result.weights, strict=True)
    loss = torch.nn.functional.cross_entropy(module(torch.tensor(arrays["x"])), torch.tensor(arrays["y"]))
    assert result.summary["test/loss"] == pytest.approx(loss.item())
    again = run(*data, f"rounds=0 seed=5 init_weights={result.path}/model.safetensors")
    assert again.summary["test/loss"] == result.summary["test/loss"]
    assert (again.model_bytes, again.metrics, again.summary["round"]) == (result.model_bytes, [], 0)


def test_tied_weights_may_be_saved_under_one_name(npz, tmp_path):
    module = nets.FrozenAndTied()
    safetensors.torch.save_model(module, tmp_path / "w")
    job = prepare(config_of(f"{npz(**clients_of([5]))} {custom('FrozenAndTied')} init_weights={tmp_path / 'w'}"))
    torch.testing.assert_close(job.module().state_dict(), module.state_dict())


def test_weights_that_do_not_fit_are_refused_by_name(tmp_path):
    safetensors.torch.save_file({"head.weight": torch.zeros(3, 64), "extra": torch.zeros(1)}, tmp_path / "w")
    message = r"missing: head.bias. unexpected: extra. wrong shape: head.weight \(3, 64\), not \(10, 64\)"
    with pytest.raises(ConfigError, match=message):
        prepare(config_of(f"model=linear init_weights={tmp_path / 'w'}"))


def test_every_rank_gets_the_same_module_even_if_it_is_built_unseeded(npz):
    job = prepare(config_of(f"{npz(**clients_of([5]))} {custom('Unseeded')}"))
    one, other = job.module(), job.module()
    assert torch.equal(one.a.weight, other.a.weight)
    assert torch.equal(one.shift, other.shift)


@pytest.mark.parametrize(
    ("settings", "shape", "parameters"),
    [("model.padded=false", (1, 28, 28), 44_426), ("model.projection=256", (3, 32, 32), 92_626)],
)
def test_lenet5_can_be_the_network_of_niid_bench_or_of_moon(settings, shape, parameters):
    module = config_of(f"model=lenet5 {settings}").model.build(shape, 10)
    assert sum(each.numel() for each in module.parameters()) == parameters
    assert isinstance(module.body[-1], torch.nn.Linear) == ("projection" in settings)
