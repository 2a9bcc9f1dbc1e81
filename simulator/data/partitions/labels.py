"""NIID-Bench's "C labels" (Li et al., arXiv 2102.02079)."""

import numpy as np

from simulator.choices import option
from simulator.data.partitions.partition import MOST_DRAWS, PerClient, rows_by_label
from simulator.errors import ConfigError, require


@option("partition=labels")
class Labels(PerClient):
    """Client i has class i mod K and `per_client` - 1 random others. A class is divided equally among its holders."""

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._check_enough(len(labels), self.per_client, f"partition.per_client={self.per_client}")
        by_class = list(rows_by_label(labels).values())
        classes = len(by_class)
        require(self.per_client <= classes, "partition.per_client", self.per_client, f"at most the {classes} classes")
        owners = np.empty(len(labels), np.int64)
        for rows, places in zip(by_class, rows_by_label(self._held(classes, rng).ravel()).values(), strict=True):
            if len(rows) < len(places):
                raise ConfigError(
                    f"partition=labels: a class has {len(rows)} samples for its {len(places)} clients. "
                    "Lower partition.clients or partition.per_client"
                )
            owners[rng.permutation(rows)] = places[np.arange(len(rows)) % len(places)] // self.per_client
        return owners

    def _held(self, classes: int, rng: np.random.Generator) -> np.ndarray:
        """Each client's classes [clients, per_client]. With few clients, they are redrawn until none is left over."""
        for _ in range(MOST_DRAWS if self.clients * self.per_client >= classes else 0):
            # How far each class lies past the client's own, drawn without replacement by Floyd's method.
            steps = np.zeros((self.clients, self.per_client), np.int64)
            for place, largest in enumerate(range(classes - self.per_client + 1, classes), 1):
                drawn = rng.integers(1, largest + 1, self.clients)
                steps[:, place] = np.where((steps[:, :place] == drawn[:, None]).any(1), largest, drawn)
            held = (np.arange(self.clients)[:, None] + steps) % classes
            if len(np.unique(held)) == classes:
                return held
        raise ConfigError(
            f"partition=labels: {self.clients} clients with partition.per_client={self.per_client} leave some of the "
            f"{classes} classes to nobody. Raise either"
        )
