"""The clients of one round."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cohort:
    """Clients [K], and the share of its work that each one finishes [K]: 1, or less for a straggler.

    Where clusters of S clients train as one unit, both are [K, S].
    """

    clients: np.ndarray
    effort: np.ndarray

    @classmethod
    def without_stragglers(cls, clients: np.ndarray) -> "Cohort":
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
