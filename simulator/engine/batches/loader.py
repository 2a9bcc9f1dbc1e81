"""Gathering samples from the data's columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from simulator.data.augment.augmentation import Augmentation
from simulator.data.columns import Column, Ragged, Tree, columns_of, name_of, nested
from simulator.data.federated import FederatedData, PadsTo
from simulator.data.labels import NO_LABEL
from simulator.data.scaling import Scaling
from simulator.data.tensors import Padded, Tensors
from simulator.engine.batches.poisoning import Poisoning
from simulator.runtime import signals
from simulator.runtime.platforms import platform_of
from simulator.runtime.transfers import to_device

SMALLEST_BUCKET = 8


class SampleLoader(Protocol):
    """What a `Batches` needs of a loader."""

    device: torch.device
    shape: torch.Size
    augmentation: Augmentation
    poisoning: Poisoning | None
    is_plain: bool
    weights: np.ndarray | None

    def index(self, rows: np.ndarray) -> Tensor: ...

    def fetch(self, rows: Tensor) -> tuple[Tensors, Tensors]: ...


def padded_size(longest: int, largest: int, pads_to: PadsTo) -> int:
    """The buckets are 8, 12, 16, 24, 32 and so on: few shapes, with less than a third of padding."""
    if pads_to != "bucket":
        return largest if pads_to == "largest" else max(longest, 1)
    power = max(1 << (longest - 1).bit_length(), SMALLEST_BUCKET)
    return min(power * 3 // 4 if SMALLEST_BUCKET <= power * 3 // 4 >= longest else power, largest)


@dataclass
class _Column:
    """One tensor of every sample, and how a batch gets it."""

    stored: Tensor | Column
    device: torch.device
    pads_to: PadsTo
    dtype: torch.dtype | None = None
    """That of a feature. Targets keep their own."""
    shift: Tensor | None = None
    factor: Tensor | None = None
    owners: Tensor | None = None
    """Each sample's client, if `shift` and `factor` have a row for each client."""

    def scale(self, scaling: Scaling | None) -> "_Column":
        if scaling is not None:
            self.shift = torch.from_numpy(scaling.shift).to(self.device) if scaling.shift.any() else None
            self.factor = torch.from_numpy(scaling.divisor).reciprocal().to(self.device)
        return self

    def take(self, rows: Tensor) -> Tensor | Padded:
        """Its leading axes are those of `rows`."""
        flat, stored = rows.reshape(-1), self.stored
        if not isinstance(stored, Ragged):
            is_tensor = isinstance(stored, Tensor)
            values = stored.index_select(0, flat) if is_tensor else torch.from_numpy(np.asarray(stored[flat.numpy()]))  # type: ignore[union-attr]
            return self._converted(values, flat).view(*rows.shape, *values.shape[1:])
        part = stored[flat.numpy()]
        longest = zip(part.sizes.max(0, initial=0).tolist(), part.largest, strict=True)
        shape = [padded_size(*own, self.pads_to) if axis in part.axes else own[1] for axis, own in enumerate(longest)]
        are_labels = self.dtype is None and part.dtype.kind == "i"
        values = self._converted(torch.from_numpy(part.padded(NO_LABEL if are_labels else 0, shape)), flat)
        if self.shift is not None:
            values *= to_device(part.real(shape), self.device)
        values = values.view(*rows.shape, *shape)
        return values if are_labels else Padded(values, to_device(part.sizes, self.device).view(*rows.shape, -1))

    def _converted(self, values: Tensor, rows: Tensor) -> Tensor:
        if values.device != self.device:
            values = to_device(values, self.device)
        if self.dtype is not None and values.dtype != self.dtype:
            values = values.to(self.dtype)
        own = None if self.owners is None else to_device(self.owners[rows], self.device)
        if self.shift is not None:
            values -= self.shift if own is None else self.shift[own]
        if self.factor is not None:
            values *= self.factor if own is None else self.factor[own]
        return values


class Loader:
    """The training samples, or those of a held-out split. They stay on the device if they fit."""

    def __init__(self, data: FederatedData, device: torch.device, split: str = "train") -> None:
        samples = data if split == "train" else data.held_out[split]
        x, y = samples.x, samples.y if samples.target is None else samples.target
        self.device, self.shape, self.target_shape = device, torch.Size(data.sample_shape), torch.Size(y.shape[1:])
        self.augmentation = data.augmentation if split == "train" else Augmentation()
        """What training does to a batch. `fetch` doesn't apply it."""
        self.poisoning: Poisoning | None = None
        """What attackers then do to it."""
        self.weights = data.weights if split == "train" else None
        self.most_samples = int(np.diff(data.offsets).max(initial=1))
        """The training samples of the largest client."""
        self.is_ragged = data.is_ragged
        """Whether the samples' shapes differ from batch to batch."""
        self.is_plain = not (self.is_ragged or isinstance(y, Tree) or (isinstance(x, Tree) and not data.is_joined))
        """Whether `x` and `y` are one tensor each, of a fixed shape."""
        is_array = self.is_plain and isinstance(x, np.ndarray)
        self.is_resident = is_array and platform_of(device).keeps(device, torch.from_numpy(x))
        """Whether `fetch` is the device's work alone."""
        self._home, self._data = device if self.is_resident else torch.device("cpu"), data
        self._split = split
        self._y = {path: self._column(own, None) for path, own in columns_of(y).items()}
        self._x = {}
        for path, own in columns_of(x).items():
            scaling = data.tree_scaling.get(name_of(path), data.client_scaling or data.scaling)
            dtype = torch.int64 if data.keep_integers else torch.float32
            if isinstance(x, Tree):
                kinds = {"b": torch.bool, "i": dtype} if not data.is_joined else {}
                dtype = kinds.get(own.dtype.kind, torch.float32)
            self._x[path] = self._column(own, dtype).scale(scaling)
        if data.client_scaling is not None:
            owners = data.scaled_as if split == "train" else data.held_out[split].owner
            self._x[()].owners = torch.tensor(owners, device=self._home)
        if data.scaling is not None:
            shift, divisor = (torch.from_numpy(each).to(device) for each in data.scaling)
            self.augmentation = self.augmentation.scaled(shift, divisor.reciprocal())

    def _column(self, stored: Column, dtype: torch.dtype | None) -> _Column:
        held = torch.from_numpy(stored).to(self._home) if isinstance(stored, np.ndarray) else stored
        return _Column(held, self.device, self._data.pads_to, dtype)

    def rows_by_client(self) -> np.ndarray:
        """All rows, with each client's together."""
        data = self._data
        if self._split != "train":
            return np.argsort(data.held_out[self._split].owner, kind="stable")
        owner = np.full(len(data.y), -1)
        owner[data.rows] = data.owners
        return np.argsort(owner, kind="stable")

    def with_own_features(self) -> tuple["Loader", np.ndarray, Tensor]:
        """A loader of features that the caller writes; this one's features; and the tensor to write the others to."""
        x = np.asarray(self._data.x)
        other = Loader(replace(self._data, x=np.zeros(x.shape, x.dtype)), self.device)
        other._y = self._y
        return other, x, other._x[()].stored  # type: ignore[return-value]

    def relabel(self, y: np.ndarray) -> None:
        """In place, where a captured step reads them. So the data's labels must be this loader's own copy."""
        self._y[()].stored.copy_(torch.from_numpy(y))  # type: ignore[union-attr]

    def index(self, rows: np.ndarray) -> Tensor:
        """Row numbers in the form that `fetch` takes. Convert all of a pack's at once."""
        return to_device(rows, self._home)

    def fetch(self, rows: Tensor) -> tuple[Tensors, Tensors]:
        """Fresh tensors of features and targets, whose leading axes are those of `rows`."""
        data, leaves = self._data, {path: column.take(rows) for path, column in self._x.items()}
        x = nested(leaves)
        if data.is_joined:
            tensors = (own.values if isinstance(own, Padded) else own for own in leaves.values())
            x = torch.cat([own.reshape(*rows.shape, -1) for own in tensors], -1)
        elif data.has_gaps:
            x = x.nan_to_num(0.0)
        elif data.padding is not None and self.is_ragged:
            longest = max((x != data.padding).flatten(0, -2).any(0).nonzero()[:, 0].tolist(), default=0) + 1
            x = x[..., : padded_size(longest, x.shape[-1], data.pads_to)].contiguous()
        return x, self.targets(rows)

    def targets(self, rows: Tensor) -> Tensors:
        return nested({path: column.take(rows) for path, column in self._y.items()})

    def chunks(self, rows: np.ndarray, size: int) -> Iterator[tuple[Tensors, Tensors]]:
        """Features and targets, not augmented, in the order of `rows`."""
        for start in range(0, len(rows), size):
            signals.check()
            yield self.fetch(self.index(rows[start : start + size]))
