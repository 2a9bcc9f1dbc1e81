"""Server optimisers, which apply the aggregated update to the trainable parameters (Reddi et al., arXiv 2003.00295)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simulator.choices import Choice
from simulator.errors import require


@dataclass(frozen=True)
class Server(Choice, ABC):
    @abstractmethod
    def init(self, parameters: dict[str, Tensor]) -> dict[str, Any]:
        """The optimiser's state before the first round."""

    @abstractmethod
    def step(self, update: dict[str, Tensor], state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """What to add to each parameter, and the next state. Nothing is changed in place."""


@dataclass(frozen=True)
class Sgd(Server):
    """v <- momentum * v + update; w <- w + lr * v. With the defaults, w becomes the mean of the clients' weights."""

    lr: float
    momentum: float

    def __post_init__(self) -> None:
        require(self.lr >= 0, "server.lr", self.lr, "at least 0")
        require(0 <= self.momentum < 1, "server.momentum", self.momentum, "at least 0 and below 1")

    def init(self, parameters: dict[str, Tensor]) -> dict[str, Any]:
        return {"velocity": {name: torch.zeros_like(w) for name, w in parameters.items()}} if self.momentum else {}

    def step(self, update: dict[str, Tensor], state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if self.momentum:
            update = {name: u.add(state["velocity"][name], alpha=self.momentum) for name, u in update.items()}
            state = {"velocity": update}
        return update if self.lr == 1 else {name: self.lr * u for name, u in update.items()}, state


SERVERS = {"sgd": Sgd}
