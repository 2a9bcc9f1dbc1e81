"""Lists of calls to kernels, in the form that program.h gives, and running them."""

import array
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.kernels import library

AXES, OPERANDS, NUMBERS = 4, 8, 19


class NoKernel(Exception):
    """For an operator, or for its types or its layout."""


class Operand(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    slot: int = 0
    offset: int = 0
    """In bytes. Slot 0 begins at address 0, so an offset into it is an address."""

    def expanded(self, shape: Sequence[int]) -> "Operand":
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.stride, strict=True)]
        return self._replace(shape=tuple(shape), stride=(*[0] * (len(shape) - len(strides)), *strides))

    def permuted(self, order: Sequence[int]) -> "Operand":
        shape, stride = (tuple(numbers[axis] for axis in order) for numbers in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)


class Program:
    def __init__(self) -> None:
        self.length, self._words = 0, array.array("q")
        self._kept: list[Tensor] = []

    @property
    def address(self) -> int:
        return self._words.buffer_info()[0]

    def add(self, kernel: str, sizes: Sequence[int], operands: Sequence[Operand | None], *factors: float) -> None:
        """With up to three `factors`: alpha, beta and gamma."""
        words = [*sizes, *[0] * (NUMBERS - len(sizes)), len(operands)]
        for each in (*operands, *[None] * (OPERANDS - len(operands))):
            words += (each.slot, each.offset, *(*[0] * AXES, *each.stride)[-AXES:]) if each else [0] * (2 + AXES)
        self._words.frombytes(
            struct.pack(f"qddd{len(words)}q", library.address_of(kernel), *(*factors, 0, 0, 0)[:3], *words)
        )
        self.length += 1

    def memory(self, tensor: Tensor) -> int:
        """The address of a tensor, which then lasts as long as the program."""
        self._kept.append(tensor)
        return tensor.data_ptr()

    def number(self, value: float) -> Operand:
        return Operand((), (), offset=self.memory(torch.tensor(value, dtype=torch.float32)))


def run_steps(steps: np.ndarray, slots: np.ndarray) -> None:
    """Each is a contiguous table of int64, with a row for each `Step` or `Slot` of program.c."""
    library.call("run_steps", steps.ctypes.data, len(steps), slots.ctypes.data, len(slots))


def run_now(write: Callable[..., None], tensors: Sequence[Tensor | None], *settings: Any) -> None:
    """The one instruction that `write(program, *operands, *settings)` adds, whose operands must be in that order."""
    layouts = [tensor if tensor is None else (tensor.shape, tensor.stride()) for tensor in tensors]
    addresses = array.array("q", [0 if tensor is None else tensor.data_ptr() for tensor in tensors])
    library.call("run_one", _written(write, *layouts, settings=settings).address, addresses.buffer_info()[0])


@functools.lru_cache(maxsize=4096)
def _written(write: Callable[..., None], *layouts: Any, settings: tuple[Any, ...]) -> Program:
    write(program := Program(), *(layout and Operand(tuple(layout[0]), layout[1]) for layout in layouts), *settings)
    return program


def fill_uniform(rows: Tensor, seeds: np.ndarray) -> Tensor:
    """Contiguous rows of float32, with numbers from 0 up to 1 that depend on each row's uint64 seed alone."""
    seeds = np.ascontiguousarray(seeds)
    library.call("fill_uniform", rows.data_ptr(), seeds.ctypes.data, *rows.shape)
    return rows


def add_digits(digits: Tensor, numbers: Tensor, exponent: int, keeps_rest: bool) -> None:
    """An `OrderlessSum`'s conversion in one pass, with the same result. Both tensors are contiguous."""
    library.call("add_digits", digits.data_ptr(), numbers.data_ptr(), numbers.numel(), exponent, keeps_rest)
