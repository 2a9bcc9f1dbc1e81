"""A cohort's updates, for a component that needs them all. Each rank keeps its own clients', off the device."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from simulator.components.updates import Blocks, OfBlock
from simulator.runtime.group import Group

BLOCK = 2**14  # Coordinates. It never depends on the ranks, so neither does any sum over the blocks.


class UpdateStore:
    """Block b of all clients meets on rank b mod N, and a rank has only one block at a time."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._places: list[int] = []
        self._steps: list[int] = []
        self._rows: dict[int, np.ndarray] = {}
        """By the place of a pack's first client."""

    def add(self, places: np.ndarray, steps: np.ndarray, updates: np.ndarray) -> None:
        """A pack's updates [K, d], their places in the cohort, and the steps that they took."""
        self._places += places.tolist()
        self._steps += steps.tolist()
        self._rows[int(places[0])] = updates

    def pop(self, places: np.ndarray) -> np.ndarray:
        """Give a pack's updates back, once no more blocks are needed."""
        return self._rows.pop(int(places[0]))

    def shared(self, width: int) -> tuple[np.ndarray, np.ndarray, Blocks]:
        """All ranks' places in ascending order, and in that order their steps and blocks. Every rank calls it."""
        places, steps = np.concatenate(self._group.gather(np.array([self._places, self._steps], int)), 1)
        order = np.argsort(places)
        return places[order], steps[order], functools.partial(self._each_block, width, torch.from_numpy(order))

    def _each_block(self, width: int, order: Tensor, function: OfBlock) -> Iterator[Tensor]:
        group = self._group

        def result(parcels: list[list[np.ndarray]], start: int) -> np.ndarray | None:
            if start >= width:
                return None
            block = torch.from_numpy(np.concatenate([rows for parcel in parcels for rows in parcel]))[order]
            return function(block, slice(start, min(start + BLOCK, width))).detach().contiguous().numpy()

        for first in range(0, width, BLOCK * group.size):
            starts = range(first, first + BLOCK * group.size, BLOCK)
            parcels = group.swap([[rows[:, at : at + BLOCK] for rows in self._rows.values()] for at in starts])
            results = group.together(functools.partial(result, parcels, starts[group.rank]))
            yield from (torch.from_numpy(each) for each in results if each is not None)
