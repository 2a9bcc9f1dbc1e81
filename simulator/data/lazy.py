"""Features that stay on disk until a batch needs them."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Store(Protocol):
    """Numbered samples of one shape. It is pickled to every rank, so it holds places rather than contents."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def digest(self) -> str:
        """Changes with the contents, and not with their place."""

    def load(self, numbers: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Lazy:
    """Some of a store's samples, as an array [N, ...]. Indexing picks rows, and only `np.asarray` reads them."""

    store: Store
    numbers: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.numbers), *self.store.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> "Lazy":
        return Lazy(self.store, self.numbers[rows])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.store.load(self.numbers)


Features = np.ndarray | Lazy
