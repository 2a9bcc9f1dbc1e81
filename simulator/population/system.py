"""How slow and how unreliable the clients are: the `system.*` settings."""

from dataclasses import dataclass
from typing import Any, Literal

from simulator.choices import Reasons
from simulator.errors import require

WIDEST_SPREAD = 10


@dataclass(frozen=True)
class SystemConfig:
    """The `system.*` settings."""

    stragglers: float
    partial_work: Literal["auto", "keep", "drop"]
    client_dropout: float
    deadline: float | None
    over_selection: float
    speed: float
    speed_spread: float
    bandwidth: float
    bandwidth_spread: float
    availability: float
    availability_spread: float
    period: float
    trace: str | None

    def __post_init__(self) -> None:
        def check(key: str, condition: bool, expectation: str) -> None:
            require(condition, f"system.{key}", getattr(self, key), expectation)

        for key in ("stragglers", "client_dropout"):
            check(key, 0 <= getattr(self, key) <= 1, "a fraction from 0 to 1")
        for key in ("speed", "bandwidth", "period"):
            check(key, getattr(self, key) >= 1e-6, "above 0")
        for key in ("speed_spread", "bandwidth_spread", "availability_spread"):
            check(key, 0 <= getattr(self, key) <= WIDEST_SPREAD, f"from 0 to {WIDEST_SPREAD}; it is on a log scale")
        check("deadline", self.deadline is None or self.deadline > 0, "null or above 0")
        check("over_selection", self.over_selection >= 0, "at least 0")
        check("availability", 0 < self.availability <= 1, "above 0 and at most 1")
        always = self.availability == 1
        check("availability_spread", not (always and self.availability_spread), "0 unless system.availability is set")

    def punctual(self, drawn: int) -> int:
        return round(drawn * (1 - self.stragglers))

    def reporting(self, drawn: int) -> int:
        """How many of the drawn clients send an update, if none is late or drops out."""
        return self.punctual(drawn) if self.partial_work == "drop" else drawn

    def without_effect(self, run: Any) -> Reasons:
        is_one_step, trace = run.most_steps <= 1 and self.partial_work != "drop", run.clock.trace
        traced = set(trace.columns if trace else ()) & {"speed", "bandwidth", "availability"}
        return {
            "system.stragglers": is_one_step and "each client's work is one step, which a straggler finishes too",
            "system.period": not run.clock.has_absences and "clients are always online",
            **{f"system.{key} system.{key}_spread": f"system.trace gives the {key}" for key in sorted(traced)},
        }
