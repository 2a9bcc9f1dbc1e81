"""The compiled kernels against torch and the serial trainer, and what a run says of them."""

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of
from hypothesis import assume, given, settings, strategies as st
from test_stacked import CONFIG, CPU, assert_engines_agree, mus, sizes
from torch import nn

from simulator import Attack
from simulator.engine.stacked import programs
from simulator.engine.stacked.trainer import Stacking
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Layout
from simulator.errors import ConfigError, Diverged
from simulator.kernels import convolution, library
from simulator.kernels.compiling import compiled, mixed
from simulator.kernels.operators import multiply
from simulator.kernels.program import add_digits, fill_uniform, run_steps
from simulator.kernels.rewrites import with_convolutions
from simulator.randomness import hashed
from simulator.record.batching import run_stacked
from simulator.record.functional import functional
from simulator.record.recorder import record
from simulator.runtime import sums

pytestmark = pytest.mark.skipif(library.missing_because() is not None, reason=str(library.missing_because()))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def by_torch(x, weight, bias, geometry):
    biases = [None] * len(x) if bias is None else bias
    return torch.stack([F.max_pool2d(F.conv2d(*own, *geometry), 2) for own in zip(x, weight, biases, strict=True)])


@given(
    pairs(1, 3),
    st.sampled_from([1, 2, 3, 6, 9, 16]),
    st.sampled_from([1, 6, 8, 11, 17, 32, 70]),
    pairs(2, 19),
    pairs(1, 5),
    st.tuples(pairs(1, 3), pairs(0, 3)),
    st.booleans(),
    st.permutations(range(5)),
)
def test_the_fused_layer_is_conv2d_and_max_pool2d(leading, channels, filters, sides, size, geometry, biased, order):
    """Small whole numbers make every sum exact, and many maxima equal."""
    torch.manual_seed(0)
    shapes = (*leading, channels, *sides), (leading[0], filters, channels, *size), (leading[0], filters)
    x, weight, bias = (torch.randint(-2, 3, shape).float() for shape in shapes)
    assume(convolution.suits(x.shape[1:], weight.shape[1:], *geometry))
    x = x.permute(order).contiguous().permute(np.argsort(order).tolist())
    given = [tensor.requires_grad_() for tensor in (x, weight, bias)[: 2 + biased]]
    expected = by_torch(x, weight, bias if biased else None, geometry)
    gradient = torch.randint(-1, 2, expected.shape).float()
    with torch.no_grad():
        pooled, winners = convolution.FORWARD[True].function(x, weight, bias if biased else None, *geometry)
        of_weight, of_bias, of_x = convolution.BACKWARD[True].function(
            gradient, x, weight, winners, *geometry, [True, True]
        )
    found = [pooled, of_x, of_weight, of_bias][: 3 + biased]
    torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, given, gradient)], atol=0, rtol=0)


@settings(max_examples=120)
@given(
    pairs(1, 3),
    st.tuples(*[st.sampled_from([1, 3, 8, 16, 16, 32, 48, 70])] * 2),
    pairs(1, 15),
    st.tuples(st.just((3, 3)), st.just((1, 1))) | st.tuples(pairs(1, 5), pairs(1, 3)),
    pairs(0, 2),
    st.tuples(st.booleans(), st.booleans()),
    st.just((0, 1, 3, 4, 2)) | st.permutations(range(5)),
)
def test_a_layer_alone_is_conv2d(leading, widths, sides, form, padding, wanted, order):
    """Some of these take Winograd's way, which rounds."""
    torch.manual_seed(0)
    shapes = (*leading, widths[0], *sides), (leading[0], widths[1], widths[0], *form[0]), (leading[0], widths[1])
    x, weight, bias = (torch.randint(-2, 3, shape).float() for shape in shapes)
    assume(convolution.suits(x.shape[1:], weight.shape[1:], form[1], padding, pools=False))
    assert_is_conv2d(
        x.permute(order).contiguous().permute(np.argsort(order).tolist()), weight, bias, (form[1], padding), wanted
    )


def assert_is_conv2d(x, weight, bias, geometry, wanted):
    given = [tensor.requires_grad_() for tensor in (weight, bias, x)]
    expected = torch.stack([F.conv2d(x[k], weight[k], bias[k] * wanted[0], *geometry) for k in range(len(x))])
    gradient = torch.randint(-1, 2, expected.shape).float()
    with torch.no_grad():
        output = convolution.FORWARD[False].function(x, weight, bias if wanted[0] else None, *geometry)
        found = convolution.BACKWARD[False].function(gradient, x, weight, None, *geometry, list(wanted))
    assert [each is not None for each in found] == [True, *wanted]
    for own, theirs in zip((output, *found), (expected, *torch.autograd.grad(expected, given, gradient)), strict=True):
        assert own is None or (own - theirs).abs().max() <= 2e-5 * (1 + theirs.abs().max())


@settings(max_examples=40)
@given(pairs(1, 4), st.tuples(*[st.sampled_from([16, 32, 48, 80])] * 2), pairs(5, 18), pairs(0, 2), st.booleans())
def test_winograds_way_is_conv2d(leading, widths, sides, padding, of_x):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(*leading, *sides, widths[0]).movedim(4, 2),
        torch.randn(leading[0], widths[1], widths[0], 3, 3),
    )
    assert_is_conv2d(x, weight, torch.zeros(leading[0], widths[1]), ((1, 1), padding), (False, of_x))


def test_the_fused_layer_passes_nan_on():
    torch.manual_seed(0)
    x, weight, geometry = torch.randn(2, 2, 3, 7, 7), torch.randn(2, 4, 3, 2, 2), ((1, 1), (0, 0))
    x[0, 1, 2, 3, 2] = torch.nan
    found, expected = (
        convolution.FORWARD[True].function(x, weight, None, *geometry)[0],
        by_torch(x, weight, None, geometry),
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


def in_any_layout(data, *shape):
    """Small whole numbers, whose sums are exact, with their axes in any order and perhaps with gaps."""
    order, step = data.draw(st.permutations(range(len(shape)))), data.draw(st.sampled_from([1, 1, 2]))
    memory = torch.randint(-3, 4, [*(shape[axis] for axis in order), step]).float()
    return memory[..., 0].permute(np.argsort(order).tolist())


@settings(max_examples=150)
@given(st.data(), st.tuples(*[st.sampled_from([1, 4, 5, 16, 33, 70, 100, 530])] * 3), st.sampled_from([0, 1, 0.5]))
def test_a_product_is_torchs_at_any_size_and_layout(data, sizes, beta):
    torch.manual_seed(0)
    (rows, depth, columns), batch = sizes, data.draw(st.sampled_from([(), (2,)]))
    left, right = in_any_layout(data, *batch, rows, depth), in_any_layout(data, *batch, depth, columns)
    base = in_any_layout(data, *data.draw(st.sampled_from([(columns,), (*batch, rows, columns)])))
    assert torch.equal(multiply(base, left, right, alpha=2, beta=beta), 2 * left @ right + beta * base)


OPERATORS = [
    lambda a, b: (a + 2 * b - 3, 1 - a, -b, a / (b.square() + 1), a.reciprocal(), torch.addcmul(a, a, b, value=3)),
    lambda a, b: (a.relu(), F.leaky_relu(a, 0.2), a.tanh(), a.sigmoid(), a.exp(), a.expm1(), a.log(), a.sqrt()),
    lambda a, b: ((a / 2).ceil(), a.clamp(min=-1), a.clamp(-1, 2), a.maximum(b), a.minimum(b), a.lerp(b, 0.25)),
    lambda a, b: (a * (a > b), a.where(a <= 0, b), a.masked_fill(b >= 1, 5), (a < b).float()),
    lambda a, b: (a.sum(), a.sum(0), a.sum((1, 2), keepdim=True), a.mean(-1), a.norm(dim=1), (a * b).mean((0, 2))),
    lambda a, b: ((30 * a).log_softmax(0), a.log_softmax(-1), torch.cat([a, a + b], 1), torch.stack([a, a], -2)),
    lambda a, b: ((30 * a).softmax(0), a.softmax(-1), F.layer_norm(a.contiguous(), a.shape[1:], eps=0.1)),
    lambda a, b: (a.clone().add_(b).mul_(2), torch.zeros_like(a).copy_(b), a.mT.contiguous(), torch.full((3,), 2.5)),
]


@given(st.data(), st.tuples(*[st.sampled_from([1, 3, 16, 19])] * 3), st.sampled_from(OPERATORS))
def test_a_program_gives_what_its_operators_give(data, shape, function):
    torch.manual_seed(0)
    a, b = in_any_layout(data, *shape), in_any_layout(data, *(data.draw(st.sampled_from([1, n])) for n in shape))
    a[0, 0, 0] = data.draw(st.sampled_from([0, torch.nan]))
    expected = function(a, b)
    inputs = [a, b, *(found := [torch.empty(each.shape) for each in expected])]
    graph = record(
        lambda a, b, *outputs: [out.copy_(each) for out, each in zip(outputs, function(a, b), strict=True)], inputs, CPU
    )
    program = compiled(graph, {value.storage: (slot, 0) for slot, value in enumerate(graph.inputs, 1)})
    for each in found:
        each.fill_(77)
    slots = np.array([[address, 0, 0, 0, 0, 0] for address in (0, *(each.data_ptr() for each in inputs))])
    run_steps(np.array([[program.address, program.length, 0, 0]]), slots)
    torch.testing.assert_close(found, list(expected), equal_nan=True)


WITH_TORCH = [
    lambda a, b: (F.layer_norm(a + b, a.shape[-1:]).mT.relu() * 2, (a * b).softmax(1).sum(0)),
    lambda a, b: ((a * 2).cumsum(0).add_(b).sin_()[1:].mul_(3), (a.sort(-1).indices * (a > b)).float() + 1),
]


@given(st.data(), st.tuples(*[st.sampled_from([2, 3, 19])] * 3), st.sampled_from([*OPERATORS[1::2], *WITH_TORCH]))
def test_kernels_with_torchs_calls_between_them_give_what_the_operators_give(data, shape, function):
    torch.manual_seed(0)
    a, b = in_any_layout(data, *shape), in_any_layout(data, *shape)
    inputs = [a, b, *(found := [torch.empty(each.shape) for each in function(a, b)])]
    graph = record(
        lambda a, b, *outputs: [out.copy_(each) for out, each in zip(outputs, function(a, b), strict=True)], inputs, CPU
    )
    parts = mixed(graph.bound(dict(zip(graph.inputs, inputs, strict=True))))
    for _ in range(2):
        a.add_(1)
        for part in parts:
            part()
        torch.testing.assert_close(found, list(function(a, b)), equal_nan=True)


def test_a_record_whose_copies_would_cost_more_than_its_calls_is_left_to_torch():
    graph = record(lambda a: [a.add_(a.sin())], [a := torch.ones(10**6)], CPU)
    assert mixed(graph.bound({graph.inputs[0]: a})) is None


def test_uniform_numbers_are_even_and_unrelated():
    rows = fill_uniform(torch.empty(3, 100_003), hashed(np.zeros(1, np.uint64), np.arange(3)))
    assert 0 <= rows.min() <= rows.max() < 1
    assert (torch.histc(rows, 10, 0, 1) / rows.numel()).tolist() == pytest.approx([0.1] * 10, abs=0.003)
    series = torch.cat([rows[:, :-16], rows[:1, 1:-15], rows[:1, 16:]])
    assert (torch.corrcoef(series) - torch.eye(5)).abs().max() < 0.015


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
    (1, lambda x, convolve: F.max_pool2d(F.leaky_relu(convolve(x), 0.3), (2, 2), [2])),
    (1, lambda x, convolve: F.max_pool2d(F.leaky_relu(convolve(x), 0.3, inplace=True), 2)),
    (1, lambda x, convolve: F.max_pool2d(convolve(x).tanh(), 2)),
    (1, lambda x, convolve: F.max_pool2d(convolve(x, padding="same"), 2).relu().view(3, -1)),
    (0, uses_it_twice),
    (0, in_place),
    (1, changes_the_input),
    (0, lambda x, convolve: convolve(x).relu()),
    (0, lambda x, convolve: F.max_pool2d(F.leaky_relu(convolve(x), -0.3), 2)),
    (0, lambda x, convolve: F.max_pool2d(F.gelu(convolve(x)), 2)),
    (0, lambda x, convolve: F.max_pool2d(convolve(x), 2, ceil_mode=True)),
    (0, lambda x, convolve: F.max_pool2d(convolve(x), 2, 1)),
    (0, lambda x, convolve: torch.mul(*F.max_pool2d(convolve(x), 2, return_indices=True))),
    (0, lambda x, convolve: F.max_pool2d(convolve(x, dilation=2), 2)),
]


@pytest.mark.parametrize(("fused", "forward"), FORWARDS)
def test_only_what_commutes_is_fused_and_any_use_gives_torchs_result(fused, forward):
    torch.manual_seed(0)
    xs, weights = torch.randn(2, 3, 2, 7, 7), torch.randn(2, 4, 2, 3, 3)

    def passes(x, weight):
        output = forward(x, lambda x, **how: F.conv2d(x, weight.requires_grad_(), **how))
        return [output, *(() if forward is changes_the_input else torch.autograd.grad(output.sin().sum(), weight))]

    graph = functional(record(passes, [xs[0].clone(), weights[0].clone()], CPU))[0]
    graph = with_convolutions(graph.giving(graph.outputs))
    assert sum(call.name == "convolve_and_pool" for call in graph.calls) == fused
    expected = [torch.stack(each) for each in zip(*map(passes, xs, weights.clone()), strict=True)]
    torch.testing.assert_close(
        run_stacked(graph, dict(zip(graph.inputs, (xs, weights), strict=True)), {}), expected, atol=1e-4, rtol=1e-4
    )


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
        "clip": st.sampled_from([None, None, 0.5]),
    }
).map(lambda given: replace(CONFIG.local, **given | {"nesterov": given["nesterov"] and given["momentum"] > 0}))


def assert_compiled(module, shape, sizes, local, options, task=CONFIG.task, start=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "BYTES_A_CALL", 1000)
        news = assert_engines_agree(module, shape, sizes, local, options, Stacking(3, kernels=True), task, start)
    assert not news.steps["recorded"]


@given(st.data(), sizes, locals_, mus)
def test_a_compiled_dense_model_agrees_with_the_serial_trainer(data, sizes, local, mu):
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
    assert_compiled(module, widths[:1], sizes, local, options, task, maybe_stacks())


@settings(max_examples=30)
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
    module = nn.Sequential(*layers, nn.Flatten())
    module.append(nn.Linear(module(torch.zeros(1, 2, 9, 8)).shape[1], 3))
    if data.draw(st.booleans()):
        assert_compiled(module, (2, 9, 8), sizes, local, mu)
    else:  # No kernel has this, so the fused layers run in a stack.
        assert_engines_agree(module.append(nn.Softsign()), (2, 9, 8), sizes, local, mu, Stacking(3, kernels=True))


class Residual(nn.Module):
    def __init__(self, channels, groups, size, stride, affine, activation):
        super().__init__()
        self.first, self.activation = nn.Conv2d(2, channels, size, stride, size // 2), activation
        layers = nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.GroupNorm(groups, channels, affine=affine)
        self.block, self.head = nn.Sequential(*layers), nn.Linear(channels, 3)

    def forward(self, x):
        x = self.activation(self.first(x))
        return self.head(torch.tanh(x + self.block(x)).mean((2, 3)))


@settings(max_examples=20)
@given(st.data(), sizes, locals_, mus)
def test_a_compiled_residual_network_agrees_with_the_serial_trainer(data, sizes, local, mu):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    choices = [6, 16, 32], [1, 2], [1, 3, 5], [1, 2], [True, False], [nn.Tanh(), nn.LeakyReLU()]
    module = Residual(*(data.draw(st.sampled_from(each)) for each in choices))
    assert_compiled(module, (2, 11, 10), sizes, local, mu)


class Attending(nn.Module):
    def __init__(self, width, heads, is_first, padding):
        super().__init__()
        self.tokens, self.head = nn.Embedding(9, width, padding), nn.Linear(width, 3)
        self.layer = nn.TransformerEncoderLayer(width, heads, 20, 1e-9, batch_first=True, norm_first=is_first)

    def forward(self, x):
        return self.head(self.layer(self.tokens((x.relu() * 3).clamp(max=8).long())).mean(1))


@settings(max_examples=12)
@given(st.data(), sizes, locals_)
def test_a_compiled_encoder_agrees_with_the_serial_trainer(data, sizes, local):
    """Its dropout is too rare to act, and makes torch take attention apart."""
    torch.manual_seed(data.draw(st.integers(0, 99)))
    module = Attending(*(data.draw(st.sampled_from(each)) for each in ([6, 34], [1, 2], [True, False], [None, 0])))
    assert_compiled(module, (data.draw(st.sampled_from([3, 17])),), sizes, local, 0)


@given(st.sampled_from([1, 19, 100]), st.integers(-126, 84), st.integers(-5, 41), st.booleans())
def test_the_digits_of_a_sum_are_those_that_torch_makes(count, exponent, bits, keeps_rest):
    torch.manual_seed(0)
    numbers = (
        torch.cat([torch.rand(count) * 2 - 1, torch.tensor([0.5, 1.5, -2.5]) / 2.0**bits]).double()
        * 2.0 ** (exponent + bits)
    ).float()
    found, expected = ([torch.arange(count + 3), numbers.clone()] for _ in range(2))
    add_digits(*found, exponent, keeps_rest)
    sums._add_digits(*expected, exponent, keeps_rest)
    torch.testing.assert_close(found[: 1 + keeps_rest], expected[: 1 + keeps_rest], atol=0, rtol=0)


SOURCES = sorted(map(str, Path(library.__file__).parent.glob("*.c")))


def build(compiler, lanes, path, *flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    settings = f"-DLANES={lanes}", "-DSOURCES_HASH=0", "-shared", "-fPIC", "-Wall", "-Werror"
    subprocess.run([compiler, *settings, *flags, *SOURCES, "-o", path], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "lanes"), [("clang", 8), ("clang", 16), ("aarch64-linux-gnu-gcc", 4)])
def test_other_compilers_take_the_sources(tmp_path, compiler, lanes):
    build(compiler, lanes if platform.machine() == "x86_64" else 4, tmp_path / "kernels.so", "-O0")
    assert (tmp_path / "kernels.so").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_kernels_stay_within_their_memory_under_the_address_sanitiser(tmp_path, lanes):
    if lanes > {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 4):
        pytest.skip("this processor's vectors are narrower")
    build("gcc", lanes, path := tmp_path / "kernels.so", "-O1", "-fsanitize=address")
    names = ("libasan.so", "libstdc++.so")
    preloaded = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names]
    script = (
        "import ctypes, sys, pytest; from simulator.kernels import library; "
        "built = ctypes.CDLL(sys.argv[1]); library._library = lambda: built; sys.exit(pytest.main(sys.argv[2:]))"
    )
    chosen = "conv2d or a_product or a_program or digits or uniform or residual or encoder"
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    command = [sys.executable, "-c", script, path, __file__, "-qs", "-p", "no:cacheprovider", "-k", chosen]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[:3000]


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


@pytest.mark.parametrize("setting", ["engine=serial", "local.fused=true", "precision=bf16"])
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


@pytest.mark.parametrize(
    "setting",
    [
        "clients_per_round=1",
        "local.optimizer=adam local.lr=0.001 local.epochs=2",
        "local.optimizer=adamw local.amsgrad=true local.lr=0.01 local.weight_decay=0.1 local.clip=1",
        "model=lenet5 data.augment=[flip,mixup] algorithm=scaffold",
        "algorithm=fedpac",
        "algorithm=fedsam",
    ],
)
def test_whole_steps_are_compiled_with_any_optimiser_loss_or_hook(run, pictures, setting):
    found, expected = (run(pictures, "rounds=2", setting, f"engine={engine}") for engine in ("auto", "serial"))
    assert found.summary["routes"] == {"compiled": 1}
    torch.testing.assert_close(found.weights, expected.weights, atol=2e-5, rtol=1e-4)


def test_a_large_test_set_is_scored_by_the_kernels_as_torch_scores_it(run, npz, monkeypatch):
    arrays, test, calls, call = clients_of([4, 4], (1, 28, 28)), clients_of([700], (1, 28, 28)), [], library.call
    common = npz(**arrays, x_test=test["x"], y_test=test["y"]), "model=lenet5 rounds=0"
    monkeypatch.setattr(library, "call", lambda name, *words: calls.append(name) or call(name, *words))
    found, expected = (run(*common, f"kernels={kernels}").summary for kernels in ("true", "false"))
    assert calls
    assert [found["test/loss"], found["test/accuracy"]] == pytest.approx(
        [expected["test/loss"], expected["test/accuracy"]]
    )
