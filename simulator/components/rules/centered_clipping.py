"""Centred clipping: Karimireddy et al., arXiv 2012.10333.

v starts at the last round's result, at first 0. An iteration adds to it the mean of the differences update - v, each
cut to a length of at most `radius`.

Departure: the radius `auto` is the median of their lengths, since no one number suits every model and learning rate.
"""

from typing import Annotated, Literal

import torch
from torch import Tensor

from simulator.choices import Positive, Range, option
from simulator.components.rules.aggregator import Robust
from simulator.components.updates import Updates
from simulator.custom import Context


@option("aggregator=centered_clipping")
class CenteredClipping(Robust):
    radius: Positive | Literal["auto"]
    iterations: Annotated[int, Range(1, 10_000)]

    fewest = 1

    def combine(self, updates: Updates, context: Context) -> Tensor:
        # An algorithm may send other layers in other rounds, so each layer has its own last result.
        sizes = {name: shape.numel() for name, shape in updates.shapes.items()}
        center = torch.cat([context.state.get(name, torch.zeros(size)) for name, size in sizes.items()])
        for _ in range(self.iterations):
            lengths = updates.norms(center)
            radius = float(lengths.median()) if self.radius == "auto" else self.radius
            shares = torch.where(lengths > radius, radius / lengths, 1) / len(updates)
            center = updates.weighted_sum(shares) + (1 - float(shares.sum())) * center
        context.state.update(zip(sizes, center.clone().split(list(sizes.values())), strict=True))
        return center
