"""Drawing a round's cohort and its stragglers. The draws depend on the seed and the round alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from simulator.errors import require
from simulator.randomness import generator


@dataclass(frozen=True)
class Cohort:
    """Clients [K], and the share of its work that each one finishes [K]: 1, or less for a straggler."""

    clients: np.ndarray
    effort: np.ndarray

    @classmethod
    def punctual(cls, clients: np.ndarray) -> "Cohort":
        return cls(clients, np.ones(len(clients)))

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, members: np.ndarray) -> "Cohort":
        return Cohort(self.clients[members], self.effort[members])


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
