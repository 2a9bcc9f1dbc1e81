"""The FedPAC paper's split (arXiv 2306.11867): groups of clients that share a few dominant classes."""

from dataclasses import dataclass

import numpy as np

from simulator.data.partitions.partition import Partition
from simulator.errors import require


@dataclass(frozen=True)
class Dominant(Partition):
    """A share `uniform` of a client's samples is spread over all classes, and the rest over its dominant ones.

    Client i is in group g = i mod `groups`, whose `classes` dominant classes start at g * (all classes / groups).
    Every client gets the same number of samples, so some samples may go unused, and others serve several clients.
    """

    clients: int
    groups: int
    classes: int
    uniform: float
    samples: int | None
    test_samples: int | None

    by_label = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("clients", "groups", "classes", "samples", "test_samples"):
            require(
                getattr(self, key) is None or getattr(self, key) >= 1,
                f"partition.{key}",
                getattr(self, key),
                "at least 1",
            )
        require(0 <= self.uniform <= 1, "partition.uniform", self.uniform, "from 0 to 1")

    def size(self, split: str, val_fraction: float) -> int | None:
        """A client's samples in a split. Validation samples count among `samples`."""
        if split == "test" or self.samples is None:
            return self.test_samples if split == "test" else None
        held_out = round(self.samples * val_fraction)
        return max(self.samples - held_out, 1) if split == "train" else held_out

    def pick(
        self, labels: np.ndarray, classes: int, size: int | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chosen rows of a split, and the client of each."""
        require(self.classes <= classes, "partition.classes", self.classes, f"at most the data's {classes} classes")
        size = size or max(len(labels) // self.clients, 1)
        everyone = np.arange(self.clients)[:, None]
        dominant = (everyone % self.groups * classes // self.groups + np.arange(self.classes)) % classes
        spread = round(size * self.uniform)
        # Each client goes round its classes from a place of its own, so that remainders favour no class.
        evenly = (np.arange(spread) + everyone * spread) % classes
        mostly = dominant[everyone, (np.arange(size - spread) + everyone) % self.classes]
        wanted = np.concatenate([evenly, mostly], 1).ravel()
        rows = np.full(len(wanted), -1)
        for label in np.intersect1d(wanted, labels):
            # A class that runs out starts again.
            rows[wanted == label] = np.resize(rng.permutation(np.flatnonzero(labels == label)), (wanted == label).sum())
        order = np.argsort(rows, kind="stable")[(rows < 0).sum() :]
        return rows[order], everyone.repeat(size)[order]
