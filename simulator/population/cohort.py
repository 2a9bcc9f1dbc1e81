"""Drawing a round's cohort and its stragglers. The draws depend on the seed and the round alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from simulator.errors import require
from simulator.randomness import generator


@dataclass(frozen=True)
class Cohort:
    """Clients [K], and the share of its work that each one finishes [K]: 1, or less for a straggler.

    Where clusters of S clients train as one unit, both are [K, S].
    """

    clients: np.ndarray
    effort: np.ndarray

    @classmethod
    def punctual(cls, clients: np.ndarray) -> "Cohort":
        return cls(clients, np.ones(len(clients)))

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, members: np.ndarray) -> "Cohort":
        return Cohort(self.clients[members], self.effort[members])

    @property
    def units(self) -> np.ndarray:
        """The clients [K, S], where S is 1 without clusters."""
        return self.clients if self.clients.ndim == 2 else self.clients[:, None]

    def flat(self) -> "Cohort":
        return Cohort(self.clients.ravel(), self.effort.ravel())

    def turns(self) -> list["Cohort"]:
        """The first members of all clusters, then the second, and so on."""
        return list(map(Cohort, self.units.T, self.effort.reshape(self.units.shape).T))


@dataclass(frozen=True)
class System:
    stragglers: float
    partial_work: Literal["auto", "keep", "drop"]

    def __post_init__(self) -> None:
        require(0 <= self.stragglers <= 1, "system.stragglers", self.stragglers, "a fraction from 0 to 1")

    def punctual(self, drawn: int) -> int:
        return round(drawn * (1 - self.stragglers))

    def reporting(self, drawn: int) -> int:
        """How many of the drawn clients send an update."""
        return self.punctual(drawn) if self.partial_work == "drop" else drawn

    def sample(self, population: int, drawn: int, seed: int, round_number: int) -> Cohort:
        """The clients that report this round, in ascending order."""
        rng = generator(seed, "cohort", round_number)
        clients, effort = rng.choice(population, drawn, replace=False), rng.random(drawn)
        effort[: self.punctual(drawn)] = 1
        return Cohort(clients, effort)[np.argsort(clients[: self.reporting(drawn)])]

    def clusters(self, population: int, drawn: int, seed: int, round_number: int, size: int, fixed: bool) -> Cohort:
        """As many whole clusters as `drawn` clients fill. Fixed cluster c is clients c * size to (c + 1) * size - 1."""
        cohort, rng = self.sample(population, drawn, seed, round_number), generator(seed, "clusters", round_number)
        cohort = cohort[rng.permutation(len(cohort))[: len(cohort) // size * size].reshape(-1, size)]
        if not fixed:
            return cohort
        chosen = np.sort(rng.choice(population // size, len(cohort), replace=False))
        return Cohort(chosen[:, None] * size + np.arange(size), cohort.effort)
