"""The samples of a pack's clients, cut up for a pass without training."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator.engine.loader import Loader
from simulator.runtime.transfers import index_of

MaskedMeasure = Callable[[nn.Module, Tensor, Tensor, Tensor], dict[str, Tensor]]
"""Something about one client's chunk, given the module, features, targets, and 1 for a sample or 0 for padding [B]."""


class Measured(NamedTuple):
    """One chunk of each of G clients."""

    members: list[int]
    counts: list[int]
    """Of real samples."""
    values: dict[str, Tensor]
    """[G, ...]"""


@dataclass(frozen=True)
class ClientChunks:
    loader: Loader
    rows: list[np.ndarray]
    """Each member's."""
    size: int
    """The most samples in a chunk."""
    stack_size: int
    """The most in all the chunks that are stacked."""
    seed: Callable[[int], int]
    """For a member's random layers."""

    def stacks(self, may_pad: Callable[[int], bool]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Chunks that can go together: their members [G], their sizes [G], and their rows, padded [G, B].

        Two of unequal size go together only if `may_pad` holds for both sizes.
        """
        sizes = np.array([len(own) for own in self.rows])
        rows, firsts = np.concatenate(self.rows), np.cumsum(sizes) - sizes
        for start in range(0, sizes.max(), self.size):
            counts = np.minimum(sizes - start, self.size)
            waiting = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 0)]
            while len(waiting):
                longest = int(counts[waiting[0]])
                # No chunk is more than half padding, unless it is so short that a pass costs more.
                near = counts[waiting[: max(self.stack_size // longest, 1)]].tolist()
                fits = (
                    n == longest or (n >= longest // 2 * (longest > 32) and may_pad(longest) and may_pad(n))
                    for n in near
                )
                width = sum(itertools.takewhile(bool, fits))
                members, waiting = waiting[:width], waiting[width:]
                places = np.minimum(np.arange(longest), counts[members, None] - 1)
                yield members, counts[members], rows[firsts[members, None] + start + places]


def summed_by_member(found: list[Measured], members: int, device: torch.device) -> dict[str, Tensor]:
    """Each member's values, added up over its chunks [K, ...]."""
    owners = np.concatenate([each.members for each in found])
    counts, order = np.bincount(owners, minlength=members), np.argsort(owners, kind="stable")
    totals: dict[str, Tensor] = {}
    for count in np.unique(counts[counts > 0]).tolist():
        having = index_of(np.flatnonzero(counts == count), device)
        chunks = index_of(order[counts[owners[order]] == count], device)
        for name in found[0].values:
            sums = torch.cat([each.values[name] for each in found])[chunks].unflatten(0, (-1, count)).sum(1)
            totals.setdefault(name, sums.new_zeros(members, *sums.shape[1:]))[having] = sums
    return totals
