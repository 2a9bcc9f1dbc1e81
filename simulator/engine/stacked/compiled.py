"""A whole fit of a `Chain` by the compiled kernel, with no Python between the steps."""

import itertools

import numpy as np
import torch
from torch import Tensor

from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.stacked.chain import ACTIVATION_NAMES, Chain, Dense
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.kernels import dense
from simulator.runtime import signals

# With more samples in a step, the products are no longer thin, and torch's own catch up.
MOST_SAMPLES = 128
# The samples of one call stay in the cache, and a signal waits for no more than so many multiplications.
BYTES_A_CALL, PRODUCTS_A_CALL = 2**20, 10**9


def suits(trainer: Trainer, chain: Chain) -> bool:
    """Whether the kernel has this model's layers and this run's optimiser."""
    local, links = trainer.local, chain.links
    is_dense = [isinstance(link, Dense) for link in links]
    alternates = links and is_dense[0] and all(one or other for one, other in itertools.pairwise(is_dense))
    names = [name for link in links if isinstance(link, Dense) for name in (link.weight, link.bias) if name]
    is_plain = local.optimizer == "sgd" and local.clip is None and "mixup" not in trainer.loader.augmentation.names
    is_whole = sorted(names) == sorted(trainer.layout.parameters)  # None is tied, and none unused.
    return bool(alternates) and is_whole and is_plain


def takes(plan: Plan, options: FitOptions) -> bool:
    return not (options.gradient or options.moments or options.scales) and 0 < plan.count.max(initial=0) <= MOST_SAMPLES


def fit(trainer: Trainer, chain: Chain, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
    local, layout, clients = trainer.local, trainer.layout, len(plan.seeds)
    starts, trained = layout.expanded(weights, clients), dict[str, Tensor]()
    corrections, anchors = options.correction or {}, options.anchor or weights

    def parameter(name: str) -> dense.Parameter:
        start, offset = starts[name], corrections.get(name)
        if options.proximal:
            pull = -options.proximal * anchors[name]
            offset = pull.expand_as(start) if offset is None else offset + pull
        trained[name] = torch.empty(start.shape, dtype=torch.float32)
        is_trained = not options.only or name in options.only
        return dense.Parameter(start, trained[name], is_trained, local.decay(name) + float(options.proximal), offset)

    layers = [
        dense.Layer(parameter(link.weight), parameter(link.bias) if link.bias else None, ACTIVATION_NAMES.get(after))
        for link, after in zip(chain.links, [*chain.links[1:], None], strict=True)
        if isinstance(link, Dense)
    ]
    settings = dense.Settings(float(options.lr), local.momentum, local.label_smoothing, local.nesterov)
    order = np.argsort(plan.member, kind="stable")
    losses, real = _take_steps(trainer, layers, settings, plan.entries(order))
    if idle := sorted(set(range(clients)) - set(plan.member.tolist())):
        for name, stack in trained.items():
            stack[idle] = starts[name][idle].float()
    whole = {
        n: trained[n] if n in trained else w.clone(memory_format=torch.contiguous_format) for n, w in starts.items()
    }
    back = np.argsort(order)
    return FitResult(
        whole, torch.from_numpy(losses.numpy()[back]), real[back], torch.ones(len(order), dtype=torch.bool)
    )


def _take_steps(
    trainer: Trainer, layers: list[dense.Layer], settings: dense.Settings, plan: Plan
) -> tuple[Tensor, np.ndarray]:
    """Each sample's loss, and which samples are real. The plan's entries come client by client."""
    batches, width = trainer.batches(plan, views=0), int(plan.count.max())
    training = dense.DenseTraining(layers, settings, width)
    changes = np.diff(plan.member, prepend=-1, append=-1) != 0
    steps = torch.from_numpy(np.stack([plan.member, plan.count, changes[:-1], changes[1:]], 1).astype(np.int64))
    shares = torch.from_numpy(plan.shares(batches.real))
    losses, products = torch.zeros_like(shares), sum(layer.weight.start[0].numel() for layer in layers)
    at_once = max(min(BYTES_A_CALL // (4 * trainer.loader.shape.numel()), PRODUCTS_A_CALL // products) // width, 1)
    for first in range(0, len(steps), at_once):
        signals.check()
        entries = slice(first, first + at_once)
        batch = batches.batch(entries, slice(None))
        factors = trainer.task.sample_weights(batch.y)
        own = shares[entries] if factors is None else shares[entries] * factors
        training.take(steps[entries], batch.x, batch.y, own, losses[entries])
        if factors is not None:
            losses[entries] *= factors
    return losses, batches.real
