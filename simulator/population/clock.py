"""How slow and unreliable the clients are, and the virtual clock that follows. All times are simulated seconds."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from simulator import randomness
from simulator.choices import NotNegative, Positive, Range, Reasons, Share
from simulator.errors import require
from simulator.population.trace import Trace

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


@dataclass(frozen=True)
class Clock:
    """A client's traits are hashed from its number, so that nothing is kept for the population."""

    system: SystemConfig
    seed: int
    trace: Trace | None

    @property
    def has_absences(self) -> bool:
        return self.system.availability < 1 or self._traces("availability")

    def seconds(self, clients: np.ndarray, samples: np.ndarray, traffic: np.ndarray | float, now: float) -> np.ndarray:
        """What each client takes to train on `samples`, and to send and receive `traffic` bytes, starting `now`."""
        return samples / self.trait("speed", clients, now) + traffic / self.trait("bandwidth", clients, now)

    def trait(self, name: str, clients: np.ndarray, now: float) -> np.ndarray:
        """Each client's speed, bandwidth or availability."""
        if self.trace and self._traces(name):
            return self.trace.at(name, clients, now)
        median, spread = getattr(self.system, name), getattr(self.system, f"{name}_spread")
        if not spread:
            return np.full(len(clients), median)
        radius, angle = (randomness.uniform(_key(self.seed, name), clients, np.array(each)) for each in (0, 1))
        factor = np.exp(spread * np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle))
        # A chance is spread through its odds.
        return median * factor / (1 - median + median * factor if name == "availability" else 1)

    def online(self, clients: np.ndarray, now: float) -> np.ndarray:
        """Whether each client can be drawn. That is decided anew for each period."""
        if not self.has_absences:
            return np.ones(len(clients), bool)
        luck = randomness.uniform(_key(self.seed, "online"), clients, np.array(now // self.system.period))
        return luck < self.trait("availability", clients, now)

    def next_chance(self, clients: np.ndarray, now: float) -> float:
        """The first time at which one of these clients might come online anew; infinity if none ever will."""
        if not len(clients):
            return math.inf
        period, chances = self.system.period, [self.trace.next_change(now) if self.trace else math.inf]
        if self.trait("availability", clients, now).any():
            start = (now // period + 1) * period
            chances.append(start if start // period > now // period else math.nextafter(start, math.inf))
        return min(chances)

    def _traces(self, name: str) -> bool:
        return self.trace is not None and name in self.trace.columns


@functools.cache
def _key(seed: int, purpose: str) -> np.ndarray:
    return np.array([randomness.key(seed, purpose)], np.uint64)
