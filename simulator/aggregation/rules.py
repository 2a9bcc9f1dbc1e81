"""How a cohort's updates become one: the mean, or a rule that withstands some false ones.

Median and trimmed mean: Yin et al., arXiv 1803.01498. Krum and multi-Krum: Blanchard et al., arXiv 1703.02757.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from simulator.choices import Choice
from simulator.errors import require

Blocks = Callable[[Callable[[np.ndarray], np.ndarray]], Iterator[np.ndarray]]
"""Gives a function's result for each block [K, some coordinates] of the K updates, in the order of the blocks."""


@dataclass(frozen=True)
class Aggregator(Choice):
    @property
    def by_samples(self) -> bool:
        """Whether a client weighs by the samples that it holds. Otherwise all weigh the same."""
        return False

    def check(self, clients: int) -> None:
        """Refuse a cohort of this size."""


@dataclass(frozen=True)
class Averaging(Aggregator):
    weighting: Literal["samples", "uniform"]

    @property
    def by_samples(self) -> bool:
        return self.weighting == "samples"


@dataclass(frozen=True)
class Robust(Aggregator, ABC):
    """It needs all updates at once."""

    def check(self, clients: int) -> None:
        require(clients >= 3, "aggregator", self.name, f"given at least 3 updates a round, not {clients}")

    def working_bytes(self, clients: int) -> int:
        """What a rank needs besides the updates."""
        return 0

    @abstractmethod
    def combine(self, blocks: Blocks, clients: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Median(Robust):
    """Of each coordinate; the mean of the middle two for an even count."""

    def combine(self, blocks: Blocks, clients: int) -> np.ndarray:
        return _middle(blocks, clients, (clients - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean(Robust):
    """Of each coordinate, without its floor(trim * K) smallest values and as many of the largest."""

    trim: float

    def __post_init__(self) -> None:
        require(0 <= self.trim < 0.5, "aggregator.trim", self.trim, "at least 0 and below 0.5")

    def check(self, clients: int) -> None:
        super().check(clients)
        trims = self._cut(clients) or not self.trim
        require(trims, "aggregator.trim", self.trim, f"large enough to trim one of the {clients} updates of a round")

    def combine(self, blocks: Blocks, clients: int) -> np.ndarray:
        return _middle(blocks, clients, self._cut(clients))

    def _cut(self, clients: int) -> int:
        return min(int(round(self.trim * clients, 6)), (clients - 1) // 2)


@dataclass(frozen=True)
class Krum(Robust):
    """A score is the sum of the squared distances to the K - f - 2 nearest others. The lowest `keep` are averaged."""

    byzantine: int | None
    """f. By default the most that K > 2f + 2 allows, which also bounds it in a round with fewer arrivals."""
    keep: int | None
    """By default K - f."""

    shared = ("byzantine",)

    def __post_init__(self) -> None:
        require((self.byzantine or 0) >= 0, "aggregator.byzantine", self.byzantine, "null or at least 0")
        require(self.keep is None or self.keep >= 1, "aggregator.keep", self.keep, "null or at least 1")

    def check(self, clients: int) -> None:
        super().check(clients)
        most, left = (clients - 3) // 2, clients - self._faulty(clients)
        why = f"for {clients} updates a round"
        require((self.byzantine or 0) <= most, "aggregator.byzantine", self.byzantine, f"at most {most} {why}")
        require((self.keep or 0) <= left, "aggregator.keep", self.keep, f"at most {left} {why}")

    def working_bytes(self, clients: int) -> int:
        return 4 * 8 * clients**2  # Four matrices of float64, at the least.

    def combine(self, blocks: Blocks, clients: int) -> np.ndarray:
        faulty = self._faulty(clients)
        distances = sum(blocks(_squared_distances), np.diag(np.full(clients, np.inf)))
        scores = np.sort(distances, 1)[:, : max(clients - faulty - 2, 0)].sum(1)
        chosen = np.sort(np.argsort(scores, kind="stable")[: clients - faulty][: self.keep])
        return np.concatenate(list(blocks(lambda block: _mean(block[chosen]))))

    def _faulty(self, clients: int) -> int:
        most = max((clients - 3) // 2, 0)
        return most if self.byzantine is None else min(self.byzantine, most)


def _middle(blocks: Blocks, clients: int, cut: int) -> np.ndarray:
    return np.concatenate(list(blocks(lambda block: _mean(np.sort(block, 0)[cut : clients - cut]))))


def _mean(rows: np.ndarray) -> np.ndarray:
    return rows.mean(0, np.float64).astype(np.float32)


def _squared_distances(block: np.ndarray) -> np.ndarray:
    """In float64, where the products of float32 numbers are exact. torch, unlike NumPy, keeps to `threads`."""
    rows = torch.from_numpy(block).double()
    products = (rows @ rows.T).numpy()
    return np.add.outer(products.diagonal(), products.diagonal()) - (products + products.T)


AGGREGATORS = {"mean": Averaging, "median": Median, "trimmed_mean": TrimmedMean, "krum": Krum, "multi_krum": Krum}
