"""The features that clients upload for the server to train on."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from simulator.data.augment.augmentation import Augmentation
from simulator.engine.batches.poisoning import Poisoning
from simulator.errors import system_errors
from simulator.runtime import signals
from simulator.runtime.group import Group


class Uploads(contextlib.ExitStack):
    """N samples, of which rank r holds numbers r, r + ranks and so on. It stands in for a `Loader` in a `Pool`.

    Each rank keeps its share on disk if it is large.
    """

    is_plain = True
    weights: np.ndarray | None = None
    outputs: Tensor
    """Of the clients' whole models [N, ...]."""

    def __init__(
        self, rows: np.ndarray, shape: torch.Size, group: Group, device: torch.device, megabytes: float
    ) -> None:
        super().__init__()
        self.rows, total = torch.from_numpy(rows).to(device), len(rows)
        """Each sample's row in the data."""
        self.device, self.shape, self.augmentation = device, shape, Augmentation()
        self.poisoning: Poisoning | None = None
        self.numbers = np.arange(group.rank, total, group.size)
        self._group, self._filled = group, 0
        slots = max(-(-total // group.size), 1)
        self._y = np.zeros(slots, np.int64)
        size = 4 * slots * shape.numel()
        self.spilled = size > megabytes * 2**20
        if not self.spilled:
            self._x = np.zeros((slots, *shape), np.float32)
            return
        with system_errors(
            f"can't keep {size / 2**20:,.0f} MB of features in {tempfile.gettempdir()}",
            "Set TMPDIR to a folder with room, or raise state_memory",
        ):
            file = self.enter_context(tempfile.TemporaryFile(prefix="fedstack-"))  # noqa: SIM115
            # Claim the room now: a write to a mapped file on a full disk is a bus error.
            os.posix_fallocate(file.fileno(), 0, size) if hasattr(os, "posix_fallocate") else file.truncate(size)
        self._x = np.memmap(file, np.float32, "r+", shape=(slots, *shape))

    def append(self, x: Tensor, y: Tensor) -> None:
        """The next of this rank's `numbers`."""
        slots = slice(self._filled, self._filled + len(x))
        self._x[slots], self._y[slots], self._filled = x.float().cpu().numpy(), y.cpu().numpy(), slots.stop

    def chunks(self, size: int) -> Iterator[Tensor]:
        """This rank's features, in order."""
        for start in range(0, len(self.numbers), size):
            signals.check()
            yield self.fetch(self.index(self.numbers[start : start + size]))[0]

    def apply(self, module: Callable[[Tensor], Tensor], batch_size: int) -> Tensor:
        """Its outputs for all the features [N, ...]."""
        return self.from_all_ranks(map(module, self.chunks(batch_size)))

    @torch.no_grad()
    def from_all_ranks(self, own: Iterator[Tensor]) -> Tensor:
        """A value for each of the N samples, where `own` works out each rank's, in chunks."""
        shares = self._group.together(lambda: [chunk.float().cpu().numpy() for chunk in own])
        values = np.empty((len(self.rows), *shares[0][0].shape[1:]), np.float32)
        for rank, chunks in enumerate(shares):
            if chunks:
                values[rank :: len(shares)] = np.concatenate(chunks)
        return torch.from_numpy(values).to(self.device)

    def index(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers)

    def fetch(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Another rank's number gives some sample of this one's."""
        slots = numbers.numpy() // self._group.size
        x, y = (torch.from_numpy(np.asarray(array[slots])).to(self.device) for array in (self._x, self._y))
        return x, y
