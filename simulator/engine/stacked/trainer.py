"""Training a pack as one computation, on weights that lead with a client axis."""

import contextlib
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.batches import Plan
from simulator.engine.loader import Loader
from simulator.engine.local import Local
from simulator.engine.stacked.chain import Chain
from simulator.engine.stacked.gradients import Gradients
from simulator.engine.stacked.mapped import MappedModule
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.trainer import Lesson, Outcome, Trainer
from simulator.engine.weights import Weights
from simulator.randomness import seed_globals
from simulator.runtime import signals
from simulator.runtime.precision import Precision
from simulator.tasks.task import Task


@dataclass(frozen=True)
class Liberties:
    """The short cuts that the trial at start-up has found safe for a model."""

    pads: bool
    """Short batches are padded with samples of weight zero. Otherwise only equal batches are taken together."""
    chains: bool
    """The model may run as a `Chain`."""


class StackedTrainer(Trainer):
    """Each step works on a slice of the stack: neighbours that are still training and whose batches fit together."""

    def __init__(
        self, module: nn.Module, task: Task, local: Local, precision: Precision, loader: Loader, liberties: Liberties
    ) -> None:
        super().__init__(module, task, local, precision, loader)
        self._liberties = liberties
        loss = functools.partial(task.loss, label_smoothing=local.label_smoothing)
        self.mapped = MappedModule(module, self.layout, loss, loader.device, precision.dtype)

    def fit(self, weights: Weights, plan: Plan, lesson: Lesson) -> Outcome:
        device, batch_size = self.loader.device, self.local.batch_size
        starts = self.layout.expanded(weights, len(plan.seeds))
        stack = {name: start.clone(memory_format=torch.contiguous_format) for name, start in starts.items()}
        if not len(plan.step):
            return Outcome(stack, np.zeros(0), np.ones(0, bool))
        parameters, scales = {name: stack[name] for name in self.layout.parameters}, lesson.scales
        optimizer = StackedOptimizer(self.local, lesson.lr, lesson.proximal, parameters, starts)

        # [S, width]. Padding repeats the client's own last sample, so it is as finite as the real ones.
        places, counts = np.arange(plan.count.max()), plan.count[:, None]
        rows = self.loader.index(plan.rows[plan.first[:, None] + np.minimum(places, counts - 1)])
        shares = torch.from_numpy(((places < counts) / counts).astype(np.float32)).to(device)
        losses, taken = torch.zeros_like(shares), torch.ones(len(shares), dtype=torch.bool, device=device)

        seed_globals(int(plan.seeds[0]), device)
        self.module.train()
        chain = Chain.find(self.module, self.layout, self.loader.fetch(rows[0])[0]) if self._liberties.chains else None
        sliced, current = None, stack
        with torch.inference_mode() if chain else contextlib.nullcontext():
            for entries, members, fewest, most in self._slices(plan):
                signals.check()
                if members != sliced:
                    sliced, current = members, {name: tensor[members] for name, tensor in stack.items()}
                gradients = Gradients()
                for start in range(0, most, batch_size):
                    columns = slice(start, min(start + batch_size, most))
                    if start:
                        gradients.collapse()
                    x, y = self.loader.fetch(rows[entries, columns])
                    factors = shares[entries, columns]
                    if scales:
                        factors = factors * scales.value[members, None]
                    padded = fewest < columns.stop
                    losses[entries, columns] = self.backward(chain, current, x, y, factors, padded, gradients)
                if scales:
                    taken[entries] = optimizer.scaled_step(members, current, gradients, scales)
                else:
                    optimizer.step(members, current, gradients)
        return Outcome(stack, losses.cpu().numpy().sum(1, np.float64, where=places < counts), taken.cpu().numpy())

    def backward(
        self,
        chain: Chain | None,
        weights: Weights,
        x: Tensor,
        y: Tensor,
        shares: Tensor,
        padded: bool,
        gradients: Gradients,
    ) -> Tensor:
        """Add the gradient of sum(shares * losses) to `gradients`, and return the losses [K, B]."""
        if chain is None:
            return self.mapped.backward(weights, x, y, shares, padded, gradients)
        output, backward = chain.forward(weights, x, gradients, self.precision.dtype)
        losses, gradient = self.task.loss_and_gradient(output, y, shares, self.local.label_smoothing)
        backward(gradient)
        return losses

    def _slices(self, plan: Plan) -> list[tuple[slice, slice, int, int]]:
        """The plan's entries that go together, their members, and the fewest and most samples among them."""
        fit = -(-plan.count // self.local.batch_size) if self._liberties.pads else plan.count
        breaks = (np.diff(plan.step) != 0) | (np.diff(plan.member) != 1) | (np.diff(fit) != 0)
        starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
        fewest, most = (extreme.reduceat(plan.count, starts).tolist() for extreme in (np.minimum, np.maximum))
        bounds = itertools.pairwise([*starts.tolist(), len(plan.step)])
        return [
            (slice(start, stop), slice(member, member + stop - start), low, high)
            for (start, stop), member, low, high in zip(bounds, plan.member[starts].tolist(), fewest, most, strict=True)
        ]
