"""One optimiser step of several clients, whichever way their gradients are computed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from simulator.engine.gradients import Gradients
from simulator.engine.local_step import Draws, LocalStep, Passes, StepBatch
from simulator.engine.options import FitOptions
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.weights import Weights


@dataclass(frozen=True)
class Stepper:
    passes: Passes
    options: FitOptions
    optimizer: StackedOptimizer
    trained: Sequence[str]

    def step(
        self, members: slice, weights: Weights, batches: Iterable[StepBatch], draws: Draws | None
    ) -> Tensor | bool:
        """Change the `weights` of some of the pack's members in place. Returns whether each took the step.

        A gradient hook needs `draws`.
        """
        options, scales = self.options, self.options.scales
        if draws:
            gradients = LocalStep(self.passes, options, members, weights, self.trained, list(batches), draws).run()
        else:
            gradients = self._gradients(members, weights, batches)
        for name in options.correction or ():
            if name in self.trained and name not in gradients:
                gradients[name].dense.append(torch.zeros_like(weights[name]))
        if scales:
            return self.optimizer.scaled_step(members, weights, gradients, scales)
        self.optimizer.step(members, weights, gradients)
        return True

    def _gradients(self, members: slice, weights: Weights, batches: Iterable[StepBatch]) -> Gradients:
        options, gradients = self.options, Gradients()
        for batch, shares, padded, losses, _ in batches:
            gradients.collapse()
            if options.scales:
                shares = shares * options.scales.value[members, None]
            given = options.with_extras(batch, members)
            losses.copy_(self.passes.backward(weights, given, options, shares, padded, gradients))
        for name in gradients.keys() - self.trained:
            del gradients[name]
        return gradients
