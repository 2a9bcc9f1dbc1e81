"""The median and the trimmed mean of each coordinate: Yin et al., arXiv 1803.01498."""

from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Range, option
from simulator.components.rules.aggregator import Robust
from simulator.components.updates import Updates, mean_of
from simulator.custom import Context
from simulator.errors import require


@option("aggregator=median")
class Median(Robust):
    """The mean of the middle two for an even count."""

    def combine(self, updates: Updates, context: Context) -> Tensor:
        return _middle(updates, (len(updates) - 1) // 2)


@option("aggregator=trimmed_mean")
class TrimmedMean(Robust):
    """Without a coordinate's floor(trim * K) smallest values and as many of the largest."""

    trim: Annotated[float, Range(0, below=0.5)]

    def check(self, clients: int) -> None:
        trims = self._cut(clients) or not self.trim
        require(trims, "aggregator.trim", self.trim, f"large enough to trim one of the {clients} updates of a round")

    def combine(self, updates: Updates, context: Context) -> Tensor:
        return _middle(updates, self._cut(len(updates)))

    def _cut(self, clients: int) -> int:
        return min(int(round(self.trim * clients, 6)), (clients - 1) // 2)


def _middle(updates: Updates, cut: int) -> Tensor:
    kept = slice(cut, len(updates) - cut)
    return updates.by_coordinate(lambda block: mean_of(torch.from_numpy(np.sort(block.numpy(), 0)[kept])))
