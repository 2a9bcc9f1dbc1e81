"""Mimic: Karimireddy, He and Jaggi, arXiv 2006.09365. All send a copy of one honest client's update.

As in the authors' code, it is the one that lies farthest along the main direction in which the honest updates spread.
That direction is found once, by a step of power iteration from a random one.

Departure: in a round without that client, they choose another.
"""

import numpy as np
import torch
from torch import Tensor

from simulator.choices import option
from simulator.components.attacks.attack import ActiveAttack
from simulator.components.updates import Updates
from simulator.custom import Context


@option("attack=mimic")
class Mimic(ActiveAttack):
    def forge(self, honest: Updates, own: Updates, context: Context) -> Tensor:
        if context.state.get("copied", -1) not in honest.clients:
            along = honest.dot(torch.from_numpy(context.rng.standard_normal(honest.width)))
            direction = honest.weighted_sum(along - along.mean())  # Weights that add up to 0 centre the updates.
            context.state["copied"] = int(honest.clients[int(honest.dot(direction).argmax())])
        return honest[np.flatnonzero(honest.clients == context.state["copied"])[:1]].mean()
