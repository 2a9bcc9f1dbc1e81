"""What a trainer keeps for one kind of fit: its records, its slots and its steps; and telling when those are stale."""

import functools
from collections.abc import Hashable

import numpy as np
import torch

from simulator.engine.stacked.fit import SHARED, Cells, Fit
from simulator.engine.stacked.fronts import Fronts
from simulator.engine.stacked.passes import ClientRecord, RecordedPasses, are_alike
from simulator.engine.stacked.slots import Slots
from simulator.engine.stacked.step import RecordedStep, Step
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.step.hook import Passes
from simulator.kernels.compiling import has_kernels
from simulator.record.draws import NotRecordable
from simulator.record.padding import Padding
from simulator.record.python_state import PythonState

# Only the latest are kept. Making one again changes no bit.
MOST_WORKSPACES, MOST_STEPS = 6, 512


class Workspace:
    def __init__(self, tracer: Tracer, fit: Fit, passes: Passes, called_because: str | None) -> None:
        self._tracer, self.passes = tracer, passes
        self.called_because = called_because
        """Why its steps have no record, although their passes may."""
        self._slots: dict[int, Slots] = {}
        self._steps: dict[Hashable, RecordedStep] = {}
        self._padding = Padding(_usual_size(fit), are_alike)
        may_compile = tracer.kernels and not called_because and not fit.trainer.loader.is_ragged
        self.compiles = may_compile and has_kernels(self._record(fit, _usual_size(fit)).graph)

    def slots(self, fit: Fit, lane: int, capacity: int) -> Slots:
        if lane not in self._slots:
            self._slots[lane] = Slots(fit, capacity)
        self._slots[lane].forget()
        return self._slots[lane]

    def known(
        self, fit: Fit, slots: Slots, width: int, columns: int, cells: Cells | None = None
    ) -> RecordedStep | None:
        return self._steps.get((slots, width, fit.batch_shapes(columns, cells)))

    def step(self, fit: Fit, slots: Slots, entries: np.ndarray, columns: int, compiles: bool = False) -> RecordedStep:
        """Ready for these entries, whose clients the slots hold."""
        cells = fit.cells(entries, columns)
        if step := self.known(fit, slots, len(entries), columns, cells):
            step.fill(cells)
            return step
        if len(self._steps) == MOST_STEPS:
            del self._steps[next(iter(self._steps))]
        step = RecordedStep(slots, cells, fit, self._tracer, self.passes, compiles)
        return self._steps.setdefault((slots, len(entries), fit.batch_shapes(columns, cells)), step)

    def may_pad(self, fit: Fit, samples: int, padded: int) -> bool:
        if not isinstance(self.passes, RecordedPasses):
            return False
        record = functools.partial(self._record, fit)
        return self._padding.allows(samples, record) and self._padding.allows(padded, record)

    def _record(self, fit: Fit, samples: int) -> ClientRecord:
        assert isinstance(self.passes, RecordedPasses)
        weights, options = fit.on({key: t if key[0] == SHARED else t[:1] for key, t in fit.tensors.items()})
        (batch, shares, *_), *_ = _example(fit, samples, Slots(fit, 0)).parts(fit, samples)
        return self.passes.record(weights, options.with_extras(batch), options, shares, fit.trained)


class Workspaces:
    """A fit is known by the record of one of its steps.

    That costs a step, so it is made anew only where the user's code may have changed: in each fit with a loss or a hook
    of theirs, and after a change to a value that the module can see.
    """

    def __init__(self, tracer: Tracer, fronts: Fronts | None) -> None:
        self._tracer, self._python, self._fronts = tracer, PythonState(), fronts
        self._signatures: dict[Hashable, str] = {}
        self._kept: dict[tuple[Hashable, str], Workspace] = {}

    def of(self, fit: Fit, may_have_changed: bool, may_be_called: bool) -> Workspace:
        """Raises NotRecordable for passes that have no record, unless they `may_be_called`."""
        if not self._python.is_as_it_was():
            self._signatures.clear()
        key = fit.kind, self._signatures.get(fit.kind, "")
        if may_have_changed or key not in self._kept:
            signature, called_because = self._signature(fit, may_be_called)
            if (key := (fit.kind, f"{signature}{called_because}")) not in self._kept:
                # A hook may give a pass other features.
                fronts = None if fit.options.gradient or fit.options.views or fit.trainer.task.views else self._fronts
                passes = RecordedPasses(self._tracer, fronts) if signature else self._tracer.eager
                self._kept[key] = Workspace(self._tracer, fit, passes, called_because)
            self._signatures[fit.kind], self._python = key[1], self._tracer.python_state()
        self._kept[key] = self._kept.pop(key)
        if len(self._kept) > MOST_WORKSPACES:
            self._signatures.pop((oldest := next(iter(self._kept)))[0], None)
            del self._kept[oldest]
        return self._kept[key]

    def _signature(self, fit: Fit, may_be_called: bool) -> tuple[str, str | None]:
        """Of the whole step; or else of the step without its hook, or nothing, with the reason."""
        tracer, options, reason = self._tracer, fit.options, None
        step = _example(fit, _usual_size(fit), Slots(fit, 1).load(fit.tensors, np.zeros(1, int), 1))
        for with_hook in (True, False)[: 1 + bool(options.gradient)]:
            known = [signature.removesuffix(str(reason)) for kind, signature in self._kept if kind == fit.kind]
            try:
                return tracer.signature(
                    lambda: step.record(fit, tracer, tracer.eager, with_hook).signature(),  # noqa: B023 (called at once)
                    [options.loss, with_hook and options.gradient],
                    known,
                ), reason
            except NotRecordable as refusal:
                if not (may_be_called or (with_hook and options.gradient)):
                    raise
                reason = str(refusal)
        return "", reason


def _usual_size(fit: Fit) -> int:
    """The same in all of a run's fits."""
    return min(fit.trainer.local.batch_size, fit.trainer.loader.most_samples)


def _example(fit: Fit, samples: int, slots: Slots) -> Step:
    """A step on so many samples: those of a real one, over and over. Its shapes are the same in every fit."""
    first = np.array([fit.by_member[0]])
    cells = fit.cells(first, int(fit.plan.count[first[0]]), fit.trainer.loader.is_ragged)
    repeats = -(-samples // int(fit.plan.count[first[0]]))
    return Step(slots, {key: torch.cat([tensor] * repeats, 1)[:, :samples] for key, tensor in cells.items()})
