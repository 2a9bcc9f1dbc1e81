"""The virtual clock: how long a client takes, and when it is online. All times are simulated seconds."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from simulator import randomness
from simulator.population.system import SystemConfig
from simulator.population.trace import Trace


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
