"""The clients of one round."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cohort:
    """Clients [K], and the share of its work that each one finishes [K]: 1, or less for a straggler."""

    clients: np.ndarray
    effort: np.ndarray

    @classmethod
    def without_stragglers(cls, clients: np.ndarray) -> "Cohort":
        return cls(clients, np.ones(len(clients)))

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, members: np.ndarray) -> "Cohort":
        return Cohort(self.clients[members], self.effort[members])
