"""How slow and how unreliable the clients are: the `system.*` settings."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from simulator.choices import NotNegative, Positive, Range, Reasons, Share
from simulator.errors import require

WIDEST_SPREAD = 10


@dataclass(frozen=True)
class SystemConfig:
    """The `system.*` settings."""

    stragglers: Share
    partial_work: Literal["auto", "keep", "drop"]
    client_dropout: Share
    deadline: Positive | None
    over_selection: NotNegative
    speed: Annotated[float, Range(1e-6)]
    speed_spread: Annotated[float, Range(0, WIDEST_SPREAD)]
    bandwidth: Annotated[float, Range(1e-6)]
    bandwidth_spread: Annotated[float, Range(0, WIDEST_SPREAD)]
    availability: Annotated[float, Range(above=0, most=1)]
    availability_spread: Annotated[float, Range(0, WIDEST_SPREAD)]
    period: Annotated[float, Range(1e-6)]
    trace: str | None

    def __post_init__(self) -> None:
        spread, wanted = self.availability_spread, "0 unless system.availability is set"
        require(self.availability < 1 or not spread, "system.availability_spread", spread, wanted)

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
