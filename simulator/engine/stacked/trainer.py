"""Training a pack as one computation, on weights that lead with a client axis."""

import itertools
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.batches import Plan
from simulator.engine.loader import Loader
from simulator.engine.local import Local
from simulator.engine.stacked.gradients import Gradient
from simulator.engine.stacked.layers import StackedLayers
from simulator.engine.stacked.mapping import ClientAxis
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.randomness import seed_globals
from simulator.runtime import signals
from simulator.tasks.task import Task


class StackedTrainer(Trainer):
    """Each step works on a slice of the stack: neighbours that are still training and whose batches fit together.

    With `pads`, short batches are padded with samples of weight zero. Without, only equal batches fit together.
    """

    def __init__(self, module: nn.Module, task: Task, local: Local, loader: Loader, pads: bool) -> None:
        super().__init__(module, task, local, loader)
        self._pads = pads
        self._tap = torch.zeros((), device=loader.device, requires_grad=True)

    def fit(self, weights: Weights, plan: Plan, lr: float, proximal: float) -> tuple[Weights, np.ndarray]:
        device, batch_size = self.loader.device, self.local.batch_size
        starts = self.layout.expanded(weights, len(plan.seeds))
        stack = {name: start.clone(memory_format=torch.contiguous_format) for name, start in starts.items()}
        optimizer = StackedOptimizer(self.local, lr, proximal, {n: stack[n] for n in self.layout.parameters}, starts)

        # [S, width]. Padding repeats the client's own last sample, so it is as finite as the real ones.
        places, counts = np.arange(plan.count.max(initial=1)), plan.count[:, None]
        rows = self.loader.index(plan.rows[plan.first[:, None] + np.minimum(places, counts - 1)])
        shares = torch.from_numpy(((places < counts) / counts).astype(np.float32)).to(device)
        losses = torch.zeros_like(shares)

        seed_globals(int(plan.seeds[0]), device)
        self.module.train()
        for entries, members, fewest, most in self._slices(plan):
            signals.check()
            current = {name: tensor[members] for name, tensor in stack.items()}
            gradients: dict[str, Gradient] = defaultdict(Gradient)
            for start in range(0, most, batch_size):
                batch = (entries, slice(start, min(start + batch_size, most)))
                if start:
                    gradients.update({name: Gradient([g.tensor()]) for name, g in gradients.items()})
                x, y = self.loader.fetch(rows[batch])
                losses[batch] = self.backward(current, x, y, shares[batch], fewest < batch[1].stop, gradients)
            optimizer.step(members, current, gradients)
        return stack, losses.cpu().numpy().sum(1, np.float64, where=places < counts)

    def backward(
        self, weights: Weights, x: Tensor, y: Tensor, shares: Tensor, padded: bool, gradients: dict[str, Gradient]
    ) -> Tensor:
        """Add the gradient of sum(shares * losses) to `gradients`, and return the losses [K, B].

        Buffers in `weights` change in place. As in autograd, a parameter that isn't used gets no gradient.
        """
        layout = self.layout
        leaves = {name: weights[name].detach().requires_grad_() for name in layout.parameters}
        own = layout.held()
        with ClientAxis(len(x)) as axis:
            mapped = {name: axis.hide(leaves.get(name, tensor)) for name, tensor in weights.items()}
            names = {id(mapped[name]): name for name in leaves}
            layout.put(mapped)
            try:
                with StackedLayers(axis, names, shares.sign() if padded else None, self._tap) as layers:
                    losses = self.task.loss(self.module(axis.hide(x)), axis.hide(y), self.local.label_smoothing)
                after = layout.held()
            finally:
                layout.put(own)
            losses = axis.show(losses)
            replaced = {name: axis.show(after[name]) for name in layout.buffers if after[name] is not mapped[name]}

        targets = [*leaves.values(), *(edge for _, _, edge in layers.linear_calls)]
        found = torch.autograd.grad((losses * shares).sum(), targets, allow_unused=True)
        for name, gradient in zip(leaves, found, strict=False):
            if gradient is not None:
                gradients[name].dense.append(gradient)
        for (name, inputs, _), gradient in zip(layers.linear_calls, found[len(leaves) :], strict=True):
            if gradient is not None:
                # A layer's input can be another parameter, which the step may change before it forms this product.
                shared = any(inputs.untyped_storage() is leaf.untyped_storage() for leaf in leaves.values())
                gradients[name].products.append((gradient.mT, inputs.clone() if shared else inputs))
        for name, value in replaced.items():
            weights[name].copy_(value.detach())
        return losses.detach()

    def _slices(self, plan: Plan) -> list[tuple[slice, slice, int, int]]:
        """The plan's entries that go together, their members, and the fewest and most samples among them."""
        if not len(plan.step):
            return []
        fit = -(-plan.count // self.local.batch_size) if self._pads else plan.count
        breaks = (np.diff(plan.step) != 0) | (np.diff(plan.member) != 1) | (np.diff(fit) != 0)
        starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
        fewest, most = (extreme.reduceat(plan.count, starts).tolist() for extreme in (np.minimum, np.maximum))
        bounds = itertools.pairwise([*starts.tolist(), len(plan.step)])
        return [
            (slice(start, stop), slice(member, member + stop - start), low, high)
            for (start, stop), member, low, high in zip(bounds, plan.member[starts].tolist(), fewest, most, strict=True)
        ]
