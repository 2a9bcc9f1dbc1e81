"""A captured step, and the checks that it must pass before and while it is trusted."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from simulator.engine.captured.tracing import Trace, python_values
from simulator.errors import RunError, one_line
from simulator.models.building import attributes
from simulator.randomness import global_states, restore_globals
from simulator.runtime.streams import Stream

# How far a replay may be from a call, as a share of what the step changes. Unless torch is told to be deterministic,
# some kernels add in any order, and Adam magnifies that rounding wherever a gradient is nothing else.
TOLERANCE, DETERMINISTIC_TOLERANCE = 5e-2, 1e-3


class NotCapturable(Exception):
    """Why a step must be called rather than replayed. The step has not been taken."""


class CaptureFailed(NotCapturable):
    """The fault is the device's, so no other step should be tried either."""


@dataclass(frozen=True)
class Step:
    run: Callable[[], object]
    changes: Callable[[], list[list[Tensor]]]
    """All that it writes to, in groups of like units."""
    module: nn.Module
    device: torch.device


class Graph:
    """Its first two replays, its first in another fit and its first with other numbers are compared with a call."""

    def __init__(self, step: Step, stream: Stream) -> None:
        """The step must have been run on this stream before, so that libraries have set themselves up."""
        self._stream, self._replays, self._last_fit = stream, 0, 0
        self._checked_fits: set[int] = set()
        self._checked_numbers: set[tuple[float, ...]] = set()
        self._trace, self._python_values = self._rehearse(step)[0], python_values(step.module)
        try:
            self._launch = stream.capture(step.run)
        except RunError:
            raise
        except Exception as error:
            raise CaptureFailed(f"the device failed to capture it ({one_line(error)})") from error

    def replay(self, step: Step, fit: int, numbers: tuple[float, ...], retraces: bool) -> None:
        """`numbers` are the fit's settings that may change. With `retraces`, each fit's first step is traced anew."""
        is_new_fit, self._last_fit = fit != self._last_fit, fit
        if is_new_fit and not retraces:
            values = python_values(step.module)
            retraces, self._python_values = values != self._python_values, values
        has_new_numbers = len(self._checked_numbers) < 2 and numbers not in self._checked_numbers
        compares = self._replays < 2 or (is_new_fit and (len(self._checked_fits) < 2 or has_new_numbers))
        self._replays += 1
        if compares or (retraces and is_new_fit):
            trace, before, expected = self._rehearse(step)
            if difference := trace.difference(self._trace):
                raise NotCapturable(f"a replay would use stale values: {difference}")
        if not compares:
            self._launch()
            return
        self._checked_fits.add(fit)
        self._checked_numbers.add(numbers)
        draws = self._stream.random_state()
        try:
            self._launch()
            fault = None if _agree(step.changes(), expected, before) else "a replay differs from the step itself"
        except RuntimeError as error:
            fault = f"the device failed to replay it ({one_line(error)})"
        if fault:
            _restore(step.changes(), before)
            self._stream.set_random_state(draws)
            raise CaptureFailed(fault)

    def _rehearse(self, step: Step) -> tuple[Trace, list[list[Tensor]], list[list[Tensor]]]:
        """Call the step and undo it. Returns its trace, and what it changes as that was before and after."""
        has_own_generator = step.device.type != "cpu"
        before, marks, draws = _copied(step.changes()), attributes(step.module), self._stream.random_state()
        host_draws = global_states(has_own_generator)
        with Trace(step.device, [tensor for group in step.changes() for tensor in group]) as trace:
            step.run()
        after = _copied(step.changes())
        _restore(step.changes(), before)
        for tensor, old in reversed(trace.overwritten):
            tensor.copy_(old)
        self._stream.set_random_state(draws)
        if global_states(has_own_generator) != host_draws:
            restore_globals(host_draws)
            raise NotCapturable("it draws random numbers on the host")
        if changed := next((name for name, mark in attributes(step.module).items() if marks.get(name) != mark), None):
            raise NotCapturable(f"the model's forward changes its attribute {changed}")
        if trace.obstacle:
            raise NotCapturable(trace.obstacle)
        return trace, before, after


def _copied(groups: list[list[Tensor]]) -> list[list[Tensor]]:
    return [[tensor.clone() for tensor in group] for group in groups]


def _restore(groups: list[list[Tensor]], copies: list[list[Tensor]]) -> None:
    for group, saved in zip(groups, copies, strict=True):
        for tensor, copy in zip(group, saved, strict=True):
            tensor.copy_(copy)


def _agree(found: list[list[Tensor]], expected: list[list[Tensor]], before: list[list[Tensor]]) -> bool:
    def distance(ones: list[Tensor], others: list[Tensor]) -> Tensor:
        finite = ((t.float().nan_to_num(0, 0, 0) for t in pair) for pair in zip(ones, others, strict=True))
        return torch.stack([(one - other).norm() for one, other in finite]).norm()

    tolerance = DETERMINISTIC_TOLERANCE if torch.are_deterministic_algorithms_enabled() else TOLERANCE
    groups = [group for group in zip(found, expected, before, strict=True) if group[0]]
    return bool(
        torch.stack([distance(new, right) <= tolerance * distance(right, old) for new, right, old in groups]).all()
    )
