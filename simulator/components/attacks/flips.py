"""The plainest attacks: false labels, and a multiple of the true update."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from simulator.choices import option
from simulator.components.attacks.attack import ActiveAttack
from simulator.components.senders import Attackers
from simulator.data.federated import FederatedData
from simulator.errors import require


@option("attack=label_flip")
class LabelFlip(ActiveAttack):
    """They train on class C - 1 - y in place of y. Held-out labels stay true."""

    flips_labels = True

    def poisoned(self, data: FederatedData, attackers: np.ndarray) -> FederatedData:
        rows, y = data.rows[data.held_by(attackers)], data.y.copy()
        rows = rows[y[rows] >= 0]  # The others have no label.
        y[rows] = len(data.labels) - 1 - y[rows]
        return replace(data, y=y)


@option("attack=scale")
class ScaleUp(ActiveAttack):
    scale: float

    def alter(self, updates: Tensor, senders: Attackers) -> Tensor:
        return self.scale * updates


@option("attack=sign_flip")
class SignFlip(ScaleUp):
    def __post_init__(self) -> None:
        require(self.scale > 0, "attack.scale", self.scale, "above 0, since sign_flip turns the sign itself")

    def alter(self, updates: Tensor, senders: Attackers) -> Tensor:
        return -self.scale * updates
