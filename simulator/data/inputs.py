"""Samples that are trees of tensors, or of unequal size. Each travels as one row of float32, which the model unpacks.

So batches, stacks and captured steps need know of nothing but one tensor `x`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from simulator.data.channels import come_last
from simulator.data.lazy import Features
from simulator.data.scaling import Scaling

TreePath = tuple[int | str, ...]
"""The places in tuples and the keys in dictionaries that lead to a tensor."""


INPUT_IDS = "input_ids"


def name_of(path: TreePath) -> str:
    return ".".join(["x", *map(str, path)])


@dataclass(frozen=True)
class Leaf:
    """One tensor of a sample. In a row it is flat, padded with NaN, and followed by its size on each ragged axis."""

    path: TreePath
    shape: tuple[int, ...]
    """The largest among the samples."""
    kind: str
    """float, pixels, integer or bool."""
    ragged: tuple[int, ...] = ()
    """The axes whose size differs between samples."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.size + len(self.ragged)

    @property
    def pooled_axes(self) -> tuple[int, ...]:
        """Standardising goes by feature in a vector or a ragged series, and by channel in a picture."""
        axes = range(len(self.shape))
        if len(axes) == 1 or (len(axes) == 2 and self.ragged):
            return self.ragged
        channels = (2 if come_last(self.shape) else 0) if len(axes) == 3 else None
        return tuple(axis for axis in axes if axis != channels or axis in self.ragged)


@dataclass(frozen=True)
class Inputs:
    leaves: tuple[Leaf, ...]
    main: str | None = None
    """A key such as `image`, which stands for the model's first argument, whatever that is called."""

    @property
    def token_ids(self) -> TreePath | None:
        """The ragged tensor that a language model would take for its text."""
        found = [leaf.path for leaf in self.leaves if leaf.kind == "integer" and leaf.ragged == (0,)]
        return min(found, key=lambda path: path[-1:] != (INPUT_IDS,), default=None)

    @property
    def is_packed(self) -> bool:
        """If not, `x` is the one tensor as it is, and only has a name."""
        return len(self.leaves) > 1 or bool(self.leaves[0].ragged)

    @property
    def starts(self) -> list[int]:
        """Where each leaf begins in a row, and where the row ends."""
        return np.cumsum([0, *(leaf.width for leaf in self.leaves)]).tolist()

    def plain(self) -> list[dict[str, Any]]:
        return [vars(leaf) | {"start": start} for leaf, start in zip(self.leaves, self.starts, strict=False)]

    def scaling(self, x: Features, rows: np.ndarray, normalize: bool) -> Scaling:
        """For packed rows. Padding doesn't count, and integers stay as they are."""
        shift, divisor = np.zeros(x.shape[1], np.float32), np.ones(x.shape[1], np.float32)
        moments = _moments(x, rows) if normalize else None
        for leaf, start in zip(self.leaves, self.starts, strict=False):
            own = slice(start, start + leaf.size)
            if moments is not None and leaf.kind in ("float", "pixels"):
                count, total, squares = (
                    np.broadcast_to(each[own].reshape(leaf.shape).sum(leaf.pooled_axes, keepdims=True), leaf.shape)
                    for each in moments
                )
                mean = total / np.maximum(count, 1)
                deviation = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
                shift[own], divisor[own] = mean.ravel(), np.where(deviation > 1e-6 * abs(mean), deviation, 1).ravel()
            elif leaf.kind == "pixels":
                divisor[own] = 255
        return Scaling(shift, divisor)


def _moments(x: Features, rows: np.ndarray) -> np.ndarray:
    """Each column's count of numbers, their sum, and the sum of their squares."""
    moments = np.zeros((3, x.shape[1]))
    for chunk in np.array_split(rows, min(len(rows), 1 + len(rows) * x.shape[1] // 2**22)):
        values = np.asarray(x[chunk], np.float64)
        moments += [(~np.isnan(values)).sum(0), np.nansum(values, 0), np.nansum(values**2, 0)]
    return moments
