"""A cohort's updates, for a component that needs them all. Each rank keeps its own clients', off the device."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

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
        return places[order], steps[order], _Blocks(self._group, width, functools.partial(self._meeting, order))

    def _meeting(self, order: np.ndarray, starts: range) -> Tensor:
        """This rank's block, of those that begin at `starts`."""
        parcels = self._group.swap([[rows[:, at : at + BLOCK] for rows in self._rows.values()] for at in starts])
        arrived = [rows for parcel in parcels for rows in parcel]
        block, places = np.empty((len(order), arrived[0].shape[1]), np.float32), np.argsort(order)
        for rows, end in zip(arrived, itertools.accumulate(map(len, arrived)), strict=True):
            block[places[end - len(rows) : end]] = rows
        return torch.from_numpy(block)


@dataclass(frozen=True)
class _Blocks:
    group: Group
    width: int
    own_block: Callable[[range], Tensor]

    def __call__(self, function: OfBlock) -> Iterator[Tensor]:
        group = self.group

        def result(block: Tensor, start: int) -> np.ndarray | None:
            if start >= self.width:
                return None
            return function(block, slice(start, min(start + BLOCK, self.width))).detach().contiguous().numpy()

        for first in range(0, self.width, BLOCK * group.size):
            starts = range(first, first + BLOCK * group.size, BLOCK)
            results = group.together(functools.partial(result, self.own_block(starts), starts[group.rank]))
            yield from (torch.from_numpy(each) for each in results if each is not None)

    def changed(self, change: Callable[[Tensor], Tensor], is_kept: bool) -> Blocks:
        def own_block(starts: range) -> Tensor:
            return change(self.own_block(starts))

        return replace(self, own_block=functools.cache(own_block) if is_kept else own_block)
