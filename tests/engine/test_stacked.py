"""The stacked trainer's routes: random models against the serial trainer, and what each route may assume."""

from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import config_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from simulator.data.federated import FederatedData
from simulator.engine.captured.lane import Capturing
from simulator.engine.captured.trainer import CapturedTrainer, LaneTrainer
from simulator.engine.loader import Loader
from simulator.engine.options import FitOptions
from simulator.engine.plan import Planner
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked import trial
from simulator.engine.stacked.chain import Chain
from simulator.engine.stacked.narrow import NarrowConvolution
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.stacked.trainer import StackedTrainer, StackingOptions
from simulator.engine.trainer import smallest_batch, summed
from simulator.engine.weights import Layout
from simulator.population.cohort import Cohort
from simulator.runtime.platforms import PLATFORMS, Platform

CONFIG = config_of()
CPU = torch.device("cpu")


def data_of(sizes, shape):
    rng, total = np.random.default_rng(0), sum(sizes)
    x, y = rng.normal(size=(total, *shape)).astype(np.float32), rng.integers(3, size=total)
    return FederatedData(x, y, np.arange(total), np.cumsum([0, *sizes]), {}, np.arange(3), np.arange(len(sizes)), None)


def stacking_of(module, shape):
    loader = Loader(data_of([trial.SAMPLES], shape), CPU)
    trainer = StackedTrainer(module, CONFIG.task, CONFIG.local, CONFIG.precision, loader, StackingOptions(False, False))
    return trial.check_stackable(trainer, *loader.fetch(torch.arange(trial.SAMPLES)))


def assert_engines_agree(module, shape, sizes, local, mu, stacking):
    data = data_of(sizes, shape)
    plan = Planner(data, local, smallest_batch(module, CONFIG.task) > 1).plan(
        Cohort.without_stragglers(np.arange(len(sizes))), 0
    )
    parts, start = (module, CONFIG.task, local, CONFIG.precision, Loader(data, CPU)), Layout(module).copy()
    uncaptured = Capturing(is_on=False, is_required=False, retraces=False)
    in_fixed_shapes = CapturedTrainer(*parts, stacking, 5, uncaptured), LaneTrainer(*parts, uncaptured)
    trainers = StackedTrainer(*parts, stacking), *in_fixed_shapes, SerialTrainer(*parts)
    outcomes = (trainer.fit(start, plan, FitOptions(0.03, mu)) for trainer in trainers)
    *others, expected = ([each.weights, summed(each.losses.numpy(), each.counts), each.taken] for each in outcomes)
    for found in others:
        torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4, check_dtype=False)


# In any order: the trainer must not rely on a pack being sorted.
sizes = st.lists(st.integers(0, 13), min_size=1, max_size=5).filter(any)
mus = st.sampled_from([0, 0.5])
locals_ = st.fixed_dictionaries(
    {
        "batch_size": st.integers(2, 6),
        "epochs": st.integers(1, 2),
        "accumulate": st.sampled_from([1, 1, 2]),
        "momentum": st.sampled_from([0, 0.7]),
        "weight_decay": st.sampled_from([0, 0.1]),
        "decay_biases": st.booleans(),
        "label_smoothing": st.sampled_from([0, 0.1]),
        "clip": st.sampled_from([None, None, 0.5]),
    }
).map(lambda settings: replace(CONFIG.local, **settings))


@st.composite
def dense_models(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    activations = st.sampled_from([nn.ReLU(), nn.ReLU(inplace=True), nn.Tanh(), nn.Sigmoid(), nn.Identity()])
    layers, width = [nn.Flatten(), draw(activations)], 6
    for outputs in draw(st.lists(st.integers(1, 7), max_size=3)):
        layer = nn.Linear(width, outputs, bias=draw(st.booleans()))
        layers += [layer, draw(activations)] * (2 if outputs == width else 1)
        width = outputs
    return nn.Sequential(*layers, nn.Linear(width, 3))


@st.composite
def convolutional_models(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    layers, channels = [], 2
    for outputs in draw(st.lists(st.sampled_from([2, 4, 6]), min_size=1, max_size=2)):
        size, stride, dilation, groups = (draw(st.integers(1, most)) for most in (3, 2, 2, 2))
        convolution = nn.Conv2d(channels, outputs, size, stride, 2, dilation, groups, draw(st.booleans()))
        norms = [nn.Identity(), nn.GroupNorm(2, outputs, 0.1), nn.BatchNorm2d(outputs, 0.1)]
        norms += [nn.BatchNorm2d(outputs, 0.1, affine=False), nn.BatchNorm2d(outputs, 0.1, track_running_stats=False)]
        pools = [nn.Identity(), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 1, 1, count_include_pad=False)]
        layers += [convolution.requires_grad_(draw(st.booleans())), draw(st.sampled_from(norms))]
        layers += [nn.Tanh(), draw(st.sampled_from(pools))]
        channels = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 3))


@given(dense_models(), sizes, locals_, mus, st.booleans())
def test_dense_models_agree_with_the_serial_trainer_on_both_routes(module, sizes, local, mu, allow_chain):
    assert Chain.find(module, Layout(module), torch.zeros(2, 2, 3)) is not None
    assert_engines_agree(module, (2, 3), sizes, local, mu, StackingOptions(allow_padding=True, allow_chain=allow_chain))


@given(convolutional_models(), sizes, locals_, mus, st.booleans())
def test_convolutional_models_agree_with_the_serial_trainer(module, sizes, local, mu, allow_padding):
    assert_engines_agree(module, (2, 7, 6), sizes, local, mu, StackingOptions(allow_padding, allow_chain=False))


@given(st.integers(1, 7), st.sampled_from([1, 6, 8, 16]), st.integers(2, 5), st.integers(0, 2), st.booleans())
def test_a_narrow_convolution_is_conv2d(inputs, outputs, size, padding, biased):
    torch.manual_seed(0)
    x = torch.randn(2, 3 * inputs, 6, 7).contiguous(memory_format=torch.channels_last)
    tensors = [x, torch.randn(3 * outputs, inputs, size, size - 1), torch.randn(3 * outputs) if biased else None]
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor is not None]
    outputs = NarrowConvolution.apply(*tensors, (padding, 1), 3), F.conv2d(*tensors, 1, (padding, 1), 1, 3)
    found, expected = ([y, *torch.autograd.grad(y.sin().sum(), leaves)] for y in outputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("channels", [2, 3, 6])
def test_a_strided_shortcut_with_few_channels_agrees_with_the_serial_trainer(channels):
    module = nn.Sequential(nn.Conv2d(channels, 8, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    local = replace(CONFIG.local, batch_size=4)
    assert_engines_agree(
        module, (channels, 16, 24), [12, 4], local, 0, StackingOptions(allow_padding=True, allow_chain=False)
    )


@given(st.integers(1, 2), st.booleans(), st.booleans(), st.booleans(), sizes)
def test_an_lstm_agrees_with_the_serial_trainer(layers, bias, batch_first, bidirectional, sizes):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3, layers, bias, batch_first, bidirectional=bidirectional)

        def forward(self, x):
            output, (hidden, cell) = self.lstm(x if batch_first else x.transpose(0, 1))
            return output.sum(int(batch_first))[:, -3:] + hidden[0] + cell[-1]

    assert_engines_agree(Net(), (3, 2), sizes, CONFIG.local, 0, StackingOptions(allow_padding=True, allow_chain=False))


@given(convolutional_models())
def test_the_trial_passes_ordinary_models(module):
    assert stacking_of(module, (2, 7, 6)) == StackingOptions(allow_padding=True, allow_chain=False, allow_apply=True)


class Between(nets.Plain):
    def __init__(self, between):
        super().__init__()
        self.calls, self._between = 0, between

    def between(self, h):
        return self._between(self, h)


def counting(module, h):
    module.calls += 1
    return h


def without_gradient(module, h):
    with torch.no_grad():
        return h.relu()


@pytest.mark.parametrize(
    ("between", "allow_chain"),
    [
        (lambda _, h: F.relu(h).view(h.size(0), -1).reshape(h.shape[0], 2, 4).flatten(1), True),
        (lambda _, h: h.relu() + h, False),
        (lambda _, h: (h.relu(), h)[1], False),
        (lambda _, h: F.dropout(h), False),
        (lambda _, h: h.view(-1, 4).view(-1, 8), False),
        (lambda _, h: h.relu() if np.random.rand() < 0.5 else h, False),
        (counting, False),
        (without_gradient, False),
    ],
)
def test_only_a_forward_that_does_nothing_else_runs_as_a_chain(between, allow_chain):
    assert stacking_of(Between(between), (6,)).allow_chain == allow_chain


def test_clients_of_a_pack_get_their_own_dropout():
    module, local = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 3)), replace(CONFIG.local, shuffle=False)
    data = data_of([1], (64,))
    plan = Planner(data, local, False).plan(Cohort.without_stragglers(np.zeros(2, int)), 0)
    trainer = StackedTrainer(
        module, CONFIG.task, local, CONFIG.precision, Loader(data, CPU), StackingOptions(True, False)
    )
    start = trainer.layout.copy()
    dropped = (trainer.fit(start, plan, FitOptions(0.1)).weights["1.weight"] == start["1.weight"]).all(1)
    assert 16 < dropped[0].sum() < 48
    assert not torch.equal(*dropped)


@pytest.mark.parametrize(
    "settings", [{"momentum": 0.9, "weight_decay": 0.1}, {"optimizer": "adam", "clip": 1.0}], ids=str
)
@pytest.mark.parametrize(
    ("name", "shape"), [("Plain", (6,)), ("NormedWithDropout", (6,)), ("Convolutional", (2, 8, 8))]
)
def test_no_step_waits_for_the_device(monkeypatch, name, shape, settings):
    """The meta device has no values, so reading one fails."""
    monkeypatch.setitem(PLATFORMS, "meta", Platform())
    monkeypatch.setattr("simulator.engine.stacked.trainer.seed_globals", lambda *_: None)
    steps, step = [], StackedOptimizer.step
    monkeypatch.setattr(StackedOptimizer, "step", lambda *arguments: steps.append(step(*arguments)))
    data, local = data_of([10, 6], shape), replace(CONFIG.local, batch_size=4, **settings)
    parts = getattr(nets, name)().to("meta"), CONFIG.task, local, CONFIG.precision, Loader(data, torch.device("meta"))
    trainer = StackedTrainer(*parts, StackingOptions(True, True))
    plan = Planner(data, local, False).plan(Cohort.without_stragglers(np.arange(2)), 0)
    assert trainer.fit(trainer.layout.copy(), plan, FitOptions(0.1, 0.1)).losses.is_meta
    assert len(steps) == 3
