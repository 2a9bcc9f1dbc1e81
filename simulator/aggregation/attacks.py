"""What a fixed share of the clients does to harm the model. They are the same in every round."""

from dataclasses import dataclass, replace

import numpy as np

from simulator.choices import Choice
from simulator.data.federated import FederatedData
from simulator.errors import require
from simulator.randomness import generator


@dataclass(frozen=True)
class Attack(Choice):
    """None."""

    shared = ("fraction",)

    @property
    def factor(self) -> float:
        """An attacker sends this many times its update."""
        return 1.0

    def attackers(self, data: FederatedData, seed: int) -> np.ndarray:
        return np.zeros(0, int)

    def poisoned(self, data: FederatedData, attackers: np.ndarray) -> FederatedData:
        return data


@dataclass(frozen=True)
class _Active(Attack):
    fraction: float

    def __post_init__(self) -> None:
        require(0 <= self.fraction <= 1, "attack.fraction", self.fraction, "from 0 to 1")

    def attackers(self, data: FederatedData, seed: int) -> np.ndarray:
        """A larger fraction adds to those of a smaller one."""
        count = round(self.fraction * data.population)
        expectation = f"0, or large enough for one of the {data.population} clients"
        require(count or not self.fraction, "attack.fraction", self.fraction, expectation)
        return data.among_seen(np.sort(generator(seed, "attackers").permutation(data.population)[:count]))


@dataclass(frozen=True)
class LabelFlip(_Active):
    """They train on class C - 1 - y in place of y. Held-out labels stay true."""

    def poisoned(self, data: FederatedData, attackers: np.ndarray) -> FederatedData:
        rows, y = data.rows[data.held_by(attackers)], data.y.copy()
        y[rows] = len(data.labels) - 1 - y[rows]
        return replace(data, y=y)


@dataclass(frozen=True)
class Scale(_Active):
    scale: float

    @property
    def factor(self) -> float:
        return self.scale


@dataclass(frozen=True)
class SignFlip(Scale):
    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.scale > 0, "attack.scale", self.scale, "above 0, since sign_flip turns the sign itself")

    @property
    def factor(self) -> float:
        return -self.scale


ATTACKS = {"none": Attack, "label_flip": LabelFlip, "sign_flip": SignFlip, "scale": Scale}
