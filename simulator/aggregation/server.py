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
        """What to add to each parameter, and the next state. Nothing is changed in place.

        A parameter that is not in `update` keeps its state, as one without a gradient does in `torch.optim`.
        """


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
            state = {"velocity": state["velocity"] | update}
        return update if self.lr == 1 else {name: self.lr * u for name, u in update.items()}, state


@dataclass(frozen=True)
class Adaptive(Server):
    """m <- beta1 * m + (1 - beta1) * update; w <- w + lr * m / (sqrt(v) + tau), where v starts at tau^2.

    With `bias_correction`, which the paper's algorithm lacks, v starts at 0 and the averages are corrected as in Adam.
    """

    lr: float
    beta1: float
    tau: float
    bias_correction: bool

    def __post_init__(self) -> None:
        require(self.lr >= 0, "server.lr", self.lr, "at least 0")
        require(self.tau >= 1e-18, "server.tau", self.tau, "above 0")
        for key in vars(self).keys() & {"beta1", "beta2"}:
            require(0 <= getattr(self, key) < 1, f"server.{key}", getattr(self, key), "at least 0 and below 1")

    @abstractmethod
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor: ...

    def second_bias(self, steps: int) -> float:
        return 1.0

    def init(self, parameters: dict[str, Tensor]) -> dict[str, Any]:
        firsts = {"m": 0.0, "v": 0.0 if self.bias_correction else self.tau**2}
        moments = {key: {name: torch.full_like(w, v) for name, w in parameters.items()} for key, v in firsts.items()}
        return {"steps": 0, **moments}

    def step(self, update: dict[str, Tensor], state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        steps = state["steps"] + 1
        m = {name: state["m"][name].lerp(u, 1 - self.beta1) for name, u in update.items()}
        v = {name: self.second_moment(state["v"][name], u.square()) for name, u in update.items()}
        missed, change = state.get("missed", {}), {}
        for name in m:
            own = steps - missed.get(name, 0)
            first, second = (1 - self.beta1**own, self.second_bias(own)) if self.bias_correction else (1, 1)
            # A v that has overflowed would freeze its weight unnoticed. Adding 0 * v turns that into a divergence.
            change[name] = self.lr / first * m[name] / ((v[name] / second).sqrt() + self.tau) + 0 * v[name]
        missed = missed | {name: missed.get(name, 0) + 1 for name in state["m"] if name not in m}
        return change, {"steps": steps, "m": state["m"] | m, "v": state["v"] | v} | (
            {"missed": missed} if missed else {}
        )


@dataclass(frozen=True)
class Adagrad(Adaptive):
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v + square


@dataclass(frozen=True)
class Adam(Adaptive):
    beta2: float

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v.lerp(square, 1 - self.beta2)

    def second_bias(self, steps: int) -> float:
        return 1 - self.beta2**steps


@dataclass(frozen=True)
class Yogi(Adam):
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * (v - square).sign()


SERVERS = {"sgd": Sgd, "adam": Adam, "yogi": Yogi, "adagrad": Adagrad}
