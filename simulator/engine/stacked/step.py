"""One optimiser step of several clients: its one definition, and its record."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.engine.batches.plan import Plan
from simulator.engine.stacked.fit import SHARES, Cells, Fit
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.stacked.slots import Slots
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.step.gradients import Gradients
from simulator.engine.step.hook import Draws, LocalStep, Passes, StepBatch
from simulator.kernels.compiling import compiled, mixed
from simulator.kernels.program import Program, fill_uniform, run_steps
from simulator.kernels.rewrites import with_products
from simulator.record.graph import Record
from simulator.torch_internals import without_view_tracking


class Step:
    """Of one shape. It reads and writes only its own tensors and its slots."""

    def __init__(self, slots: Slots, cells: Cells) -> None:
        shares = cells[SHARES]
        self.slots, self.tensors = slots, slots.narrowed(len(shares))
        self.cells = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in cells.items()}
        self.losses = torch.zeros_like(self.cells[SHARES])
        self.taken = torch.ones(len(shares), dtype=torch.bool, device=shares.device)

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.tensors.values(), *self.cells.values(), self.losses, self.taken]

    def call(self, fit: Fit, passes: Passes, seeds: np.ndarray | None, with_hook: bool = True) -> list[Tensor]:
        """The step itself. A gradient hook's generators need each client's `seeds`."""
        (weights, options), local = fit.on(self.tensors), fit.trainer.local
        if options.gradient and with_hook:
            draws = Draws(seeds, fit.device)
            gradients = LocalStep(
                passes, options, weights, fit.trained, list(self.parts(fit, local.batch_size)), draws
            ).run()
        else:
            gradients = Gradients()
            for batch, shares, losses, _ in self.parts(fit, local.batch_size):
                gradients.collapse()
                shares = shares * options.scales.value[:, None] if options.scales else shares
                losses.copy_(
                    passes.backward(weights, options.with_extras(batch), options, shares, fit.trained, gradients)
                )
        for name in options.correction or ():
            if name in fit.trained and name not in gradients:  # It is corrected even if the loss hasn't used it.
                gradients[name].dense.append(torch.zeros_like(weights[name]))
        optimizer = StackedOptimizer(
            local, options, {name: weights[name] for name in fit.trained}, fit.trainer.has_kernels
        )
        if not options.scales:
            optimizer.step(weights, gradients)
        elif isinstance(taken := optimizer.scaled_step(weights, gradients, options.scales), Tensor):
            self.taken.copy_(taken)
        return []

    def parts(self, fit: Fit, size: int) -> Iterator[StepBatch]:
        """The batches that it accumulates, of so many samples."""
        for columns in (slice(start, start + size) for start in range(0, self.losses.shape[1], size)):
            first, *others = (
                batches.assembled({name: t[:, columns] for (whose, name), t in self.cells.items() if whose == number})
                for number, batches in enumerate(fit.batches)
            )
            yield StepBatch(first, self.cells[SHARES][:, columns], self.losses[:, columns], tuple(others))

    def record(self, fit: Fit, tracer: Tracer, passes: Passes, with_hook: bool = True) -> Record:
        with self.undone():
            return tracer.record(lambda *_: self.call(fit, passes, None, with_hook), self.inputs)

    def changing(self) -> dict[str, list[Tensor]]:
        """All that it writes to, in groups of like units."""
        groups = {"losses": [self.losses], "taken": [self.taken]}
        for key, label in self.slots.changing.items():
            groups.setdefault(label, []).append(self.tensors[key])
        return groups

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        before = [(tensor, tensor.clone()) for group in self.changing().values() for tensor in group]
        try:
            yield
        finally:
            for tensor, old in before:
                tensor.copy_(old)


class RecordedStep(Step):
    def __init__(self, slots: Slots, cells: Cells, fit: Fit, tracer: Tracer, passes: Passes, compiles: bool) -> None:
        """With `compiles`, it becomes a `program` if it can."""
        super().__init__(slots, cells)
        graph, self._kernels = self.record(fit, tracer, passes), tracer.kernels
        draws = [call.output for call in graph.calls if call.name == "rand"]
        graph = replace(graph, calls=[call for call in graph.calls if call.name != "rand"])
        starts = [0, *itertools.accumulate(math.prod(value.shape) for value in draws)]
        self.uniform = torch.zeros(1, starts[-1], device=fit.device)
        """The numbers behind all its draws."""
        self.program: Program | None = None
        if compiles:
            places = {value.storage: (slot, 0) for slot, value in enumerate(graph.inputs, 1)}
            places |= {value.storage: (len(graph.inputs) + 1, 4 * at) for value, at in zip(draws, starts, strict=False)}
            self.program = compiled(graph, places)
        given = dict(zip(graph.inputs, self.inputs, strict=True))
        given |= {
            v: self.uniform[0, a:b].view(v.shape) for v, (a, b) in zip(draws, itertools.pairwise(starts), strict=True)
        }
        self.graph = graph if self.program else graph.bound(given)
        self._parts = mixed(self.graph) if tracer.kernels and not self.program else None
        if self._parts is None:
            self._parts = [functools.partial((with_products(self.graph) if tracer.kernels else self.graph).run, {})]
        self.launch: Callable[[], None] | None = None
        """Of the device's graph, once that is captured."""
        self.uses = 0

    def fill(self, cells: Cells) -> None:
        for key, tensor in cells.items():
            self.cells[key].copy_(tensor)

    def draw(self, plan: Plan, entries: np.ndarray) -> None:
        """From the first client's seed for this step."""
        if self.uniform.numel() and self._kernels:
            fill_uniform(self.uniform, plan.layer_seeds(entries[:1]))
        elif self.uniform.numel():
            randomness.seed_torch(int(plan.layer_seeds(entries[:1])[0]), self.uniform.device)
            self.uniform.uniform_()

    def replay(self) -> None:
        if self.program:
            slots = np.zeros((len(self.inputs) + 2, 6), np.int64)
            slots[1:, 0] = [tensor.data_ptr() for tensor in (*self.inputs, self.uniform)]
            run_steps(np.array([[self.program.address, self.program.length, 0, 0]]), slots)
        elif self.launch:
            self.launch()
        else:
            with without_view_tracking(), torch.enable_grad():  # See RecordedPasses.backward.
                for part in self._parts or ():
                    part()
