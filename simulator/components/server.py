"""Server optimisers, which apply the aggregated update to the trainable parameters (Reddi et al., arXiv 2003.00295)."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from simulator.choices import Choice, Fraction, NotNegative, Range, option
from simulator.custom import CustomComponent, on_every_rank
from simulator.errors import ConfigError

Tensors = dict[str, Tensor]


class ServerOptimizer:
    """How the server applies the aggregated update to the trainable parameters. Every rank makes the same calls."""

    def init(self, parameters: Tensors) -> dict[str, Any]:
        """The optimiser's state before the first round, which is checkpointed."""
        return {}

    def step(self, update: Tensors, state: dict[str, Any], parameters: Tensors) -> tuple[Tensors, dict[str, Any]]:
        """What to add to each of the `parameters` that is in `update`, and the next state."""
        raise NotImplementedError


@dataclass(frozen=True)
class Server(Choice, ServerOptimizer):
    """Its step changes nothing in place.

    A parameter that is not in the update keeps its state, as one without a gradient does in `torch.optim`.
    """

    @property
    def is_plain(self) -> bool:
        """Whether it just adds the update."""
        return False


@option("server=sgd")
class Sgd(Server):
    """v <- momentum * v + update; w <- w + lr * v. With the defaults, w becomes the mean of the clients' weights."""

    lr: NotNegative
    momentum: Fraction

    @property
    def is_plain(self) -> bool:
        return self.lr == 1 and not self.momentum

    def init(self, parameters: Tensors) -> dict[str, Any]:
        return {"velocity": {name: torch.zeros_like(w) for name, w in parameters.items()}} if self.momentum else {}

    def step(self, update: Tensors, state: dict[str, Any], parameters: object = None) -> tuple[Tensors, dict[str, Any]]:
        if self.momentum:
            update = {name: u.add(state["velocity"][name], alpha=self.momentum) for name, u in update.items()}
            state = {"velocity": state["velocity"] | update}
        return update if self.lr == 1 else {name: self.lr * u for name, u in update.items()}, state


@dataclass(frozen=True)
class Adaptive(Server, ABC):
    """m <- beta1 * m + (1 - beta1) * update; w <- w + lr * m / (sqrt(v) + tau), where v starts at tau^2.

    With `bias_correction`, which the paper's algorithm lacks, v starts at 0 and the averages are corrected as in Adam.
    """

    lr: NotNegative
    beta1: Fraction
    tau: Annotated[float, Range(1e-18)]
    bias_correction: bool

    @abstractmethod
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor: ...

    def second_bias(self, steps: int) -> float:
        return 1.0

    def init(self, parameters: Tensors) -> dict[str, Any]:
        firsts = {"m": 0.0, "v": 0.0 if self.bias_correction else self.tau**2}
        moments = {key: {name: torch.full_like(w, v) for name, w in parameters.items()} for key, v in firsts.items()}
        return {"steps": 0, **moments}

    def step(self, update: Tensors, state: dict[str, Any], parameters: object = None) -> tuple[Tensors, dict[str, Any]]:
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


@option("server=adagrad")
class Adagrad(Adaptive):
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v + square


@option("server=adam")
class Adam(Adaptive):
    beta2: Fraction

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v.lerp(square, 1 - self.beta2)

    def second_bias(self, steps: int) -> float:
        return 1 - self.beta2**steps


@option("server=yogi")
class Yogi(Adam):
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * (v - square).sign()


@option("server=custom")
class CustomServer(CustomComponent, Server):
    """The user's optimiser gets copies, which it may change. The steps are counted, to seed its random draws."""

    group, base, required = "server", ServerOptimizer, ("step",)

    def init(self, parameters: Tensors) -> dict[str, Any]:
        state = self.call("init", self.key(0), copy.deepcopy(parameters))
        if not isinstance(state, dict):
            raise self.misfit("init", "a dictionary", state)
        return {"steps": 0, "own": state}

    def step(self, update: Tensors, state: dict[str, Any], parameters: Tensors) -> tuple[Tensors, dict[str, Any]]:
        if not update:
            return {}, state
        steps, device = state["steps"] + 1, next(iter(update.values())).device
        found = self.call("step", self.key(steps), *copy.deepcopy((update, state["own"], parameters)), device=device)
        with on_every_rank():
            if not (isinstance(found, tuple) and len(found) == 2 and all(isinstance(each, dict) for each in found)):
                raise self.misfit("step", "two dictionaries, the changes and the next state", found)
            if odd := sorted(found[0].keys() ^ update.keys(), key=str):
                raise ConfigError(f"{self.setting}: step must return a change for each name in the update: {odd[0]!r}")
            change = {name: self.tensor(f"step, for {name},", found[0][name], u.shape) for name, u in update.items()}
            change = {name: self.finite("step", each).to(device) for name, each in change.items()}
        return change, {"steps": steps, "own": found[1]}
