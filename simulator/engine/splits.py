"""Passes over a split without training: a loader for each, and each client's samples in chunks."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from simulator.data.federated import FederatedData
from simulator.engine.loader import Loader

LARGEST_CHUNK = 1024


class Splits:
    def __init__(self, data: FederatedData, train: Loader, room: int) -> None:
        """A pass has `room` for so many samples."""
        self.data, self.room, self.chunk = data, room, min(room, LARGEST_CHUNK)
        self.loaders = {"train": train} | {name: Loader(data, train.device, name) for name in data.held_out}
        self._by_owner: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def rows(self, split: str, client: int) -> np.ndarray:
        data = self.data
        if split == "train":
            return data.rows[data.offsets[client] : data.offsets[client + 1]]
        if split not in self._by_owner:
            order = np.argsort(data.held_out[split].owner, kind="stable")
            self._by_owner[split] = order, data.held_out[split].owner[order]
        order, owners = self._by_owner[split]
        return order[slice(*np.searchsorted(owners, [client, client + 1]))]

    def chunks(self, split: str, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        return self.loaders[split].chunks(rows, self.chunk)
