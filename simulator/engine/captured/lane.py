"""A lane: one stream of the device, with its own slots and graphs.

A step computes the same whether it is called or replayed. So which shapes have a graph, and since when, changes no bit.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.engine.captured.fit import SHARES, Fit, rounded_up
from simulator.engine.captured.graph import CaptureFailed, Graph, NotCapturable, Step
from simulator.engine.captured.slots import Slots
from simulator.engine.local_step import Draws, Passes, StepBatch
from simulator.engine.stacked.optimizers import StackedOptimizer
from simulator.engine.stacked.step import Stepper
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.randomness import seed_globals
from simulator.runtime import signals
from simulator.runtime.platforms import platform_of

# A lane keeps the tensors of its latest kinds of fit, and captures only so many graphs in a whole run.
MOST_KINDS, MOST_GRAPHS = 6, 64
# Unpadded batches come in many sizes. One that makes up less than this share of the steps must recur this often.
RARE_SHARE, RARE_USES = 0.1, 32


@dataclass
class Capturing:
    """What a rank's lanes may capture."""

    is_on: bool
    is_required: bool
    """Whether what can't be captured is an error."""
    retraces: bool
    """Whether the algorithm or the loss is the user's, and so might change what a graph has frozen."""
    refused: set[Hashable] = field(default_factory=set)
    """The losses whose steps can't be."""


class Shape(NamedTuple):
    width: int
    columns: int
    padded: bool


class _Buffers:
    """What a step of one shape reads its batches from, and writes its losses to."""

    def __init__(self, inputs: dict[tuple[int, str], Tensor], width: int) -> None:
        self.inputs = {name: tensor.new_empty(width, *tensor.shape[1:]) for name, tensor in inputs.items()}
        self.losses = torch.zeros_like(self.inputs[SHARES])
        self.taken = torch.ones(width, dtype=torch.bool, device=self.losses.device)
        self.graph: Graph | None = None
        self._fit = 0

    def fill(self, inputs: dict[tuple[int, str], Tensor], fit: int) -> None:
        """The spare rows only need to be some that this fit could have."""
        for name, tensor in inputs.items():
            if fit != self._fit:
                self.inputs[name].copy_(tensor[:1])
            self.inputs[name][: len(tensor)] = tensor
        self._fit = fit


@dataclass
class _Workspace:
    """For one kind of fit."""

    slots: Slots
    uses: Counter[Shape] = field(default_factory=Counter)
    captured: dict[Shape, _Buffers] = field(default_factory=dict)


class Lane:
    def __init__(self, trainer: Trainer, weights: Weights, capturing: Capturing) -> None:
        """`weights` [capacity, ...] are its own memory for the clients that it trains at once."""
        self._trainer, self._weights, self._capturing = trainer, weights, capturing
        self.stream = platform_of(trainer.loader.device).stream(trainer.loader.device)
        self._workspaces: dict[Hashable, _Workspace] = {}
        self._fits = self._graphs = 0

    def train(self, fit: Fit, kind: Hashable, passes: Passes, groups: Iterator[np.ndarray]) -> Iterator[None]:
        """Train groups of the fit's members until none is left, with a pause after each step."""
        workspace = self._workspaces.pop(kind) if kind in self._workspaces else _Workspace(Slots(self._weights, fit))
        self._workspaces[kind] = workspace
        if len(self._workspaces) > MOST_KINDS:
            del self._workspaces[next(iter(self._workspaces))]
        self._fits += 1
        workspace.slots.begin(fit)
        for group in groups:
            seed_globals(int(fit.plan.seeds[group[0]]), self._trainer.loader.device)
            for members, entries, columns in fit.steps(group):
                signals.check()
                width = rounded_up(len(members), workspace.slots.capacity)
                workspace.slots.hold(fit, members, width)
                shape = Shape(width, columns, bool(fit.plan.count[entries].min() < columns))
                self._step(fit, passes, workspace, shape, entries)
                yield
        workspace.slots.hold(fit, np.zeros(0, int), 0)

    def _step(self, fit: Fit, passes: Passes, workspace: _Workspace, shape: Shape, entries: np.ndarray) -> None:
        trainer, (index, inputs) = self._trainer, fit.inputs(entries, shape.columns)
        buffers = workspace.captured.get(shape) or _Buffers(inputs, shape.width)
        buffers.fill(inputs, self._fits)

        def changes() -> list[list[Tensor]]:
            # A module may work on its input in place.
            return [*workspace.slots.changing(shape.width), [buffers.losses, buffers.taken], [*buffers.inputs.values()]]

        device = trainer.loader.device
        seeds = np.resize(fit.plan.step_seeds(entries), shape.width) if fit.options.gradient else None

        def run(is_captured: bool = True) -> Draws | None:
            draws = None if seeds is None else Draws(seeds, device, rewinds=not is_captured)
            self._run(fit, passes, workspace.slots, shape, buffers, draws)
            return draws

        trainer.capture.steps += len(entries)
        workspace.uses[shape] += 1
        if self._replayed(fit, workspace, shape, buffers, Step(run, changes, trainer.module, device)):
            trainer.capture.replayed += len(entries)
        elif (draws := run(is_captured=False)) and draws.is_used and self._may_capture(fit):
            # This is the first use of a shape, which is always a call.
            self._refuse(fit, NotCapturable("its gradient hook draws random numbers, or repeats a pass that does"))
        fit.result.losses[index, : shape.columns] = buffers.losses[: len(entries)]
        if fit.options.scales:
            fit.result.taken[index] = buffers.taken[: len(entries)]

    def _run(
        self, fit: Fit, passes: Passes, slots: Slots, shape: Shape, buffers: _Buffers, draws: Draws | None
    ) -> None:
        """The step itself. It reads and writes only tensors that last."""
        local, (weights, options) = self._trainer.local, slots.narrowed(fit.options, shape.width)

        def step_batches() -> Iterator[StepBatch]:
            for start in range(0, shape.columns, local.batch_size):
                columns = slice(start, start + local.batch_size)
                cells = {key: tensor[:, columns] for key, tensor in buffers.inputs.items()}
                first, *others = (
                    batches.assembled({name: tensor for (whose, name), tensor in cells.items() if whose == number})
                    for number, batches in enumerate(fit.batches)
                )
                padded = shape.padded and columns.stop >= shape.columns
                yield StepBatch(first, cells[SHARES], padded, buffers.losses[:, columns], tuple(others))

        optimizer = StackedOptimizer(
            local, options, {name: weights[name] for name in fit.trained}, options.anchor or {}
        )
        taken = Stepper(passes, options, optimizer, fit.trained).step(slice(None), weights, step_batches(), draws)
        if isinstance(taken, Tensor):
            buffers.taken.copy_(taken)

    def _replayed(self, fit: Fit, workspace: _Workspace, shape: Shape, buffers: _Buffers, step: Step) -> bool:
        """Take the step by a replay if its shape has a graph or now deserves one."""
        if not self._may_capture(fit):
            return False
        try:
            if buffers.graph is None:
                uses = workspace.uses[shape]  # The first warms the libraries up.
                is_rare = not fit.may_pad and uses < min(RARE_SHARE * workspace.uses.total(), RARE_USES)
                if uses < 2 or is_rare or self._graphs == MOST_GRAPHS:
                    return False
                self._graphs += 1
                buffers.graph, workspace.captured[shape] = Graph(step, self.stream), buffers
            numbers = float(fit.options.lr), float(fit.options.proximal)
            buffers.graph.replay(step, self._fits, numbers, self._capturing.retraces)
        except NotCapturable as reason:
            self._refuse(fit, reason)
            return False
        return True

    def _may_capture(self, fit: Fit) -> bool:
        return self._capturing.is_on and fit.loss_code not in self._capturing.refused

    def _refuse(self, fit: Fit, reason: NotCapturable) -> None:
        capturing = self._capturing
        if capturing.is_required:
            raise ConfigError(f"capture=true: can't capture the local step: {reason}. Use capture=auto") from None
        self._trainer.capture.notes.append(f"not capturing the local step, since {reason}")
        capturing.refused.add(fit.loss_code)
        capturing.is_on = not isinstance(reason, CaptureFailed)
