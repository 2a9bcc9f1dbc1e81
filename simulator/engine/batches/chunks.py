"""Passes without training: a loader for each split, and the samples of a pack's clients cut into chunks."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator.data.federated import FederatedData
from simulator.engine.batches.loader import Loader
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.runtime.transfers import index_of

MaskedMeasure = Callable[[nn.Module, Tensor, Tensor, Tensor], dict[str, Tensor]]
"""Something about one client's chunk, given the module, features, targets, and 1 for a sample or 0 for padding [B]."""
LARGEST_CHUNK = 1024
SERVER = "server"
"""As a split, the server's samples, which are the same for every client."""


class Measured(NamedTuple):
    """One chunk of each of G clients."""

    members: list[int]
    counts: list[int]
    """Of real samples."""
    values: dict[str, Tensor]
    """[G, ...]"""
    with_other: dict[str, Tensor] = {}  # noqa: RUF012 (a default)
    """The same with the chunks' `other` weights."""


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
    other: Weights = field(default_factory=dict)
    """Some shared weights with which every chunk is measured too. A stacked pass does once what they don't touch."""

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


class Splits:
    def __init__(self, data: FederatedData, train: Loader, room: int) -> None:
        """A pass has `room` for so many samples."""
        self.data, self.room, self.chunk = data, room, min(room, LARGEST_CHUNK)
        self.loaders = {"train": train} | {name: Loader(data, train.device, name) for name in data.held_out}
        if len(data.server_rows):
            self.loaders[SERVER] = Loader(data.server, train.device)
        self._known = {id(split): (split, self.loaders[name]) for name, split in data.held_out.items()}
        self._by_owner: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def of(self, data: FederatedData) -> "Splits":
        """For another view of the same training samples."""
        view = copy.copy(self)
        view.data, view._by_owner = data, {}
        view.loaders = {name: own for name, own in self.loaders.items() if name not in self.data.held_out}
        for name, split in data.held_out.items():
            if id(split) not in self._known:
                self._known[id(split)] = split, Loader(data, self.loaders["train"].device, name)
            view.loaders[name] = self._known[id(split)][1]
        return view

    def rows(self, split: str, client: int) -> np.ndarray:
        return self.rows_of_each(split, np.array([client]))[0]

    def rows_of_each(self, split: str, clients: np.ndarray) -> list[np.ndarray]:
        data = self.data
        if split == SERVER:
            return [data.server.rows] * len(clients)
        if split not in self.loaders:
            raise ConfigError(f"split={split!r}: this run's data has only {', '.join(self.loaders)}")
        if split == "train":
            rows, starts, ends = data.rows, data.offsets[clients], data.offsets[clients + 1]
        else:
            if split not in self._by_owner:
                order = np.argsort(data.held_out[split].owner, kind="stable")
                self._by_owner[split] = order, data.held_out[split].owner[order]
            rows, owners = self._by_owner[split]
            starts, ends = np.searchsorted(owners, [clients, clients + 1])
        return [rows[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]

    def chunks(self, split: str, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        return self.loaders[split].chunks(rows, self.chunk)
