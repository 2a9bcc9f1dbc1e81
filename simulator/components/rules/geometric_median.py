"""The geometric median, by smoothed Weiszfeld iterations: Pillutla et al., arXiv 1912.13445.

An iteration makes v the mean of the updates, each weighted by 1 / max(floor, |v - update|). It ends once the
directions from v to the updates cancel.

Departures: v starts at each coordinate's median, which outliers of any size can't carry away. The floor is `smoothing`
times the median distance from there, so that no scale is special. Clients weigh alike, since an attacker could claim
any number of samples.
"""

from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Range, option
from simulator.components.rules.aggregator import Robust
from simulator.components.updates import Updates
from simulator.custom import Context

TOLERANCE = 1e-6  # For the length of the mean of the directions.
ROUNDING = torch.finfo(torch.float32).eps


@option("aggregator=geometric_median")
class GeometricMedian(Robust):
    iterations: Annotated[int, Range(1, 10_000)]
    """At most."""
    smoothing: Annotated[float, Range(1e-30)]

    def combine(self, updates: Updates, context: Context) -> Tensor:
        median = updates.by_coordinate(_median)
        distances = updates.norms(median)
        if not (floor := self.smoothing * float(distances.median())):
            return median  # Half of the updates are this very point.
        for _ in range(self.iterations):
            weights = 1 / distances.clamp(min=floor)
            before, median = median, updates.weighted_sum(weights / weights.sum())
            step = (median.double() - before).norm()
            if step * weights.mean() <= TOLERANCE or step <= ROUNDING * median.double().norm():
                break
            distances = updates.norms(median)
        return median


def _median(block: Tensor) -> Tensor:
    middle = np.sort(block.numpy(), 0)[(len(block) - 1) // 2 : len(block) // 2 + 1]
    return torch.from_numpy(middle.mean(0, np.float64)).float()
