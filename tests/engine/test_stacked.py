"""The stacked trainer on each of its routes, against the serial trainer, for random models."""

import math
from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import config_of
from hypothesis import given, settings, strategies as st
from odd_parts import PARTS
from torch import nn

from simulator.data.federated import FederatedData
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.plan import Planner
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked.trainer import StackedTrainer, Stacking
from simulator.engine.step.options import FitOptions
from simulator.engine.trainer import smallest_batch, summed
from simulator.engine.weights import Layout
from simulator.kernels import library
from simulator.population.cohort import Cohort

CONFIG = config_of()
CPU = torch.device("cpu")
HAS_KERNELS = library.missing_because() is None
STACKED, IN_TURN, COMPILED = Stacking(5), Stacking(1), Stacking(3, kernels=HAS_KERNELS)
routes = st.sampled_from([STACKED, STACKED, IN_TURN, COMPILED])


def data_of(sizes, shape):
    rng, total = np.random.default_rng(0), sum(sizes)
    x, y = rng.normal(size=(total, *shape)).astype(np.float32), rng.integers(3, size=total)
    return FederatedData(x, y, np.arange(total), np.cumsum([0, *sizes]), {}, np.arange(3), np.arange(len(sizes)), None)


def assert_engines_agree(module, shape, sizes, local, options, stacking, task=CONFIG.task, start=None):
    """Gives the stacked trainer's news. A failed audit would raise."""
    data = data_of(sizes, shape)
    plan = Planner(data, local, smallest_batch(module, task) > 1).plan(
        Cohort.without_stragglers(np.arange(len(sizes))), 0
    )
    parts, start = (module, task, local, CONFIG.precision, Loader(data, CPU)), start or Layout(module).copy()
    options = options if isinstance(options, FitOptions) else FitOptions(0.03, options)
    stacked = StackedTrainer(*parts, stacking)
    outcomes = (trainer.fit(start, plan, options) for trainer in (stacked, SerialTrainer(*parts)))
    found, expected = ([each.weights, summed(each.losses.numpy(), each.counts), each.taken] for each in outcomes)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4, check_dtype=False)
    news = stacked.route.news
    assert news.steps.total() == len(plan.step) == news.steps["recorded"] + news.steps["compiled"]
    return news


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


@given(dense_models(), sizes, locals_, mus, routes)
def test_dense_models_agree_with_the_serial_trainer_and_are_padded(module, sizes, local, mu, stacking):
    assert not assert_engines_agree(module, (2, 3), sizes, local, mu, stacking).notes


@settings(max_examples=40)
@given(convolutional_models(), sizes, locals_, mus, routes)
def test_convolutional_models_agree_with_the_serial_trainer(module, sizes, local, mu, stacking):
    news = assert_engines_agree(module, (2, 7, 6), sizes, local, mu, stacking)
    assert not news.notes or any(isinstance(layer, nn.BatchNorm2d) for layer in module)


@given(st.lists(st.sampled_from(sorted(PARTS)), min_size=1, max_size=3), sizes, locals_, mus, routes)
def test_odd_models_agree_with_the_serial_trainer(names, sizes, local, mu, stacking):
    torch.manual_seed(0)
    middle = [layer for name in names for layer in (PARTS[name](), nn.Tanh())]
    assert_engines_agree(nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 3)), (6,), sizes, local, mu, stacking)


@pytest.mark.parametrize("channels", [2, 3, 6])
def test_a_strided_shortcut_with_few_channels_agrees_with_the_serial_trainer(channels):
    module = nn.Sequential(nn.Conv2d(channels, 8, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    local = replace(CONFIG.local, batch_size=4)
    for stacking in (STACKED, IN_TURN):
        assert_engines_agree(module, (channels, 16, 24), [12, 4], local, 0, stacking)


@settings(max_examples=20)
@given(st.integers(1, 2), st.booleans(), st.booleans(), st.booleans(), sizes, routes)
def test_an_lstm_agrees_with_the_serial_trainer(layers, bias, batch_first, bidirectional, sizes, stacking):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3, layers, bias, batch_first, bidirectional=bidirectional)

        def forward(self, x):
            output, (hidden, cell) = self.lstm(x if batch_first else x.transpose(0, 1))
            return output.sum(int(batch_first))[:, -3:] + hidden[0] + cell[-1]

    assert_engines_agree(Net(), (3, 2), sizes, CONFIG.local, 0, stacking)


@pytest.mark.parametrize("stacking", [STACKED, IN_TURN, COMPILED])
def test_each_client_and_each_step_gets_its_own_dropout(stacking):
    module, local = nn.Sequential(nn.Dropout(0.5), nn.Linear(400, 3)), replace(CONFIG.local, shuffle=False)
    data = data_of([1], (400,))
    trainer = StackedTrainer(module, CONFIG.task, local, CONFIG.precision, Loader(data, CPU), stacking)
    start, cohort = trainer.layout.copy(), Cohort.without_stragglers(np.zeros(2, int))

    def never_moved(epochs):
        plan = Planner(data, replace(local, epochs=epochs), False).plan(cohort, 0)
        plan = replace(plan, seeds=np.array([1, 2], np.uint64))
        return (trainer.fit(start, plan, FitOptions(0.001)).weights["1.weight"] == start["1.weight"]).all(1).float()

    one, two = never_moved(1), never_moved(2)
    shares = [one[0].mean(), one[1].mean(), (one[0] * one[1]).mean(), two.mean()]
    assert shares == pytest.approx([0.5, 0.5, 0.25, 0.25], abs=4 * math.sqrt(0.25 / 400))


def test_checkpointing_computes_its_dropout_again_with_the_same_draws():
    class Checkpointed(nets.Plain):
        def between(self, h):
            return torch.utils.checkpoint.checkpoint(lambda h: F.dropout(h, 0.5).tanh(), h, use_reentrant=False)

    module, data = Checkpointed(width=200), data_of([1], (6,))
    trainer = StackedTrainer(module, CONFIG.task, CONFIG.local, CONFIG.precision, Loader(data, CPU), STACKED)
    plan = Planner(data, CONFIG.local, False).plan(Cohort.without_stragglers(np.zeros(1, int)), 0)
    start = trainer.layout.copy()
    trained = trainer.fit(start, plan, FitOptions(1.0)).weights
    fed_forward, led_back = (
        (trained["b.weight"][0] != start["b.weight"]).any(0),
        trained["a.bias"][0] != start["a.bias"],
    )
    assert torch.equal(fed_forward, led_back)
    assert 60 < fed_forward.sum() < 140
