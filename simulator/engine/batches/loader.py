"""Gathering samples from the data's arrays."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from simulator.data.augment.augmentation import Augmentation
from simulator.data.federated import FederatedData
from simulator.data.lazy import Lazy
from simulator.engine.batches.poisoning import Poisoning
from simulator.runtime import signals
from simulator.runtime.platforms import platform_of
from simulator.runtime.transfers import to_device


class SampleLoader(Protocol):
    """What a `Batches` needs of a loader."""

    device: torch.device
    shape: torch.Size
    augmentation: Augmentation
    poisoning: Poisoning | None

    def index(self, rows: np.ndarray) -> Tensor: ...

    def fetch(self, rows: Tensor) -> tuple[Tensor, Tensor]: ...


class Loader:
    """The training samples, or those of a held-out split. They stay on the device if they fit."""

    def __init__(self, data: FederatedData, device: torch.device, split: str = "train") -> None:
        samples = data if split == "train" else data.held_out[split]
        self.device, self.shape = device, torch.Size(samples.x.shape[1:])
        self.augmentation = data.augmentation if split == "train" else Augmentation()
        """What training does to a batch. `fetch` doesn't apply it."""
        self.poisoning: Poisoning | None = None
        """What attackers then do to it."""
        x = samples.x if isinstance(samples.x, Lazy) else torch.from_numpy(samples.x)
        self.is_resident = isinstance(x, Tensor) and platform_of(device).keeps(device, x)
        """Whether `fetch` is the device's work alone."""
        self._home = device if self.is_resident else torch.device("cpu")
        self._x = x.to(self._home) if isinstance(x, Tensor) else x
        self._y = torch.from_numpy(samples.y if samples.target is None else samples.target).to(self._home)
        self.target_shape, self.most_samples = self._y.shape[1:], int(np.diff(data.offsets).max(initial=1))
        """Of one sample; and the training samples of the largest client."""
        self._dtype = torch.int64 if data.keep_integers else torch.float32
        self._has_gaps, self._shift, self._factor = data.has_gaps, None, None
        if data.scaling is not None:
            shift, divisor = data.scaling
            self._shift = torch.from_numpy(shift).to(device) if shift.any() else None
            self._factor = torch.from_numpy(divisor).reciprocal().to(device)
            self.augmentation = self.augmentation.scaled(torch.from_numpy(shift).to(device), self._factor)

    def index(self, rows: np.ndarray) -> Tensor:
        """Row numbers in the form that `fetch` takes. Convert all of a pack's at once."""
        return to_device(rows, self._home)

    def fetch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Fresh tensors of features and labels, whose leading axes are those of `rows`."""
        flat, source = rows.reshape(-1), self._x
        x = (
            torch.from_numpy(np.asarray(source[flat.numpy()]))
            if isinstance(source, Lazy)
            else source.index_select(0, flat)
        )
        y = self._y.index_select(0, flat)
        if not self.is_resident:
            x, y = to_device(x, self.device), to_device(y, self.device)
        if x.dtype != self._dtype:
            x = x.to(self._dtype)
        if self._shift is not None:
            x -= self._shift
        if self._factor is not None:
            x *= self._factor
        if self._has_gaps:
            x = x.nan_to_num(0.0)
        return x.view(*rows.shape, *x.shape[1:]), y.view(*rows.shape, *y.shape[1:])

    def chunks(self, rows: np.ndarray, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Features and labels, not augmented, in the order of `rows`."""
        for start in range(0, len(rows), size):
            signals.check()
            yield self.fetch(self.index(rows[start : start + size]))
