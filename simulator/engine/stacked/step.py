"""One optimiser step of several clients, whichever way their gradients are computed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from simulator.engine.batches import Batch
from simulator.engine.stacked.gradients import Gradients
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.trainer import FitOptions
from simulator.engine.weights import Weights

Backward = Callable[[Weights, Batch, FitOptions, Tensor, bool, Gradients], Tensor]
"""Of (weights, batch, lesson, shares, padded, gradients): adds the gradient of sum(shares * losses) to `gradients`,
and returns the losses [K, B]. Buffers in `weights` change in place."""


class StepBatch(NamedTuple):
    """One of the batches that a step accumulates."""

    batch: Batch
    shares: Tensor
    """Of the step's mean loss [K, B]; 0 for padding."""
    padded: bool
    losses: Tensor
    """Where each sample's loss is to be written [K, B]."""


@dataclass(frozen=True)
class Stepper:
    backward: Backward
    options: FitOptions
    optimizer: StackedOptimizer
    trained: frozenset[str]

    def step(self, members: slice, weights: Weights, batches: Iterable[StepBatch]) -> Tensor | bool:
        """Change the `weights` of some of the pack's members in place. Returns whether each took the step."""
        options, scales, gradients = self.options, self.options.scales, Gradients()
        for batch, shares, padded, losses in batches:
            gradients.collapse()
            if scales:
                shares = shares * scales.value[members, None]
            losses.copy_(
                self.backward(weights, options.with_extras(batch, members), options, shares, padded, gradients)
            )
        for name in gradients.keys() - self.trained:
            del gradients[name]
        for name in options.correction or ():
            if name in self.trained and name not in gradients:
                gradients[name].dense.append(torch.zeros_like(weights[name]))
        if scales:
            return self.optimizer.scaled_step(members, weights, gradients, scales)
        self.optimizer.step(members, weights, gradients)
        return True
