"""What each client computes, sends and receives. The clock and the deadline both read it from here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simulator.engine.batches.plan import Planner
from simulator.population.clock import Clock
from simulator.population.cohort import Cohort


class Length(NamedTuple):
    """Of a fit. Without epochs or steps, it is that of the `local.*` settings."""

    epochs: int | None = None
    steps: int | None = None
    poisson: bool = False


@dataclass
class Ledger:
    """Each array is [K]. Arithmetic is in the units of `engine/counting/meter.py`."""

    clients: np.ndarray
    fits: dict[Length, np.ndarray] = field(default_factory=dict)
    """The arithmetic for each sample of its fits, whose number depends on how much the client straggles."""
    passes: np.ndarray = field(init=False)
    """All its other arithmetic."""
    up: np.ndarray = field(init=False)
    down: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.passes, self.up, self.down = np.zeros((3, len(self.clients)))

    def add_fit(self, length: Length, cost: float | np.ndarray) -> None:
        self.fits[length] = self.fits.get(length, np.zeros(len(self.clients))) + cost

    def seconds(self, planner: Planner, clock: Clock, cohort: Cohort, now: float) -> np.ndarray:
        """`cohort` has its very clients."""
        work = self.passes
        for (epochs, steps, poisson), cost in self.fits.items():
            work = work + cost * planner.with_epochs(epochs, steps).samples(cohort, poisson)
        return clock.seconds(self.clients, work, self.up + self.down, now)

    def of(self, clients: np.ndarray) -> "Ledger":
        """Of some of its clients, which must stand in it in ascending order."""
        places = np.searchsorted(self.clients, clients)
        part = Ledger(clients, {length: cost[places] for length, cost in self.fits.items()})
        part.passes, part.up, part.down = self.passes[places], self.up[places], self.down[places]
        return part

    @classmethod
    def total(cls, ledgers: Sequence["Ledger"]) -> "Ledger":
        """Each client's sums, in ascending order."""
        total = cls(np.unique(np.concatenate([np.zeros(0, int), *(each.clients for each in ledgers)])))
        for each in ledgers:
            places = np.searchsorted(total.clients, each.clients)
            for name in ("passes", "up", "down"):
                getattr(total, name)[places] += getattr(each, name)
            for length, cost in each.fits.items():
                total.fits.setdefault(length, np.zeros(len(total.clients)))[places] += cost
        return total
