"""Training a pack as one computation, on weights that lead with a client axis."""

import contextlib
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.batches import Plan
from simulator.engine.feed import Batch, task_loss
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
        self.mapped = MappedModule(module, self.layout, loader.device, precision.dtype)

    def fit(self, weights: Weights, plan: Plan, lesson: Lesson) -> Outcome:
        device, batch_size, scales = self.loader.device, self.local.batch_size, lesson.scales
        starts = self.layout.expanded(weights, len(plan.seeds))
        stack = {name: start.clone(memory_format=torch.contiguous_format) for name, start in starts.items()}
        if not len(plan.step):
            return Outcome(stack, np.zeros(0), np.ones(0, bool))
        parameters = {name: stack[name] for name in lesson.only or self.layout.parameters}
        anchors = self.layout.expanded(lesson.anchor, len(plan.seeds)) if lesson.anchor else starts
        optimizer = StackedOptimizer(self.local, lesson, parameters, anchors)

        feed = self.feed(plan, lesson.views)
        shares = torch.from_numpy((feed.real / plan.count[:, None]).astype(np.float32)).to(device)
        losses, taken = torch.zeros_like(shares), torch.ones(len(shares), dtype=torch.bool, device=device)

        seed_globals(int(plan.seeds[0]), device)
        self.module.train()
        chain = None
        if self._liberties.chains and lesson.loss is task_loss and not lesson.views:
            chain = Chain.find(self.module, self.layout, feed.batch(slice(1), slice(batch_size)).x[0].clone())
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
                    batch, factors = feed.batch(entries, columns), shares[entries, columns]
                    if scales:
                        factors = factors * scales.value[members, None]
                    padded = fewest < columns.stop
                    losses[entries, columns] = self.backward(chain, current, batch, lesson, factors, padded, gradients)
                for name in gradients.keys() - parameters:
                    del gradients[name]
                for name in lesson.correction or ():
                    if name in parameters and name not in gradients:
                        gradients[name].dense.append(torch.zeros_like(current[name]))
                if scales:
                    taken[entries] = optimizer.scaled_step(members, current, gradients, scales)
                else:
                    optimizer.step(members, current, gradients)
        return Outcome(stack, losses.cpu().numpy().sum(1, np.float64, where=feed.real), taken.cpu().numpy())

    def backward(
        self,
        chain: Chain | None,
        weights: Weights,
        batch: Batch,
        lesson: Lesson,
        shares: Tensor,
        padded: bool,
        gradients: Gradients,
    ) -> Tensor:
        """Add the gradient of sum(shares * losses) to `gradients`, and return the losses [K, B]."""
        if chain is None:
            return self.mapped.backward(weights, batch, lesson, shares, padded, gradients)
        output, backward = chain.forward(weights, batch.x, gradients, self.precision.dtype)
        losses, gradient = self.task.loss_and_gradient(output, batch.y, shares, self.local.label_smoothing)
        if batch.partner:
            own, y, _ = batch.partner
            other_losses, other = self.task.loss_and_gradient(output, y, shares, self.local.label_smoothing)
            losses, gradient = other_losses.lerp(losses, own), other.lerp(gradient, own.unsqueeze(2))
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
