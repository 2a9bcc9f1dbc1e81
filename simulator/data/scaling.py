"""Standardising features and targets, by the training rows alone."""

import math
from typing import NamedTuple

import numpy as np

from simulator.data import channels
from simulator.data.lazy import Features


class Scaling(NamedTuple):
    """The model's side of a value is (value - shift) / divisor."""

    shift: np.ndarray
    divisor: np.ndarray


def scaling_of(x: Features, rows: np.ndarray, normalize: bool, numeric: np.ndarray | None = None) -> Scaling | None:
    """Standardise each channel or feature, if asked. Otherwise only map pixels to 0..1.

    In a table, only the `numeric` features are standardised, and NaN stands for a missing value.
    """
    if not normalize:
        is_image = x.dtype == np.uint8 and x.ndim >= 3
        return Scaling(np.array(0, np.float32), np.array(255, np.float32)) if is_image else None
    axes: tuple[int, ...] = (0, 1, 2) if x.ndim == 3 or channels.are_last(x) else (0, 2, 3) if x.ndim == 4 else (0,)
    axes = axes if numeric is None else tuple(range(x.ndim - 1))  # A table's windows have their features last.
    chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * math.prod(x.shape[1:]) // 2**22))

    def moment(centre: np.ndarray | None) -> np.ndarray:
        total, count = np.zeros(()), np.zeros(())
        for chunk in chunks:
            values = np.asarray(x[chunk]) if centre is None else np.square(np.asarray(x[chunk]) - centre)
            known = np.True_ if numeric is None else ~np.isnan(values)
            total = total + (part := values.sum(axes, np.float64, keepdims=True, where=known))
            count = count + (values.size // part.size if numeric is None else known.sum(axes))
        return total / np.maximum(count, 1)

    mean = moment(None)
    shift, deviation = mean.astype(np.float32)[0], np.sqrt(moment(mean)).astype(np.float32)[0]
    # A constant feature has only rounding error for a standard deviation.
    divisor = np.where(deviation > 1e-7 * np.abs(shift), deviation, np.float32(1))
    if numeric is None:
        return Scaling(shift, divisor)
    return Scaling(np.where(numeric, shift, np.float32(0)), np.where(numeric, divisor, np.float32(1)))
