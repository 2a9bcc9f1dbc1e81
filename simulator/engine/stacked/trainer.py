"""Training a pack as one computation, on weights that lead with a client axis."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.batches import Batch, task_loss
from simulator.engine.chunks import ClientChunks, MaskedMeasure, Measured
from simulator.engine.loader import Loader
from simulator.engine.local import LocalConfig
from simulator.engine.plan import Plan
from simulator.engine.stacked.chain import Chain
from simulator.engine.stacked.gradients import Gradients
from simulator.engine.stacked.mapped import MappedModule
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.stacked.padding import ignores_padding
from simulator.engine.stacked.step import StepBatch, Stepper
from simulator.engine.trainer import FitOptions, FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.errors import RunError
from simulator.randomness import global_states, seed_globals
from simulator.runtime import signals
from simulator.runtime.precision import Precision
from simulator.runtime.transfers import index_of, to_device
from simulator.tasks.task import Task


@dataclass(frozen=True)
class StackingOptions:
    """The short cuts that the trial at start-up has found safe for a model."""

    allow_padding: bool
    """Short batches are padded with samples of weight zero. Otherwise only equal batches are taken together."""
    allow_chain: bool
    """The model may run as a `Chain`."""
    allow_apply: bool = False
    """Passes in evaluation mode are stacked too."""
    trusts_losses: bool = True
    """Whether a loss other than the task's is known to take each sample by itself."""
    has_attention_dropout: bool = False
    """The first revision never padded such a model, and its runs go on so."""


class StackedTrainer(Trainer):
    """Each step works on a slice of the stack: neighbours that are still training and whose batches fit together."""

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        local: LocalConfig,
        precision: Precision,
        loader: Loader,
        stacking: StackingOptions,
    ) -> None:
        super().__init__(module, task, local, precision, loader)
        self._stacking, self.stacks_passes = stacking, stacking.allow_apply
        self.mapped = MappedModule(module, self.layout, loader.device, precision.dtype)

    def fit(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        device, batch_size, clients = self.loader.device, self.local.batch_size, len(plan.seeds)
        stack, batches = self.layout.stacked(weights, clients), self.batches(plan, options.views)
        shares = to_device((batches.real / plan.count[:, None]).astype(np.float32), device)
        losses, taken = torch.zeros_like(shares), torch.ones(len(shares), dtype=torch.bool, device=device)
        if not len(plan.step):
            return FitResult(stack, losses, batches.real, taken)
        parameters = {name: stack[name] for name in options.only or self.layout.parameters}
        anchors = self.layout.expanded(options.anchor or weights, clients)
        optimizer = StackedOptimizer(self.local, options, parameters, anchors)

        def step_batches(entries: slice, fewest: int, most: int) -> Iterator[StepBatch]:
            for start in range(0, most, batch_size):
                at = entries, slice(start, min(start + batch_size, most))
                yield StepBatch(batches.batch(*at), shares[at], fewest < at[1].stop, losses[at])

        may_pad = self.may_pad(weights, plan, options, is_needed=plan.count.min() < plan.count.max())
        seed_globals(int(plan.seeds[0]), device)
        self.module.train()
        chain = None
        if self.may_chain(options):
            chain = Chain.find(self.module, self.layout, batches.batch(slice(1), slice(batch_size)).x[0].clone())
        stepper = Stepper(functools.partial(self.backward, chain), options, optimizer, frozenset(parameters))
        sliced, current = None, stack
        with torch.inference_mode() if chain else contextlib.nullcontext():
            for entries, members, fewest, most in self._slices(plan, may_pad):
                signals.check()
                if members != sliced:
                    sliced, current = members, {name: tensor[members] for name, tensor in stack.items()}
                if (took := stepper.step(members, current, step_batches(entries, fewest, most))) is not True:
                    taken[entries] = took
        return FitResult(stack, losses, batches.real, taken)

    def apply(self, measure: MaskedMeasure, weights: Weights, chunks: ClientChunks, may_pad: bool) -> list[Measured]:
        """A measure that vmap can't run, that draws or that changes the module goes through the clients in turn."""
        if self.stacks_passes:
            before = global_states(with_torch=False)
            try:
                found = list(self._apply_stacked(measure, weights, chunks, may_pad and self._stacking.allow_padding))
                if global_states(with_torch=False) == before:
                    return found
            except (RunError, torch.OutOfMemoryError):
                raise
            except Exception:
                pass  # If the fault is the measure's own, it comes again below.
        return super().apply(measure, weights, chunks, may_pad)

    def _apply_stacked(
        self, measure: MaskedMeasure, weights: Weights, chunks: ClientChunks, may_pad: bool
    ) -> Iterator[Measured]:
        device, shapes = self.loader.device, self.layout.shapes
        stacks = self.layout.expanded(weights, len(chunks.rows))
        is_shared = {name: weights[name].shape == shape for name, shape in shapes.items()}
        for members, counts, rows in chunks.stacks(may_pad):
            signals.check()
            places, real = index_of(members, device), np.arange(rows.shape[1]) < counts[:, None]
            # Copies, since the measure may change them.
            shared = {name: weights[name].clone() for name in shapes if is_shared[name]}
            own = {name: stacks[name][places].clone() for name in shapes if not is_shared[name]}
            tensors = *chunks.loader.fetch(chunks.loader.index(rows)), to_device(real.astype(np.float32), device)
            values = self.mapped.measure(measure, shared, own, tensors, not real.all())
            if self.module.training or any(tensor._version for tensor in (shared | own).values()):
                raise NotImplementedError("the measure changes the module")
            yield Measured(members.tolist(), counts.tolist(), values)

    def may_pad(self, weights: Weights, plan: Plan, options: FitOptions, is_needed: bool) -> bool:
        if not self._stacking.allow_padding or self._stacking.trusts_losses or options.loss is task_loss:
            return self._stacking.allow_padding
        return is_needed and ignores_padding(self, self.mapped, weights, plan, options)

    def may_chain(self, options: FitOptions) -> bool:
        return self._stacking.allow_chain and options.loss is task_loss and not options.views

    def backward(
        self,
        chain: Chain | None,
        weights: Weights,
        batch: Batch,
        options: FitOptions,
        shares: Tensor,
        padded: bool,
        gradients: Gradients,
    ) -> Tensor:
        """Add the gradient of sum(shares * losses) to `gradients`, and return the losses [K, B]."""
        if chain is None:
            return self.mapped.backward(weights, batch, options, shares, padded, gradients)
        output, backward = chain.forward(weights, batch.x, gradients, self.precision.dtype)
        losses, gradient = self.task.loss_and_gradient(output, batch.y, shares, self.local.label_smoothing)
        if batch.partner:
            own, y, _ = batch.partner
            other_losses, other = self.task.loss_and_gradient(output, y, shares, self.local.label_smoothing)
            losses, gradient = other_losses.lerp(losses, own), other.lerp(gradient, own.unsqueeze(2))
        backward(gradient)
        return losses

    def _slices(self, plan: Plan, may_pad: bool) -> list[tuple[slice, slice, int, int]]:
        """The plan's entries that go together, their members, and the fewest and most samples among them."""
        fit = -(-plan.count // self.local.batch_size) if may_pad else plan.count
        breaks = (np.diff(plan.step) != 0) | (np.diff(plan.member) != 1) | (np.diff(fit) != 0)
        starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
        fewest, most = (extreme.reduceat(plan.count, starts).tolist() for extreme in (np.minimum, np.maximum))
        bounds = itertools.pairwise([*starts.tolist(), len(plan.step)])
        return [
            (slice(start, stop), slice(member, member + stop - start), low, high)
            for (start, stop), member, low, high in zip(bounds, plan.member[starts].tolist(), fewest, most, strict=True)
        ]
