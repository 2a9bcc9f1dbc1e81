"""`max_pool2d(conv2d(x), 2)` and its gradients for K clients with weights of their own, as operators on convolution.c.

x is [K, B, C, H, W], the weight [K, F, C, h, w] and the bias [K, F], all in float32. Pictures come out channels-last.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from simulator.kernels.program import Operand, Program, run_now
from simulator.record.batching import OfStacks

# Past this many weights, eight filters no longer fit the fastest cache, and torch's own kernels catch up.
LARGEST_FILTER = 1024
_LARGEST_PICTURE = 2**24  # Places in it are 32-bit numbers.

Pair = Sequence[int]


def _pooled(x: Sequence[int], weight: Sequence[int], stride: Pair, padding: Pair) -> list[int]:
    """The height and width of the result."""
    sides = zip(x[-2:], weight[-2:], stride, padding, strict=True)
    return [((side + 2 * margin - size) // step + 1) // 2 for side, size, step, margin in sides]


def suits(x: Sequence[int], weight: Sequence[int], stride: Pair, padding: Pair) -> bool:
    """For one client's shapes."""
    picture = x[1] * (x[2] + 2 * padding[0]) * (x[3] + 2 * padding[1])
    is_small = math.prod(weight[1:]) <= LARGEST_FILTER and picture <= _LARGEST_PICTURE
    return is_small and min(*x, *weight, *_pooled(x, weight, stride, padding)) > 0


def _laid_out_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Pair) -> Any:
    operands = x, weight.contiguous(), bias if bias is None else bias.contiguous()
    return torch.ops.fedstack.convolve_and_pool.default(*operands, *geometry)


def _laid_out_backward(gradient: Tensor, x: Tensor, weight: Tensor, winners: Tensor, *settings: Any) -> Any:
    gradient, winners = (each.movedim(2, 4).contiguous().movedim(4, 2) for each in (gradient, winners))
    return torch.ops.fedstack.convolve_and_pool_backward.default(gradient, x, weight.contiguous(), winners, *settings)


FORWARD = OfStacks("convolve_and_pool", _laid_out_forward)
BACKWARD = OfStacks("convolve_and_pool_backward", _laid_out_backward)


def _sizes(x: Operand, weight: Operand, stride: Pair, padding: Pair) -> list[int]:
    filters = weight.shape[1], *weight.shape[3:], *stride, *padding
    return [*x.shape, *x.stride, *filters, *_pooled(x.shape, weight.shape, stride, padding)]


def write_forward(
    program: Program, pooled: Operand, winners: Operand, x: Operand, weight: Operand, bias: Any, *geometry: Pair
) -> None:
    program.add("convolve_and_pool", _sizes(x, weight, *geometry), (pooled, winners, x, weight, bias))


def write_backward(program: Program, *given: Any) -> None:
    """The three results, and then the operator's arguments."""
    program.add("convolve_and_pool_backward", _sizes(given[4], given[5], given[7], given[8]), given[:7])


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:2], weight.shape[1], *_pooled(x.shape, weight.shape, stride, padding)
    results = _channels_last(shape, torch.float32), _channels_last(shape, torch.uint8)
    run_now(write_forward, (*results, x, weight, bias), tuple(stride), tuple(padding))
    return results


def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, winners: Tensor, stride: Pair, padding: Pair, of_x: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    results = (
        x.new_empty(weight.shape),
        x.new_empty(weight.shape[:2]),
        _channels_last(x.shape, x.dtype) if of_x else None,
    )
    run_now(write_backward, (*results, gradient, x, weight, winners), tuple(stride), tuple(padding))
    return results


def _channels_last(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor [K, B, C, H, W], with room after it for one of the widest vectors."""
    _, samples, channels, height, width = shape
    picture = channels * height * width
    memory = torch.empty(shape[0] * samples * picture + 16, dtype=dtype)
    return memory.set_(memory.untyped_storage(), 0, shape, (samples * picture, picture, 1, width * channels, channels))


# They are registered with torch, so that a step's record sees them.
_operators = torch.library.Library("fedstack", "DEF")
_operators.define(
    "convolve_and_pool(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding) -> (Tensor, Tensor)"
)
_operators.define(
    "convolve_and_pool_backward(Tensor gradient, Tensor x, Tensor weight, Tensor winners, int[] stride, int[] padding, "
    "bool of_x) -> (Tensor, Tensor, Tensor?)"
)
_operators.impl("convolve_and_pool", _forward, "CPU")
_operators.impl("convolve_and_pool_backward", _backward, "CPU")
