"""The compiled kernels against torch and the serial trainer, and what a run says of them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of
from hypothesis import assume, given
from hypothesis import strategies as st
from test_stacked import CONFIG, CPU, data_of, mus, sizes
from torch import nn

from simulator import Attack
from simulator.engine.fusion import Fusion, OneClient
from simulator.engine.loader import Loader
from simulator.engine.options import FitOptions
from simulator.engine.plan import Planner
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked import compiled
from simulator.engine.stacked.trainer import StackedTrainer, StackingOptions
from simulator.engine.trainer import summed
from simulator.engine.weights import Layout
from simulator.errors import ConfigError, Diverged
from simulator.kernels import library
from simulator.kernels.convolution import ConvolveAndPool, Geometry
from simulator.population.cohort import Cohort

pytestmark = pytest.mark.skipif(library.missing_because() is not None, reason=str(library.missing_because()))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def by_torch(x, weight, bias, geometry):
    biases = [None] * len(x) if bias is None else bias
    return torch.stack([F.max_pool2d(F.conv2d(*own, *geometry), 2) for own in zip(x, weight, biases, strict=True)])


@given(
    pairs(1, 3),
    st.sampled_from([1, 2, 3, 6, 9]),
    st.sampled_from([1, 6, 8, 11, 17]),
    pairs(2, 13),
    pairs(1, 5),
    st.builds(Geometry, pairs(1, 3), pairs(0, 3)),
    st.booleans(),
    st.permutations(range(5)),
)
def test_the_fused_layer_is_conv2d_and_max_pool2d(leading, channels, filters, sides, size, geometry, biased, order):
    """Small whole numbers make every sum exact, and many maxima equal."""
    torch.manual_seed(0)
    shapes = (*leading, channels, *sides), (leading[0], filters, channels, *size), (leading[0], filters)
    x, weight, bias = (torch.randint(-2, 3, shape).float() for shape in shapes)
    assume(geometry.suits(x.shape[1:], weight.shape[1:]))
    x = x.permute(order).contiguous().permute(np.argsort(order).tolist())
    given = [tensor.requires_grad_() for tensor in (x, weight, bias)[: 2 + biased]]
    outputs = [layer(x, weight, bias if biased else None, geometry) for layer in (ConvolveAndPool.apply, by_torch)]
    gradient = torch.randint(-1, 2, outputs[1].shape).float()
    found, expected = ([output, *torch.autograd.grad(output, given, gradient)] for output in outputs)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_fused_layer_passes_nan_on_and_has_a_second_derivative():
    torch.manual_seed(0)
    x, weight, geometry = torch.randn(2, 2, 3, 7, 7), torch.randn(2, 4, 3, 2, 2), Geometry((1, 1), (0, 0))

    def second(layer):
        own = weight.clone().requires_grad_()
        (first,) = torch.autograd.grad(layer(x, own, None, geometry).square().sum(), own, create_graph=True)
        return torch.autograd.grad(first.square().sum(), own)

    torch.testing.assert_close(second(ConvolveAndPool.apply), second(by_torch), atol=0.1, rtol=1e-4)
    x[0, 1, 2, 3, 2] = torch.nan
    found, expected = ConvolveAndPool.apply(x, weight, None, geometry), by_torch(x, weight, None, geometry)
    torch.testing.assert_close(found, expected, equal_nan=True)


def changes_the_input(x, convolve):
    y = convolve(x := x.clone())
    x.zero_()
    return F.max_pool2d(y, 2)


def uses_it_twice(x, convolve):
    y = convolve(x)
    return F.max_pool2d(active := F.relu(y), 2) + y.mean() + torch.cat([active, y]).square().mean()


def in_place(x, convolve):
    y = convolve(x)
    y.relu_()
    return F.max_pool2d(y, 2) + y.mean()


def writes_through_a_view(x, convolve):
    y = F.max_pool2d(convolve(x).relu(), 2)
    y.view(3, -1)[:, :5] = 0
    return y


FORWARDS = [
    (1, writes_through_a_view),
    (1, lambda x, convolve: F.max_pool2d(F.leaky_relu(convolve(x), 0.3).tanh(), (2, 2), [2])),
    (1, lambda x, convolve: F.max_pool2d(convolve(x, padding="same"), 2).relu().view(3, -1)),
    (1, uses_it_twice),
    (1, in_place),
    (0, changes_the_input),
    (0, lambda x, convolve: convolve(x).relu()),
    (0, lambda x, convolve: F.max_pool2d(F.leaky_relu(convolve(x), -0.3), 2)),
    (0, lambda x, convolve: F.max_pool2d(F.gelu(convolve(x)), 2)),
    (0, lambda x, convolve: F.max_pool2d(convolve(x), 2, ceil_mode=True)),
    (0, lambda x, convolve: F.max_pool2d(convolve(x), 2, 1)),
    (0, lambda x, convolve: F.max_pool2d(convolve(x), 2, return_indices=True)[0]),
    (0, lambda x, convolve: F.max_pool2d(convolve(x, dilation=2), 2)),
    (0, lambda x, convolve: torch.vmap(lambda x: F.max_pool2d(convolve(x), 2))(x[None])),
]


@pytest.mark.parametrize(("fused", "forward"), FORWARDS)
def test_only_what_commutes_is_fused_and_any_use_gives_torchs_result(fused, forward):
    torch.manual_seed(0)
    x, weight, fusion = torch.randn(3, 2, 7, 7), torch.randn(4, 2, 3, 3, requires_grad=True), Fusion(OneClient())
    arguments = x, lambda x, **how: F.conv2d(x, weight, **how)
    found, expected = fusion.run(forward, *arguments), forward(*arguments)
    assert (fusion.count, type(found)) == (fused, torch.Tensor)
    torch.testing.assert_close(found, expected)
    if forward is not changes_the_input:
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (found, expected)))


locals_ = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 7),
        "epochs": st.integers(1, 2),
        "accumulate": st.sampled_from([1, 1, 2]),
        "momentum": st.sampled_from([0, 0.7]),
        "nesterov": st.booleans(),
        "weight_decay": st.sampled_from([0, 0.1]),
        "decay_biases": st.booleans(),
        "label_smoothing": st.sampled_from([0, 0.1]),
    }
).map(lambda given: replace(CONFIG.local, **given | {"nesterov": given["nesterov"] and given["momentum"] > 0}))


def assert_agrees_with_serial(module, shape, sizes, local, options, stacking, kernel, task=CONFIG.task, start=None):
    data, calls, find = data_of(sizes, shape), [], library._library
    plan = Planner(data, local, False).plan(Cohort.without_stragglers(np.arange(len(sizes))), 0)
    parts, start = (module, task, local, CONFIG.precision, Loader(data, CPU)), start or Layout(module).copy()

    class Spy:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(find(), name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_library", Spy)
        patch.setattr(compiled, "BYTES_A_CALL", 1000)
        outcomes = [
            each.fit(start, plan, options) for each in (StackedTrainer(*parts, stacking), SerialTrainer(*parts))
        ]
    found, expected = ([each.weights, summed(each.losses.numpy(), each.counts), each.taken] for each in outcomes)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4, check_dtype=False)
    assert kernel in calls


@given(st.data(), sizes, locals_, mus)
def test_a_compiled_chain_agrees_with_the_serial_trainer(data, sizes, local, mu):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    widths = data.draw(st.lists(st.sampled_from([1, 5, 16, 19, 33]), min_size=1, max_size=3))
    activations, layers = st.sampled_from([nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.Identity()]), []
    for inputs, outputs in zip(widths, [*widths[1:], 3], strict=True):
        layers += [nn.Linear(inputs, outputs, bias=data.draw(st.booleans())), data.draw(activations)]
    layout = Layout(module := nn.Sequential(*layers))

    def maybe_stacks():
        stacks = {name: 0.3 * torch.randn(len(sizes), *shape) for name, shape in layout.shapes.items()}
        return stacks if data.draw(st.booleans()) else None

    only = data.draw(st.none() | st.lists(st.sampled_from(layout.parameters), min_size=1, unique=True))
    options = FitOptions(0.03, mu, maybe_stacks(), only=only, correction=maybe_stacks())
    task = replace(CONFIG.task, weights=data.draw(st.sampled_from([None, torch.tensor([0.5, 0, 2])])))
    stacking = StackingOptions(True, True, compiles_chain=True)
    assert_agrees_with_serial(module, widths[:1], sizes, local, options, stacking, "train_dense", task, maybe_stacks())


@given(st.data(), sizes, locals_, mus)
def test_fused_convolutions_agree_with_the_serial_trainer(data, sizes, local, mu):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    layers, channels = [], 2
    for outputs in data.draw(st.lists(st.sampled_from([3, 8, 10]), min_size=1, max_size=2)):
        size, stride, biased = data.draw(pairs(1, 3)), data.draw(pairs(1, 2)), data.draw(st.booleans())
        after = [data.draw(st.sampled_from([nn.ReLU(inplace=True), nn.LeakyReLU(), nn.Tanh()])), nn.MaxPool2d(2)]
        convolution = nn.Conv2d(channels, outputs, size, stride, data.draw(pairs(2, 3)), bias=biased)
        layers += [convolution.requires_grad_(data.draw(st.booleans())), *data.draw(st.permutations(after))]
        channels = outputs
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 3))
    stacking = StackingOptions(data.draw(st.booleans()), False, fuses=True)
    assert_agrees_with_serial(module, (2, 9, 8), sizes, local, FitOptions(0.03, mu), stacking, "convolve_and_pool")


@pytest.fixture
def pictures(npz):
    return f"{npz(**clients_of([9, 4, 7, 12, 5, 8], (1, 8, 8)))} data.test_fraction=0.3 local.batch_size=4 pack_size=2"


@pytest.mark.parametrize("model", ["model=mlp", "model=lenet5", "model=lenet5 algorithm=fedpac"])
def test_a_run_records_its_kernels_and_keeps_its_bits_on_any_ranks(run, pictures, model):
    one, three, without = (run(pictures, model, f"rounds=2 kernels={k}", nprocs=n) for k, n in RUNS)
    assert [each.summary["kernels"] for each in (one, three, without)] == [True, True, False]
    assert "compiled kernels" in one.log
    assert one.outcome == three.outcome
    torch.testing.assert_close(one.weights, without.weights, atol=1e-5, rtol=1e-4)
    assert one.summary["test/loss"] == pytest.approx(without.summary["test/loss"], rel=1e-4)


RUNS = ("auto", 1), ("true", 3), ("false", 1)


def test_a_run_keeps_its_route_on_resume_or_says_that_it_cannot(run, pictures, monkeypatch):
    began_with = run(pictures, "rounds=1")
    with monkeypatch.context() as patch:
        patch.setattr(library, "missing_because", lambda: "they were not built")
        began_without = run(pictures, "rounds=1")
        assert "without compiled kernels, which changes its rounding: they were not built" in (
            run("resume=true rounds=2", folder=began_with.path).log
        )
        with pytest.raises(ConfigError, match="kernels=true: they were not built"):
            run(pictures, "kernels=true")
    resumed = run("resume=true rounds=3", folder=began_without.path)
    assert resumed.outcome == run(pictures, "rounds=3 kernels=false").outcome
    assert not json.loads(max(resumed.path.glob("checkpoints/*/checkpoint.json")).read_text())["kernels"]


@pytest.mark.parametrize("setting", ["engine=serial", "local.optimizer=adam", "precision=bf16"])
def test_kernels_that_cannot_act_are_refused(run, pictures, setting):
    with pytest.raises(ConfigError, match="kernels=true: the"):
        run(pictures, setting, "kernels=true")


def test_a_client_that_diverges_in_the_kernel_is_named(run, npz):
    arrays = clients_of([8, 8, 8])
    arrays["x"][arrays["client"] == 1] *= 1e30
    with pytest.raises(Diverged, match="client 1 diverged"):
        run(npz(**arrays), "kernels=true pack_size=3 local.batch_size=2 local.lr=100")


class Noise(Attack):
    def poison(self, x, y, setup):
        return x + torch.randn_like(x), y


def test_an_attack_that_draws_gives_the_same_bits_on_any_ranks(run):
    attack = "attack=custom attack._target_=test_kernels.Noise attack.fraction=0.5 rounds=2 pack_size=20 kernels=true"
    assert run(attack).outcome == run(attack, nprocs=2).outcome


def test_a_lone_client_gets_the_kernel_too_and_is_otherwise_trained_serially(run):
    found = [run("rounds=1 clients_per_round=1", more).summary for more in ("", "local.optimizer=adam")]
    assert [(each["engine"], each["kernels"]) for each in found] == [("stacked", True), ("serial", False)]
