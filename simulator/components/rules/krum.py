"""Krum and multi-Krum: Blanchard et al., arXiv 1703.02757."""

import numpy as np
from torch import Tensor

from simulator.choices import Count, Whole, option
from simulator.components.rules.aggregator import Robust
from simulator.components.updates import Updates
from simulator.custom import Context
from simulator.errors import require


@option("aggregator=krum,multi_krum")
class Krum(Robust):
    """A score is the sum of the squared distances to the K - f - 2 nearest others. The lowest `keep` are averaged."""

    byzantine: Whole | None
    """f. By default the most that K > 2f + 2 allows, which also bounds it in a round with fewer arrivals."""
    keep: Count | None
    """By default K - f."""

    compares_pairs = True

    def check(self, clients: int) -> None:
        most, left = (clients - 3) // 2, clients - self._faulty(clients)
        why = f"for {clients} updates a round"
        require((self.byzantine or 0) <= most, "aggregator.byzantine", self.byzantine, f"at most {most} {why}")
        require((self.keep or 0) <= left, "aggregator.keep", self.keep, f"at most {left} {why}")

    def combine(self, updates: Updates, context: Context) -> Tensor:
        honest = len(updates) - self._faulty(len(updates))
        distances = updates.squared_distances().fill_diagonal_(np.inf).numpy()
        scores = np.sort(distances, 1)[:, : max(honest - 2, 0)].sum(1)
        return updates[np.sort(np.argsort(scores, kind="stable")[:honest][: self.keep])].mean()

    def _faulty(self, clients: int) -> int:
        most = max((clients - 3) // 2, 0)
        return most if self.byzantine is None else min(self.byzantine, most)
