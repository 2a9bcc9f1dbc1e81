"""Passes over a split without training: a loader for each, and each client's samples in chunks."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from simulator.data.federated import FederatedData
from simulator.engine.loader import Loader
from simulator.errors import ConfigError

LARGEST_CHUNK = 1024
SERVER = "server"
"""As a split, the server's samples, which are the same for every client."""


class Splits:
    def __init__(self, data: FederatedData, train: Loader, room: int) -> None:
        """A pass has `room` for so many samples."""
        self.data, self.room, self.chunk = data, room, min(room, LARGEST_CHUNK)
        self.loaders = {"train": train} | {name: Loader(data, train.device, name) for name in data.held_out}
        if len(data.server_rows):
            self.loaders[SERVER] = Loader(data.server, train.device)
        self._by_owner: dict[str, tuple[np.ndarray, np.ndarray]] = {}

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
