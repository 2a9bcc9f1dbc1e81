"""What a component knows of the clients whose updates it changes. It is called for one pack at a time, on one rank."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simulator import randomness


@dataclass(frozen=True)
class Senders:
    round: int
    clients: np.ndarray
    shapes: dict[str, torch.Size]
    """Of the parameters, in the order in which they make up an update's d numbers."""
    _seed: int
    _purpose: str

    @functools.cached_property
    def generators(self) -> list[np.random.Generator]:
        """One for each client, which depends on the run's seed, the group, the round and the client alone."""
        return [randomness.generator(self._seed, self._purpose, self.round, k) for k in self.clients.tolist()]


@dataclass(frozen=True)
class Attackers(Senders):
    attackers: int
    """How many there are in the whole cohort."""


@dataclass(frozen=True)
class Compressors(Senders):
    state: "OwnState"


class OwnState:
    """A pack's state, under names that no algorithm's can meet."""

    def __init__(self, state: Any, group: str) -> None:
        self._state, self._group = state, group

    def get(self, name: str, default: Any) -> Any:
        return self._state.get(f"{self._group}:{name}", default)

    def set(self, name: str, value: Any) -> None:
        self._state.set(f"{self._group}:{name}", value)
