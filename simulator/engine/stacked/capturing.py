"""Capturing a recorded step in a device's graph, which one call launches.

The graph runs the record's own operators on the same memory. So which steps have one, and since when, changes no bit.
"""

from dataclasses import dataclass

import torch

from simulator.engine.route import Route
from simulator.engine.stacked.step import RecordedStep
from simulator.errors import ConfigError, is_out_of_memory, one_line
from simulator.record.graph import Call
from simulator.runtime.streams import Stream

# A stream can free none of its graphs.
MOST_GRAPHS = 64
# How far a launch may be from a replay, as a share of what the step changes. Unless torch is told to be deterministic,
# some kernels add in any order, and Adam magnifies that rounding wherever a gradient is nothing else.
TOLERANCE, DETERMINISTIC_TOLERANCE = 5e-2, 1e-3


@dataclass
class Capturing:
    is_on: bool
    is_required: bool
    """Whether what can't be captured is an error."""

    def offer(self, step: RecordedStep, stream: Stream, route: Route) -> None:
        """Capture a step that is ready to be taken, at its second use. The first has warmed the libraries up."""
        step.uses += 1
        if not self.is_on or step.uses != 2 or stream.graphs >= MOST_GRAPHS:
            return
        if obstacle := next(filter(None, map(_obstacle, step.graph.calls)), None):
            self.refuse(obstacle, route)
        elif fault := _capture(step, stream):
            step.launch, self.is_on = None, False  # The fault is the device's, so no other step is tried.
            self.refuse(fault, route)

    def refuse(self, reason: str, route: Route) -> None:
        if self.is_required:
            raise ConfigError(f"capture=true: can't capture the local step: {reason}. Use capture=auto")
        route.note(f"not capturing the local step, since {reason}")


def _obstacle(call: Call) -> str | None:
    values = [*call.inputs, *filter(None, call.outputs)]
    on_host = [value for value in values if value.device.type == "cpu"]
    is_number = not call.name.endswith(("copy", "copy_")) and not any(value.shape for value in on_host)
    if 0 < len(on_host) < len(values) and not is_number:
        return "it copies a tensor between the host and the device"
    if call.name.startswith("index_put") and any(value.dtype == torch.bool for value in call.inputs[1:-1]):
        return "it needs a mask's values on the host"
    return None


def _capture(step: RecordedStep, stream: Stream) -> str | None:
    """Give the step its launch, and compare that with a replay. Returns any fault."""

    def state() -> list[torch.Tensor]:
        return [
            torch.cat([t.flatten().float() for t in group]).nan_to_num(0, 0, 0) for group in step.changing().values()
        ]

    before, doing = state(), "capture"
    with step.undone():
        step.replay()
        expected = state()
    with step.undone():
        try:
            step.launch, doing = stream.capture(step.replay), "replay"
            step.replay()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"the device failed to {doing} it ({one_line(error)})"
        found = state()
    tolerance = DETERMINISTIC_TOLERANCE if torch.are_deterministic_algorithms_enabled() else TOLERANCE
    trios = zip(found, expected, before, strict=True)
    agrees = torch.stack([(new - right).norm() <= tolerance * (right - old).norm() for new, right, old in trios]).all()
    return None if agrees else "a replay differs from the step itself"
