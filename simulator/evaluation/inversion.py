"""Gradient inversion: Geiping et al., "Inverting Gradients" (arXiv 2003.14053).

From random pictures, it minimises 1 - cos(the update that they would give, the observed one) plus some total variation.
Adam steps on the gradient's sign, and pixels stay in their range. The attacker knows the labels and the local training,
and goes through all of its steps.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.local import LocalConfig
from simulator.engine.weights import Weights
from simulator.runtime import signals

RATE, SMOOTHNESS = 0.1, 0.01
Losses = Callable[[Tensor, np.ndarray], Tensor]
"""Of the module's output for the samples at some places."""


def simulated_update(
    module: nn.Module, start: Weights, x: Tensor, batches: Sequence[np.ndarray], losses: Losses, local: LocalConfig
) -> Weights:
    """By SGD on these batches of `x`, in such a way that it has a gradient in `x`."""
    weights = {name: w.detach().requires_grad_() for name, w in start.items()}
    velocity: dict[str, Tensor | float] = dict.fromkeys(start, 0.0)
    for places in batches:
        loss = losses(torch.func.functional_call(module, weights, (x[places],)), places).mean()
        found = torch.autograd.grad(loss, list(weights.values()), create_graph=True, materialize_grads=True)
        factor = 1 if local.clip is None else (local.clip / (_flat(found).norm() + 1e-6)).clamp(max=1)
        for (name, w), gradient in zip(weights.items(), found, strict=True):
            gradient = factor * gradient + local.decay(name) * w
            velocity[name] = local.momentum * velocity[name] + gradient
            weights[name] = w - local.lr * (
                gradient + local.momentum * velocity[name] if local.nesterov else velocity[name]
            )
    return {name: w - start[name] for name, w in weights.items()}


def invert(
    update_of: Callable[[Tensor], Weights], observed: Weights, low: Tensor, high: Tensor, iterations: int
) -> Tensor:
    """The pictures, from 0 to 1. `low` and `high` [N, ...] are those two as the model gets them."""
    pictures, target = torch.rand_like(low).requires_grad_(), _flat(list(observed.values()))
    optimizer, best, least = torch.optim.Adam([pictures], RATE), pictures.detach().clone(), torch.inf
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [iterations * eighths // 8 for eighths in (3, 5, 7)])
    for _ in range(iterations):
        signals.check()
        update = update_of(torch.lerp(low, high, pictures))
        variation = sum(pictures.diff(dim=axis).abs().mean() for axis in (-1, -2))
        cost = (
            1
            - torch.cosine_similarity(_flat([update[name] for name in observed]), target, 0, 0)
            + SMOOTHNESS * variation
        )
        if cost.item() < least:
            best, least = pictures.detach().clone(), cost.item()
        pictures.grad = torch.autograd.grad(cost, pictures)[0].sign()
        optimizer.step()
        schedule.step()
        pictures.detach().clamp_(0, 1)
    return best


def paired(found: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """In the order in which they are nearest to the originals."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    distances = cdist(originals.reshape(len(found), -1), found.reshape(len(found), -1), "sqeuclidean")
    return np.asarray(found[linear_sum_assignment(distances)[1]])


def psnr(found: np.ndarray, originals: np.ndarray) -> float:
    """The mean over pictures from 0 to 1, in decibels."""
    errors = np.square(found - originals).reshape(len(originals), -1).mean(1)
    return float(-10 * np.log10(errors.clip(min=1e-10)).mean())


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
