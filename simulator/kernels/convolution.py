"""`conv2d`, alone or with `max_pool2d(..., 2)`, for K clients with weights of their own, as operators on convolution.c.

x is [K, B, C, H, W], the weight [K, F, C, h, w] and the bias [K, F], all in float32. Pictures come out channels-last.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from simulator.kernels.program import Operand, Program, run_now
from simulator.record.batching import OfStacks

# Past this many weights, eight filters no longer fit the fastest cache, and torch's own kernels catch up.
LARGEST_FILTER = 1024
# Without pooling, they catch up once a layer's weights outgrow the second cache.
LARGEST_LAYER = 2**18
_LARGEST_PICTURE = 2**22  # Places in several of them are 32-bit numbers.

Pair = Sequence[int]


def _sides(x: Sequence[int], weight: Sequence[int], stride: Pair, padding: Pair, pools: bool) -> list[int]:
    """The height and width of the result."""
    sides = zip(x[-2:], weight[-2:], stride, padding, strict=True)
    return [((side + 2 * margin - size) // step + 1) >> pools for side, size, step, margin in sides]


def suits(x: Sequence[int], weight: Sequence[int], stride: Pair, padding: Pair, pools: bool = True) -> bool:
    """For one client's shapes."""
    picture = max(x[1], weight[0]) * (x[2] + 2 * padding[0]) * (x[3] + 2 * padding[1])
    is_small = math.prod(weight[1:]) <= LARGEST_FILTER if pools else math.prod(weight) <= LARGEST_LAYER
    return is_small and picture <= _LARGEST_PICTURE and min(*x, *weight, *_sides(x, weight, stride, padding, pools)) > 0


def _laid_out_forward(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Pair) -> Any:
    operands = x, weight.contiguous(), bias if bias is None else bias.contiguous()
    return getattr(torch.ops.fedstack, name).default(*operands, *geometry)


def _laid_out_backward(name: str, gradient: Tensor, x: Tensor, weight: Tensor, winners: Any, *settings: Any) -> Any:
    found = [each if each is None else each.movedim(2, 4).contiguous().movedim(4, 2) for each in (gradient, winners)]
    return getattr(torch.ops.fedstack, name).default(found[0], x, weight.contiguous(), found[1], *settings)


NAMES = {True: "convolve_and_pool", False: "convolve"}
FORWARD = {pools: OfStacks(name, functools.partial(_laid_out_forward, name)) for pools, name in NAMES.items()}
BACKWARD = {
    pools: OfStacks(f"{name}_backward", functools.partial(_laid_out_backward, f"{name}_backward"))
    for pools, name in NAMES.items()
}


def _sizes(x: Operand, weight: Operand, stride: Pair, padding: Pair, pools: bool) -> list[int]:
    filters = weight.shape[1], *weight.shape[3:], *stride, *padding
    return [*x.shape, *x.stride, *filters, *_sides(x.shape, weight.shape, stride, padding, pools)]


def _suits_winograd(x: Operand, weight: Operand, bias: Operand | None, stride: Pair) -> bool:
    """Its rounding leaves no 0 exact. That matters to a ReLU right after it, so only layers without a bias take it."""
    fills_vectors = x.stride[2] == 1 and weight.shape[1] % 16 == weight.shape[2] % 16 == 0
    return bias is None and fills_vectors and (*weight.shape[3:], *stride) == (3, 3, 1, 1) and min(x.shape[3:]) > 4


def write_forward(program: Program, *given: Any) -> None:
    """The result, any winners, and then the operator's arguments."""
    *operands, stride, padding = given
    pools = len(operands) == 5
    is_tiled = not pools and _suits_winograd(operands[1], operands[2], operands[3], stride)
    program.add(
        "winograd" if is_tiled else NAMES[pools], _sizes(operands[-3], operands[-2], stride, padding, pools), operands
    )


def write_backward(program: Program, *given: Any) -> None:
    """The three results, and then the operator's arguments."""
    pools = given[6] is not None
    name = "winograd" if not pools and _suits_winograd(given[4], given[5], given[1], given[7]) else NAMES[pools]
    program.add(f"{name}_backward", _sizes(given[4], given[5], given[7], given[8], pools), given[:7])


def _forward(pools: bool, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Any:
    shape = *x.shape[:2], weight.shape[1], *_sides(x.shape, weight.shape, stride, padding, pools)
    results = tuple(_channels_last(shape, dtype) for dtype in (torch.float32, torch.uint8)[: 1 + pools])
    run_now(write_forward, (*results, x, weight, bias), tuple(stride), tuple(padding))
    return results if pools else results[0]


def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, winners: Tensor | None, stride: Pair, padding: Pair, wanted: list[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    results = (
        x.new_empty(weight.shape),
        x.new_empty(weight.shape[:2]) if wanted[0] or winners is not None else None,
        _channels_last(x.shape, x.dtype) if wanted[1] else None,
    )
    run_now(write_backward, (*results, gradient, x, weight, winners), tuple(stride), tuple(padding))
    return results


def _channels_last(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor [K, B, C, H, W], with room after it for one of the widest vectors."""
    _, samples, channels, height, width = shape
    picture = channels * height * width
    memory = torch.empty(shape[0] * samples * picture + 16, dtype=dtype)
    return memory.set_(memory.untyped_storage(), 0, shape, (samples * picture, picture, 1, width * channels, channels))


# They are registered with torch, so that a step's record sees them. `wanted` are the bias's gradient and that of x.
OPERATORS = torch.library.Library("fedstack", "DEF")
for _pools, _name in NAMES.items():
    _results = "(Tensor, Tensor)" if _pools else "Tensor"
    OPERATORS.define(f"{_name}(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding) -> {_results}")
    OPERATORS.define(
        f"{_name}_backward(Tensor gradient, Tensor x, Tensor weight, Tensor? winners, int[] stride, int[] padding, "
        "bool[] wanted) -> (Tensor, Tensor?, Tensor?)"
    )
    OPERATORS.impl(_name, functools.partial(_forward, _pools), "CPU")
    OPERATORS.impl(f"{_name}_backward", _backward, "CPU")
