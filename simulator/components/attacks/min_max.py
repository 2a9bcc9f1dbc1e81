"""Min-Max: Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021.

All send mean - gamma * direction, with the largest gamma that leaves this no further from any honest update than the
furthest two of them are from each other.

Departure: gamma is the least of K quadratics' roots, where the authors search for it.
"""

from typing import Literal

from torch import Tensor

from simulator.choices import option
from simulator.components.attacks.attack import ActiveAttack
from simulator.components.updates import Updates
from simulator.custom import Context


@option("attack=min_max")
class MinMax(ActiveAttack):
    direction: Literal["std", "mean", "sign"]

    def forge(self, honest: Updates, own: Updates, context: Context) -> Tensor:
        mean = honest.mean().double()
        direction = honest.std() if self.direction == "std" else mean if self.direction == "mean" else mean.sign()
        if not direction.any():
            return mean
        unit = direction / direction.double().norm().reshape(1)
        along = mean @ unit - honest.dot(unit)
        room = honest.squared_distances().max() - honest.norms(mean).square()
        return mean - (along + (along.square() + room.clamp(min=0)).sqrt()).min() * unit
