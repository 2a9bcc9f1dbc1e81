"""Pictures whose channels come last, as Keras and MedMNIST save them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simulator.data.lazy import Features, Lazy, Store

MOST_CHANNELS, WIDEST = 4, 16


def are_last(x: Any) -> bool:
    """Whether samples [N, ...] are (height, width, channels)."""
    return come_last(x.shape[1:])


def come_last(shape: tuple[int, ...]) -> bool:
    """For one sample's shape. A long, thin sample is taken for a signal."""
    if len(shape) != 3:
        return False
    shorter, longer = sorted(shape[:2])
    return shape[2] <= MOST_CHANNELS < shorter and longer <= WIDEST * shorter


def moved_first(x: Any) -> Features:
    return Lazy(_Moved(x.store), x.numbers) if isinstance(x, Lazy) else np.ascontiguousarray(np.moveaxis(x, 3, 1))


@dataclass(frozen=True)
class _Moved:
    store: Store

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.store.shape[2], *self.store.shape[:2])

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype

    @property
    def digest(self) -> str:
        return f"{self.store.digest}, channels first"

    def load(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(moved_first(self.store.load(numbers)))
