"""Training a pack as one computation, on weights that lead with a client axis."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.batches import Batch, task_loss
from simulator.engine.chunks import ClientChunks, MaskedMeasure, Measured
from simulator.engine.fusion import Fusion, OneClient
from simulator.engine.gradients import Gradients
from simulator.engine.loader import Loader
from simulator.engine.local import LocalConfig
from simulator.engine.local_step import Draws, Passes, StepBatch
from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked import compiled
from simulator.engine.stacked.chain import Chain
from simulator.engine.stacked.mapped import MappedModule
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.stacked.padding import ignores_padding
from simulator.engine.stacked.step import Stepper
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.errors import RunError, is_out_of_memory, one_line
from simulator.randomness import global_states, seed_globals
from simulator.runtime import signals
from simulator.runtime.precision import Precision
from simulator.runtime.transfers import index_of, to_device
from simulator.tasks.task import Task

T = TypeVar("T")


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
    fuses: bool = False
    """Convolutions with their pooling go to a compiled kernel."""
    compiles_chain: bool = False
    """So do the whole fits of a `Chain`."""

    @property
    def uses_kernels(self) -> bool:
        return self.fuses or self.compiles_chain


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
        self.mapped.fuses = stacking.fuses

    def pass_alone(self, function: Callable[..., T], *arguments: Any) -> T:
        return Fusion(OneClient()).run(function, *arguments) if self._stacking.uses_kernels else function(*arguments)

    def fit(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        """A loss that vmap can't run goes through the clients in turn. That is decided for each fit by itself."""
        if options.loss is task_loss:
            return self.fit_stacked(weights, plan, options)
        changing = [*(options.moments or {}).values(), *options.memory.values()]
        changing += options.scales.tensors().values() if options.scales and options.scales.dynamic else ()
        before = [tensor.clone() for tensor in changing]
        try:
            return self.fit_stacked(weights, plan, options)
        except Exception as error:
            if isinstance(error, RunError) or is_out_of_memory(error):
                raise
            line = f"not stacking the algorithm's loss, since vmap can't run it: {one_line(error).split('. ')[0]}"
        for tensor, old in zip(changing, before, strict=True):
            tensor.copy_(old)
        result = self._serial.fit(weights, plan, options)  # If the fault is the loss's own, it comes again here.
        if line not in self.capture.notes:
            self.capture.notes.append(line)
        return result

    @functools.cached_property
    def _serial(self) -> SerialTrainer:
        return SerialTrainer(self.module, self.task, self.local, self.precision, self.loader)

    @functools.cached_property
    def _two_samples(self) -> Tensor:
        return self.loader.fetch(self.loader.index(np.zeros(2, int)))[0]

    def fit_stacked(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        device, clients = self.loader.device, len(plan.seeds)
        if self._stacking.compiles_chain and self.may_chain(options) and compiled.takes(plan, options):
            chain = Chain.find(self.module.train(), self.layout, self._two_samples.clone())
            if chain and compiled.suits(self, chain):
                seed_globals(int(plan.seeds[0]), device)  # For an attack that poisons at random.
                return compiled.fit(self, chain, weights, plan, options)
        # Poisson batches are not accumulated, or every one above the mean size would be split off the stack.
        batch_size = self.local.batch_size if plan.is_empty is None else int(plan.count.max(initial=1))
        stack, (batches, *others) = self.layout.stacked(weights, clients), self.step_batches(plan, options.views)
        shares = to_device(plan.shares(batches.real), device)
        losses, taken = torch.zeros_like(shares), torch.ones(len(shares), dtype=torch.bool, device=device)
        if not len(plan.step):
            return FitResult(stack, losses, batches.real, taken)
        parameters = {name: stack[name] for name in options.only or self.layout.parameters}
        anchors = self.layout.expanded(options.anchor or weights, clients)
        optimizer = StackedOptimizer(self.local, options, parameters, anchors)

        def step_batches(entries: slice, fewest: int, most: int) -> Iterator[StepBatch]:
            for start in range(0, most, batch_size):
                at = entries, slice(start, min(start + batch_size, most))
                more = tuple(other.batch(*at) for other in others)
                yield StepBatch(batches.batch(*at), shares[at], fewest < at[1].stop, losses[at], more)

        may_pad = self.may_pad(weights, plan, options, is_needed=plan.count.min() < plan.count.max())
        seed_globals(int(plan.seeds[0]), device)
        self.module.train()
        chain = None
        if self.may_chain(options):
            chain = Chain.find(self.module, self.layout, batches.batch(slice(1), slice(batch_size)).x[0].clone())
        stepper = Stepper(self.passes(chain), options, optimizer, list(parameters))
        sliced, current = None, stack
        with torch.inference_mode() if chain and not options.gradient else contextlib.nullcontext():
            for entries, members, fewest, most in _slices(plan, batch_size if may_pad else 1):
                signals.check()
                if members != sliced:
                    sliced, current = members, {name: tensor[members] for name, tensor in stack.items()}
                draws = Draws(plan.step_seeds(entries), device) if options.gradient else None
                if (took := stepper.step(members, current, step_batches(entries, fewest, most), draws)) is not True:
                    taken[entries] = took
        return FitResult(stack, losses, batches.real, taken)

    def passes(self, chain: Chain | None) -> Passes:
        return Passes(functools.partial(self.backward, chain), self.mapped.losses, self.layout.buffers)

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


def _slices(plan: Plan, unit: int) -> list[tuple[slice, slice, int, int]]:
    """The plan's entries that go together, their members, and the fewest and most samples among them.

    Those go together whose samples fill equally many batches of `unit`.
    """
    fit = -(-plan.count // unit)
    breaks = (np.diff(plan.step) != 0) | (np.diff(plan.member) != 1) | (np.diff(fit) != 0)
    starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
    fewest, most = (extreme.reduceat(plan.count, starts).tolist() for extreme in (np.minimum, np.maximum))
    bounds = itertools.pairwise([*starts.tolist(), len(plan.step)])
    return [
        (slice(start, stop), slice(member, member + stop - start), low, high)
        for (start, stop), member, low, high in zip(bounds, plan.member[starts].tolist(), fewest, most, strict=True)
    ]
