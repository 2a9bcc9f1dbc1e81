"""PFLlib's Dirichlet split (arXiv 2312.04992), draw for draw, so that scores compare with its leaderboard.

Its rule is that of `partition.capped`. It draws from NumPy's legacy generator, whose seed is 1 there.
"""

from typing import Annotated

import numpy as np

from simulator.choices import Count, Range, option
from simulator.data.partitions.partition import LARGEST_ALPHA, MOST_SHARES, Drawn, rows_by_label
from simulator.errors import ConfigError

MOST_DRAWS = 200


@option("partition=pfllib")
class PflLib(Drawn):
    alpha: Annotated[float, Range(above=0, most=LARGEST_ALPHA)]
    min_size: Count

    by_label = True

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._check_enough(len(labels), self.min_size, f"partition.min_size={self.min_size}")
        legacy = np.random.RandomState((rng.integers(2**32) if self.seed is None else self.seed) % 2**32)
        by_class = rows_by_label(labels).values()
        for _ in range(min(MOST_DRAWS, MOST_SHARES // 100 // (len(by_class) * self.clients))):
            owners, sizes = np.empty(len(labels), np.int64), np.zeros(self.clients, np.int64)
            for rows in by_class:
                order = legacy.permutation(rows)
                shares = legacy.dirichlet(np.full(self.clients, self.alpha)) * (sizes * self.clients < len(labels))
                if not shares.sum() > 0:
                    break
                ends = (np.cumsum(shares / shares.sum()) * len(rows)).astype(np.int64)[:-1]
                sizes += (taken := np.diff(ends, prepend=0, append=len(rows)))
                owners[order] = np.arange(self.clients).repeat(taken)
            if sizes.min() >= self.min_size and sizes.sum() == len(labels):
                return owners
        raise ConfigError(
            f"partition=pfllib: found no draw that gives each client {self.min_size} samples. "
            "Lower partition.clients or partition.min_size, or try partition=dirichlet"
        )
