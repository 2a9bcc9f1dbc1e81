"""A cohort's updates, for a rule that needs them all. Each rank keeps its own clients', off the device."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from simulator.runtime.group import Group

BLOCK = 2**14  # Coordinates. It never depends on the ranks, so neither does any sum over the blocks.


class UpdateStore:
    """Block b of all clients meets on rank b mod N, and a rank has only one block at a time."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._places: list[int] = []
        self._rows: list[np.ndarray] = []

    def add(self, places: np.ndarray, updates: np.ndarray) -> None:
        """A pack's updates [K, d], and their places in the cohort."""
        self._places += places.tolist()
        self._rows.append(updates)

    def each_block(self, width: int, function: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
        """`function` of each block of the `width` coordinates, in the cohort's order of rows. Every rank calls it."""
        group = self._group
        order = np.argsort([place for places in group.gather(self._places) for place in places])
        for first in range(0, width, BLOCK * group.size):
            starts = range(first, first + BLOCK * group.size, BLOCK)
            parcels = group.swap([[rows[:, start : start + BLOCK] for rows in self._rows] for start in starts])
            block = np.concatenate([rows for parcel in parcels for rows in parcel])[order]
            results = group.together(functools.partial(function, block) if block.size else lambda: None)
            yield from (result for result in results if result is not None)
