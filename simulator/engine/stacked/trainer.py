"""The trainer that replays recorded steps: for a stack of clients, or for one client on each of several lanes."""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from simulator import __version__
from simulator.engine.batches.batch import task_loss
from simulator.engine.batches.chunks import ClientChunks, MaskedMeasure, Measured
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.plan import Plan
from simulator.engine.local import LocalConfig
from simulator.engine.route import LeftRoute
from simulator.engine.serial import SerialTrainer
from simulator.engine.stacked import audit
from simulator.engine.stacked.capturing import Capturing
from simulator.engine.stacked.fit import Cells, Fit, rounded_up
from simulator.engine.stacked.fronts import Fronts
from simulator.engine.stacked.passes import BySample
from simulator.engine.stacked.programs import run_programs
from simulator.engine.stacked.scoring import Measures, RecordedMeasure
from simulator.engine.stacked.step import RecordedStep, Step
from simulator.engine.stacked.tables import Tables, TouchedRows
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.stacked.workspace import Workspace, Workspaces
from simulator.engine.step.options import FitOptions
from simulator.engine.step.passes import EagerPasses
from simulator.engine.trainer import FitResult, Scorer
from simulator.engine.weights import Layout, Weights
from simulator.errors import ConfigError
from simulator.randomness import seed_globals
from simulator.record.draws import NotRecordable
from simulator.runtime import signals
from simulator.runtime.amp import forward_pass
from simulator.runtime.platforms import platform_of
from simulator.runtime.precision import Precision
from simulator.runtime.streams import side_by_side
from simulator.runtime.transfers import index_of, put
from simulator.tasks.task import Measure, TaskChoice

MOST_LANES = 16
# A batch that is longer than this, not padded, and alone of its size in a fit would hardly be replayed.
RARE = 32
# With fewer multiplications in all, a pass of one model gains less by the kernels than its record costs.
SCORED_PRODUCTS = 2 * 10**8


@dataclass(frozen=True)
class Stacking:
    width: int
    """The most clients in one step."""
    kernels: bool = False
    captures: bool = False
    requires_capture: bool = False
    in_lanes: bool = False
    """A model that can't be recorded is then called, and stays in its lanes."""
    is_forced: bool = False
    """Whether leaving the route is an error."""
    retraces: bool = False
    """Whether the algorithm is the user's, whose losses and hooks may close over values that change."""
    products: int = 0
    """Of the model's forward pass, for one sample."""
    has_front: bool = False
    """Whether a frozen part of the model could be computed once for each sample."""
    tables: tuple[Tables, ...] = ()
    """Embeddings of which a client touches few rows."""
    sends_rows: bool = False
    """Whether an update may hold only those rows, since nothing but the sum will see it."""


class StackedTrainer(SerialTrainer):
    """It is the serial trainer once the run has left its route."""

    def __init__(
        self,
        module: nn.Module,
        task: TaskChoice,
        local: LocalConfig,
        precision: Precision,
        loader: Loader,
        stacking: Stacking,
    ) -> None:
        super().__init__(module, task, local, precision, loader)
        self._stacking, self._platform = stacking, platform_of(loader.device)
        self._tracer = tracer_of(module, task, loader.device, precision.dtype, stacking.width, stacking.kernels)
        self._fronts = functools.cache(self._fronts_of)
        is_as_stored = not (loader.augmentation.names or loader.augmentation.draws_for_images or loader.poisoning)
        self._training_fronts = self._fronts(loader) if is_as_stored else None
        self._workspaces, self._measures = Workspaces(self._tracer, self._training_fronts), Measures(self._tracer)
        self._touched = None
        if stacking.tables and is_as_stored:
            plain = replace(stacking, tables=(), has_front=False)
            small = functools.partial(StackedTrainer, module, task, local, precision, stacking=plain)
            self._touched = TouchedRows(stacking.tables, loader, small)
        self._capturing = Capturing(stacking.captures, stacking.requires_capture)
        self._stream = functools.cache(lambda lane: self._platform.stream(loader.device))

    def _fronts_of(self, loader: Loader) -> Fronts | None:
        is_kept = self._stacking.has_front and not loader.is_ragged
        return Fronts(self.module, loader, self._stacking.kernels) if is_kept else None

    @property
    def has_kernels(self) -> bool:
        return self._stacking.kernels

    def fit(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        if self.route.is_left:
            return super().fit(weights, plan, options)
        if self._touched and self._touched.serves(options):
            return self._touched.fit(
                weights, plan, options, self.route, options.is_update and self._stacking.sends_rows
            )
        if self._training_fronts:
            self._training_fronts.need(plan.rows)
        fit = Fit(self, weights, plan, options, self._stacking.captures)
        if not len(plan.step):
            return fit.result
        self.module.train()
        try:
            self._train(fit)
        except NotRecordable as reason:
            raise self._leaving(f"the local step can't be recorded: {reason}") from None
        return fit.result

    def _train(self, fit: Fit) -> None:
        stacking, options, clients = self._stacking, fit.options, len(fit.plan.seeds)
        has_own = stacking.retraces and (options.loss is not task_loss or options.gradient is not None)
        workspace = self._workspaces.of(fit, has_own or self.task.has_users_loss, stacking.in_lanes)
        if workspace.called_because and self._capturing.is_on:
            self._capturing.refuse(workspace.called_because, self.route)
        # One client on a CPU gains nothing by few shapes, unless a step costs less than its record.
        pads = workspace.compiles or stacking.width > 1 or self._platform.is_asynchronous
        if pads and not fit.pad(functools.partial(workspace.may_pad, fit)) and stacking.width > 1:
            self.route.note("padding might change the results, so only batches of equal size are stacked")
        audits = _Audits(self.route.is_audit_due)
        if workspace.compiles and (steps := self._programs(fit, workspace, audits)):
            self._seed_poison(fit)
            run_programs(fit, steps)
            self.route.news.steps["compiled"] += len(fit.plan.step)
            return
        self._seed_poison(fit)
        groups = [np.arange(first, min(first + stacking.width, clients)) for first in range(0, clients, stacking.width)]
        lanes = min(len(groups), MOST_LANES) if stacking.in_lanes and self._platform.is_asynchronous else 1
        running = {self._stream(n): self._steps(fit, workspace, n, groups[n::lanes], audits) for n in range(lanes)}
        side_by_side(running)

    def _steps(
        self, fit: Fit, workspace: Workspace, lane: int, groups: list[np.ndarray], audits: "_Audits"
    ) -> Iterator[None]:
        """The fit loop, for one lane's groups of members. It pauses after each step."""
        plan, slots, route = fit.plan, workspace.slots(fit, lane, self._stacking.width), self.route
        for members, entries, columns in (step for group in groups for step in fit.steps(group)):
            signals.check()
            is_rare = columns > RARE and columns % self.local.batch_size and (fit.columns == columns).sum() == 1
            is_rare = is_rare and columns == plan.count[entries[0]]
            if workspace.called_because or is_rare:
                slots.hold(fit, members, len(members))
                step = Step(slots, fit.cells(entries, int(plan.count[entries].max())))
                passes, audited = workspace.passes, step
                if is_rare and plan.is_empty is not None and passes.stacks:  # As under DP-SGD.
                    passes, columns = BySample(passes, self._tracer.eager), RARE
                    audited = Step(slots, fit.cells(entries, columns))
                elif is_rare:
                    passes = self._tracer.eager
                if passes is not self._tracer.eager:
                    size = rounded_up(len(members), slots.capacity), columns
                    self._audit(audited, fit, workspace, entries, size, audits)
                seed_globals(int(plan.layer_seeds(entries)[0]), fit.device)
                step.call(fit, passes, plan.step_seeds(entries))
                way = "called"
            else:
                slots.hold(fit, members, width := rounded_up(len(members), slots.capacity))
                step = workspace.step(fit, slots, np.append(entries, entries[:1].repeat(width - len(entries))), columns)
                self._audit(step, fit, workspace, entries, (width, columns), audits)
                step.draw(plan, entries)
                self._capturing.offer(step, self._stream(lane), route)
                step.replay()
                way = "captured" if step.launch else "recorded"
            route.news.steps[way] += len(entries)
            index = index_of(entries, fit.device)
            put(fit.result.losses[:, : step.losses.shape[1]], index, step.losses[: len(entries)])
            if fit.options.scales:
                put(fit.result.taken, index, step.taken[: len(entries)])
            yield
        slots.hold(fit, np.zeros(0, int), 0)

    def _programs(self, fit: Fit, workspace: Workspace, audits: "_Audits") -> dict[int, RecordedStep]:
        """For each number of columns, the step of one client. Nothing, unless all have a program."""
        steps, slots = dict[int, RecordedStep](), workspace.slots(fit, -1, 1)
        for columns in np.flatnonzero(np.bincount(fit.columns)).tolist():
            step = workspace.known(fit, slots, 1, columns)
            if step is None or audits.is_due or self._shape(fit, (1, columns)) not in self.route.audited:
                candidates = np.flatnonzero(fit.columns == columns)
                entries = candidates[[fit.plan.count[candidates].argmin()]]
                self._seed_poison(fit)
                slots.load(fit.tensors, fit.plan.member[entries], 1)
                if (step := workspace.step(fit, slots, entries, columns, compiles=True)).program:
                    self._audit(step, fit, workspace, entries, (1, columns), audits)
            if not (step and step.program):
                return {}
            steps[columns] = step
        return steps

    def _audit(
        self, step: Step, fit: Fit, workspace: Workspace, entries: np.ndarray, size: tuple[int, int], audits: "_Audits"
    ) -> None:
        shape = self._shape(fit, size, step.cells)
        if audits.is_due or not (shape in self.route.audited or shape in audits.done):
            if fault := audit.difference(step, fit, workspace.passes, self._tracer, entries):
                raise self._leaving(f"the audit has failed: {fault}")
            audits.is_due = False
            audits.done.add(shape)
            self.route.news.audited.add(shape)

    def _shape(self, fit: Fit, size: tuple[int, int], cells: Cells | None = None) -> str:
        """A name for a step of so many clients and columns, which is the same in any process."""
        names = [getattr(each, "co_name", None) or getattr(each, "__name__", "") for each in fit.functions]
        how = __version__, fit.device.type, self.precision.name, self._stacking.kernels, self.layout.sizes
        return _hashed(repr((how, names, fit.trained, size[0], fit.batch_shapes(size[1], cells))))

    def _seed_poison(self, fit: Fit) -> None:
        if self.loader.poisoning:
            seed_globals(int(fit.plan.seeds[0]), fit.device)

    def _leaving(self, reason: str) -> Exception:
        if not self._stacking.is_forced:
            return LeftRoute(reason)
        return ConfigError(f"engine={'lanes' if self._stacking.in_lanes else 'stacked'}: {reason}. Use engine=serial")

    @property
    def stacks_passes(self) -> bool:
        return self._platform.maps and not (self.route.is_left or self._stacking.in_lanes)

    def apply(self, measure: MaskedMeasure, weights: Weights, chunks: ClientChunks, may_pad: bool) -> list[Measured]:
        if self.stacks_passes:
            self.module.eval()
            first = {name: stack[0] for name, stack in self.layout.expanded(weights, len(chunks.rows)).items()}
            try:
                return list(self._recorded(measure, first, chunks.loader).of_stacks(weights, chunks, may_pad))
            except NotRecordable as reason:
                self.route.note(f"a pass without training takes the clients in turn, since {reason}")
        return super().apply(measure, weights, chunks, may_pad)

    def _recorded(self, measure: MaskedMeasure, weights: Weights, loader: Loader) -> RecordedMeasure:
        return self._measures.recorded(measure, weights, loader, self._fronts(loader))

    def scorer(self, measure: Measure, weights: Weights, samples: int) -> Scorer:
        plain, stacking = super().scorer(measure, weights, samples), self._stacking
        gains = stacking.kernels or (stacking.has_front and self.stacks_passes)
        if self.route.is_left or not gains or samples * stacking.products < SCORED_PRODUCTS:
            return plain
        self.module.eval()
        own = {name: weights[name] for name in self.layout.shapes}
        recorded = functools.cache(
            functools.partial(self._recorded, lambda module, x, y, _: measure(module, x, y), own)
        )

        def score(loader: Loader, rows: np.ndarray) -> dict[str, Tensor]:
            try:
                return recorded(loader).of_one(rows)
            except NotRecordable as reason:
                self.route.note(f"scoring calls the model itself, since {reason}")
            return plain(loader, rows)

        return score


@dataclass
class _Audits:
    """Of one fit."""

    is_due: bool
    done: set[str] = field(default_factory=set)


def tracer_of(
    module: nn.Module, task: TaskChoice, device: torch.device, dtype: torch.dtype | None, width: int, kernels: bool
) -> Tracer:
    eager = EagerPasses(module, Layout(module), functools.partial(forward_pass, module, device, dtype))
    return Tracer(eager, device, width == 1 and device.type == "cpu", kernels, (vars(task),))


def _hashed(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
