"""FLTrust: Cao et al., arXiv 2012.13995.

The server trains on its own samples. Each update is scaled to the length of the server's, and weighted by its cosine
with that, or 0 if the cosine is negative. If nobody is trusted, the model stays as it is.

The server's length sets the pace, so by default it takes as many steps as the cohort's median client.
"""

from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Range, option
from simulator.components.rules.aggregator import Robust
from simulator.components.updates import Updates
from simulator.custom import Context


@option("aggregator=fltrust")
class FlTrust(Robust):
    steps: Annotated[int, Range(1, 10**7)] | None

    fewest, needs_server_data = 1, True

    def combine(self, updates: Updates, context: Context) -> Tensor:
        root = updates.server_update(self.steps or max(round(np.median(updates.steps)), 1))
        norms = updates.norms().clamp(min=1e-100)
        trust = (updates.dot(root) / norms).clamp(min=0)  # The cosines, but for a common factor.
        context.metrics["train/trusted"] = int(trust.count_nonzero())
        if not trust.any():
            return torch.zeros(updates.width)
        return updates.weighted_sum(trust / trust.sum() * root.double().norm() / norms)
