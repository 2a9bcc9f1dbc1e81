"""Bulyan: El Mhamdi et al., arXiv 1802.07927.

Krum's winner among the updates that remain is chosen, and the rest are scored again, until there are K - 2f. The
result is each coordinate's mean over the K - 4f chosen values that are nearest to their median.

The paper leaves the last choices open. Among r updates, a score counts max(1, r - f - 2) others.
"""

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Whole, option
from simulator.components.rules.aggregator import Robust
from simulator.components.updates import Updates
from simulator.custom import Context
from simulator.errors import require


@option("aggregator=bulyan")
class Bulyan(Robust):
    byzantine: Whole | None
    """f. By default the most that K >= 4f + 3 allows, which also bounds it in a round with fewer arrivals."""

    compares_pairs = True

    def check(self, clients: int) -> None:
        most, why = (clients - 3) // 4, f"for {clients} updates a round"
        require((self.byzantine or 0) <= most, "aggregator.byzantine", self.byzantine, f"at most {most} {why}")
        why = f"given at least 7 updates a round, not {clients}, to withstand one false one"
        require(most or self.byzantine == 0, "aggregator", "bulyan", why)

    def combine(self, updates: Updates, context: Context) -> Tensor:
        most = max((len(updates) - 3) // 4, 0)
        faulty = most if self.byzantine is None else min(self.byzantine, most)

        def around_median(block: Tensor) -> Tensor:
            values = block.double().numpy()
            nearest = np.argsort(abs(values - np.median(values, 0)), 0, kind="stable")[: len(updates) - 4 * faulty]
            return torch.from_numpy(np.take_along_axis(values, nearest, 0).mean(0)).float()

        return updates[_chosen(updates.squared_distances(), faulty)].by_coordinate(around_median)


def _chosen(squared_distances: Tensor, faulty: int) -> np.ndarray:
    """A mask. Each row is sorted once, and a winner is struck from all of them. Ties go to the lower id."""
    distances, others = (t.numpy() for t in squared_distances.fill_diagonal_(np.inf).sort(dim=1, stable=True))
    chosen = np.zeros(len(distances), bool)
    for left in range(len(distances), 2 * faulty, -1):
        winner = np.flatnonzero(~chosen)[row := distances[:, : max(left - faulty - 2, 1)].sum(1).argmin()]
        chosen[winner], stays = True, others != winner
        stays[row] = False
        distances, others = (each[stays].reshape(left - 1, left - 1) for each in (distances, others))
    return chosen
