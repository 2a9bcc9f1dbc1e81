"""The public class of an attack, and what its choices have in common: who the attackers are."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor

from simulator.choices import Choice, Share, option
from simulator.components.senders import Attackers
from simulator.components.updates import Updates
from simulator.custom import Context, overrides
from simulator.data.federated import FederatedData
from simulator.errors import require
from simulator.randomness import generator


@dataclass(frozen=True)
class AttackSetup:
    """What an attack is up against."""

    clients: int
    """The updates of a usual round."""
    attackers: int
    """How many of them are false."""
    classes: int
    """0 if the task has none."""
    white: Tensor
    """A sample, as the model gets it, whose features all have the data's largest value."""
    channels_last: bool
    """Whether samples are pictures of shape (height, width, channels)."""
    warn: Callable[[str], None]


class Attack:
    """What the attackers do. Define any of `poison`, `alter` and `forge`, which act in that order."""

    poisoned_share = 1.0
    """Of each of an attacker's batches."""

    def check(self, setup: AttackSetup) -> None:
        """At start-up: raise ConfigError if the attack can't work."""

    def acts_in(self, round: int) -> bool:
        """In other rounds the attackers are honest."""
        return True

    def poison(self, x: Tensor, y: Tensor, setup: AttackSetup) -> tuple[Tensor, Tensor]:
        """What to train on in place of each sample [B, ...] and its label, after scaling and augmentation."""
        return x, y

    def alter(self, updates: Tensor, senders: Attackers) -> Tensor:
        """What some attackers send in place of their own updates [k, d], knowing of no others."""
        return updates

    def forge(self, honest: Updates, own: Updates, context: Context) -> Tensor:
        """What the round's f attackers send, [f, d] or one [d] for all, once they have seen all updates."""
        return own.matrix()

    def uses(self, method: str) -> bool:
        """Whether `poison`, `alter` or `forge` is to be called. By default it is if it has been defined."""
        return overrides(self, Attack, method)


@option("attack=none")
class AttackChoice(Choice, Attack):
    """None."""

    shared = ("fraction", "outsiders")
    flips_labels: ClassVar[bool] = False
    """Whether it changes the data once, in `poisoned`."""

    @property
    def falsifies(self) -> bool:
        """Whether the updates are changed after training."""
        return self.uses("alter") or self.uses("forge")

    def joining(self, data: FederatedData, seed: int) -> FederatedData:
        """The data with any attackers who are not among its clients yet."""
        return data

    def attackers(self, data: FederatedData, seed: int) -> np.ndarray:
        return np.zeros(0, int)

    def poisoned(self, data: FederatedData, attackers: np.ndarray) -> FederatedData:
        return data


@dataclass(frozen=True)
class ActiveAttack(AttackChoice):
    fraction: Share
    outsiders: bool = field(default=False, kw_only=True)
    """Whether the attackers are further clients, so that the honest ones still hold all the data."""

    def joining(self, data: FederatedData, seed: int) -> FederatedData:
        if not self.outsiders:
            return data
        require(self.fraction <= 0.9, "attack.fraction", self.fraction, "at most 0.9 with attack.outsiders=true")
        count, rng = round(self.fraction / (1 - self.fraction) * data.population), generator(seed, "outsiders")
        size = max(len(data.seen_rows) // data.population, 1)
        return data.with_more_clients([np.sort(rng.choice(data.seen_rows, size, False)) for _ in range(count)])

    def attackers(self, data: FederatedData, seed: int) -> np.ndarray:
        """A larger fraction adds to those of a smaller one."""
        count = round(self.fraction * data.population)
        expectation = f"0, or large enough for one of the {data.population} clients"
        require(count or not self.fraction, "attack.fraction", self.fraction, expectation)
        if self.outsiders:
            return np.arange(data.clients - count, data.clients)
        return data.among_seen(np.sort(generator(seed, "attackers").permutation(data.population)[:count]))
