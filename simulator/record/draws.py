"""Torch's random operators as functions of uniform numbers, so that a record draws nothing itself.

A replay is handed fresh uniform numbers. The audit hands the same ones to a replay and to the module.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from simulator.record.graph import named
from simulator.torch_internals import OperatorMode, without_function_modes

HALF_A_STEP = 2.0**-25  # Uniform numbers are multiples of twice this, from 0 up to 1.


class NotRecordable(Exception):
    """Why no record can stand for a function."""


def _bernoulli(u: Tensor, chance: float | Tensor) -> Tensor:
    return (chance - u).ceil()


def _normal(u: Tensor, mean: float | Tensor = 0.0, std: float | Tensor = 1.0) -> Tensor:
    return (2 * u - 1 + 2 * HALF_A_STEP).erfinv() * (math.sqrt(2) * std) + mean


def _whole(u: Tensor, low: int, high: int) -> Tensor:
    if high - low > 2**16:
        raise NotRecordable("it draws whole numbers from a wide range")
    return (u * (high - low)).long().clamp(max=high - low - 1) + low


# By operator: a function of the uniform numbers and the named arguments.
FROM_UNIFORM: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "rand": lambda u, given: u,
    "uniform": lambda u, given: u * (given["to"] - given["from"]) + given["from"],
    "randn": lambda u, given: _normal(u),
    "normal": lambda u, given: _normal(u, given["mean"], given["std"]),
    "bernoulli": lambda u, given: _bernoulli(u, given.get("p", given["self"])),
    "native_dropout": lambda u, given: _bernoulli(u, 1 - given["p"]),
    "exponential": lambda u, given: -(1 - HALF_A_STEP * 2 - u).clamp(min=HALF_A_STEP).log() / given["lambd"],
    "randint": lambda u, given: _whole(u, given.get("low", 0), given["high"]),
    "randperm": lambda u, given: u.argsort(),
}


class Drawing(OperatorMode):
    """In this block, every random operator takes its numbers from `uniform`."""

    def __init__(self, constant: float = 0.0) -> None:
        super().__init__()
        self._constant = constant

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return torch.full(shape, self._constant, device=device)

    def perform(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator that draws nothing."""
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            if torch.Tag.nondeterministic_seeded in operator.tags:
                given = named(operator, args, kwargs or {})
                if given.get("dropout_p", 1) and given.get("train", given.get("training")) is not False:
                    return self._drawn(operator, given)
            return self.perform(operator, args, kwargs or {})

    def _drawn(self, operator: Any, given: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        kind = name.removesuffix("_").removesuffix("_like")
        if given.get("generator") is not None:
            raise NotRecordable("it draws from a generator of its own")
        if kind not in FROM_UNIFORM or "out" in given:
            raise NotRecordable(f"it draws random numbers by {name}")
        if tensors := [each for each in given.values() if isinstance(each, Tensor)]:
            shape, like = list(map(max, zip(*_aligned(tensors), strict=True))), tensors[0]
            dtype, device = given.get("dtype") or like.dtype, given.get("device") or like.device
        else:
            shape, dtype = given["size"] if "size" in given else [given["n"]], given["dtype"]
            device = given["device"] or torch.device("cpu")
            dtype = {4: torch.int64, None: torch.float32}.get(dtype, dtype)  # A schema gives a type by its number.
        u = self.uniform(shape, device)
        with self:
            drawn = FROM_UNIFORM[kind](u, given)
            if kind == "native_dropout":
                return (like * drawn * (given["p"] < 1 and 1 / (1 - given["p"]))).to(dtype), drawn.bool()
            if kind == "rand" and dtype.itemsize < 4:
                drawn = drawn.clamp(max=1 - torch.finfo(dtype).eps)  # Or it might round to 1.
            return like.copy_(drawn) if name.endswith("_") else drawn.to(dtype).clone()


def _aligned(tensors: list[Tensor]) -> list[list[int]]:
    """Their shapes, with equally many axes."""
    axes = max(tensor.dim() for tensor in tensors)
    return [[1] * (axes - tensor.dim()) + list(tensor.shape) for tensor in tensors]
