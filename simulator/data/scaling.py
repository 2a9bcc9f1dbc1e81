"""Standardising features and targets, by the training rows alone."""

import math
from typing import Literal, NamedTuple

import numpy as np

from simulator.data import channels
from simulator.data.lazy import Features
from simulator.errors import require

Normalize = bool | Literal["by_client"] | tuple[float | tuple[float, ...], ...]
"""A list is a given mean and standard deviation."""
MOST_BY_CLIENT = 10**6
"""Clients times features, since the model's file holds them all."""


class Scaling(NamedTuple):
    """The model's side of a value is (value - shift) / divisor."""

    shift: np.ndarray
    divisor: np.ndarray


def scaling_of(
    x: Features, rows: np.ndarray, normalize: bool, numeric: np.ndarray | None = None, correction: int = 0
) -> Scaling | None:
    """Standardise each channel or feature, if asked. Otherwise only map pixels to 0..1.

    In a table, only the `numeric` features are standardised, and NaN stands for a missing value.
    The variance is divided by the count less the `correction`.
    """
    if not normalize:
        is_image = x.dtype == np.uint8 and x.ndim >= 3
        return Scaling(np.array(0, np.float32), np.array(255, np.float32)) if is_image else None
    axes = _pooled_axes(x) if numeric is None else tuple(range(x.ndim - 1))  # A window has its features last.
    chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * math.prod(x.shape[1:]) // 2**22))

    def moment(centre: np.ndarray | None) -> np.ndarray:
        total, count = np.zeros(()), np.zeros(())
        for chunk in chunks:
            values = np.asarray(x[chunk]) if centre is None else np.square(np.asarray(x[chunk]) - centre)
            known = np.True_ if numeric is None else ~np.isnan(values)
            total = total + (part := values.sum(axes, np.float64, keepdims=True, where=known))
            count = count + (values.size // part.size if numeric is None else known.sum(axes))
        return total / np.maximum(count - (0 if centre is None else correction), 1)

    mean = moment(None)
    shift, deviation = mean.astype(np.float32)[0], np.sqrt(moment(mean)).astype(np.float32)[0]
    # A constant feature has only rounding error for a standard deviation.
    divisor = np.where(deviation > 1e-7 * np.abs(shift), deviation, np.float32(1))
    if numeric is None:
        return Scaling(shift, divisor)
    return Scaling(np.where(numeric, shift, np.float32(0)), np.where(numeric, divisor, np.float32(1)))


def _pooled_axes(x: Features) -> tuple[int, ...]:
    return (0, 1, 2) if x.ndim == 3 or channels.are_last(x) else (0, 2, 3) if x.ndim == 4 else (0,)


def given_scaling(x: Features, pair: tuple[float | tuple[float, ...], ...]) -> Scaling:
    """From a mean and a standard deviation, for all channels or for each. Pixels count from 0 to 1."""
    shape = [1 if axis in _pooled_axes(x) else size for axis, size in enumerate(x.shape)][1:]
    fits = len(pair) == 2 and all(np.size(each) in (1, math.prod(shape)) for each in pair) and np.min(pair[1]) > 0
    wanted = f"a mean and a standard deviation above 0, as in [0.5,0.5]. Each may be a list of {math.prod(shape)}"
    require(fits, "data.normalize", "[...]", wanted)
    unit = 255 if x.dtype == np.uint8 and x.ndim >= 3 else 1
    return Scaling(*(np.resize(np.float32(unit) * np.array(each, np.float32), shape) for each in pair))


def scaling_by_client(x: Features, rows: list[np.ndarray], numeric: np.ndarray | None) -> Scaling:
    """With a leading axis of clients, given each one's training rows. Theirs are small samples, hence n - 1."""
    is_small = len(rows) * x.shape[-1] <= MOST_BY_CLIENT
    require(is_small, "data.normalize", "by_client", f"true for over {MOST_BY_CLIENT:,} clients times features")
    found = [scaling_of(x, own if len(own) else np.arange(1), True, numeric, correction=1) for own in rows]
    return Scaling(*map(np.stack, zip(*found, strict=True)))
