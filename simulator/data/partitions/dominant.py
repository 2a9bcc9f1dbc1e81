"""The FedPAC paper's split (arXiv 2306.11867): groups of clients that share a few dominant classes."""

from typing import Annotated, Any

import numpy as np

from simulator.choices import Count, Range, Reasons, Share, option
from simulator.data.columns import Stored, bytes_in_memory
from simulator.data.partitions.partition import MOST_CLIENTS, PartitionChoice, check_clients, rows_by_label
from simulator.errors import ConfigError, require

# What the clients may hold together, if that is more than the split has.
MOST_SAMPLES, MOST_BYTES = 50_000_000, 2**34


@option("partition=dominant")
class Dominant(PartitionChoice):
    """A share `uniform` of a client's samples is spread over all classes, and the rest over its dominant ones.

    Client i is in group g = i mod `groups`, whose `classes` dominant classes start at g * (all classes / groups).
    Every client gets the same number of samples, so some samples may go unused, and others serve several clients.
    """

    clients: Count
    groups: Annotated[int, Range(1, MOST_CLIENTS)]
    classes: Count
    uniform: Share
    samples: Count | None
    test_samples: Count | None

    by_label = True

    def size(self, split: str, val_fraction: float) -> int | None:
        """A client's samples in a split. Validation samples count among `samples`."""
        if split == "test" or self.samples is None:
            return self.test_samples if split == "test" else None
        held_out = round(self.samples * val_fraction)
        return max(self.samples - held_out, 1) if split == "train" else held_out

    def check_room(self, x: Stored, split: str, size: int | None) -> None:
        """Each client gets copies of its `size` samples of `x`."""
        check_clients(self.clients, len(x))
        each = max(bytes_in_memory(x) // max(len(x), 1), 1)
        most = max(len(x), min(MOST_SAMPLES, MOST_BYTES // each))
        if (total := self.clients * (size or 1)) > most:
            key = "test_samples" if split == "test" else "samples"
            raise ConfigError(
                f"partition.clients={self.clients} x partition.{key}={getattr(self, key) or 1} makes {total:,} "
                f"{split} samples, and the limit for this data is {most:,}"
            )

    def pick(
        self, labels: np.ndarray, classes: int, size: int | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chosen rows of a split, and the client of each."""
        require(self.classes <= classes, "partition.classes", self.classes, f"at most the data's {classes} classes")
        size = size or max(len(labels) // self.clients, 1)
        everyone = np.arange(self.clients)[:, None]
        first = everyone % self.groups * classes // self.groups
        spread = round(size * self.uniform)
        # Each client goes round its classes from a place of its own, so that remainders favour no class.
        evenly = (np.arange(spread) + everyone * spread) % classes
        mostly = (first + (np.arange(size - spread) + everyone) % self.classes) % classes
        wanted = np.concatenate([evenly, mostly], 1).ravel()
        rows = np.full(len(wanted), -1)
        places, offered = rows_by_label(wanted), rows_by_label(labels)
        for label in sorted(places.keys() & offered.keys()):
            # A class that runs out starts again.
            rows[places[label]] = np.resize(rng.permutation(offered[label]), len(places[label]))
        order = np.argsort(rows, kind="stable")[(rows < 0).sum() :]
        return rows[order], everyone.repeat(size)[order]

    def without_effect(self, run: Any) -> Reasons:
        return {"partition.groups partition.classes": self.uniform >= 1 and "partition.uniform is 1"}
