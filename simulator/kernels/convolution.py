"""`max_pool2d(conv2d(x), 2)` for K clients with weights of their own, by convolution.c."""

import ctypes
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.kernels.library import call

# Past this many weights, eight filters no longer fit the fastest cache, and torch's own kernels catch up.
LARGEST_FILTER = 1024
_LARGEST_PICTURE = 2**24  # Places in it are 32-bit numbers.


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]

    def pooled(self, x: torch.Size, weight: torch.Size) -> list[int]:
        """The height and width of the result."""
        sides = zip(x[-2:], weight[-2:], self.stride, self.padding, strict=True)
        return [((side + 2 * padding - size) // stride + 1) // 2 for side, size, stride, padding in sides]

    def suits(self, x: torch.Size, weight: torch.Size) -> bool:
        """For one client's shapes."""
        if len(x) != 4 or len(weight) != 4 or x[1] != weight[1] or min(self.stride) < 1 or min(self.padding) < 0:
            return False
        picture = x[1] * (x[2] + 2 * self.padding[0]) * (x[3] + 2 * self.padding[1])
        is_small = math.prod(weight[1:]) <= LARGEST_FILTER and picture <= _LARGEST_PICTURE
        return is_small and min(*x, *weight, *self.pooled(x, weight)) > 0


class ConvolveAndPool(torch.autograd.Function):
    """From x [K, B, C, H, W], weight [K, F, C, h, w] and bias [K, F] or None, in float32, to channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        shape = *x.shape[:2], weight.shape[1], *geometry.pooled(x.shape, weight.shape)
        pooled = _channels_last(shape, torch.float32)
        winners = _channels_last(shape, torch.uint8) if any(ctx.needs_input_grad) else None
        biases = None if bias is None else bias.contiguous()
        call("convolve_and_pool", _shape(x, weight, geometry), x, weight.contiguous(), biases, pooled, winners)
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight, winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight, winners), wanted = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            of_x, of_weight, of_bias = _differentiable(x, weight, gradient, ctx.geometry)
        else:
            of_x = _channels_last(x.shape, torch.float32) if wanted[0] else None
            of_weight, of_bias = x.new_empty(weight.shape), x.new_empty(weight.shape[:2])
            gradient = gradient.permute(0, 1, 3, 4, 2).contiguous()
            given = _shape(x, weight, ctx.geometry), x, weight.contiguous(), gradient, winners
            call("convolve_and_pool_backward", *given, of_x, of_weight, of_bias)
        return of_x, of_weight, of_bias if wanted[2] else None, None


def _channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor [K, B, C, H, W], with room after it for one of the widest vectors."""
    _, samples, channels, height, width = shape
    picture = channels * height * width
    memory = torch.empty(shape[0] * samples * picture + 16, dtype=dtype)
    return memory.set_(memory.untyped_storage(), 0, shape, (samples * picture, picture, 1, width * channels, channels))


def _shape(x: Tensor, weight: Tensor, geometry: Geometry) -> ctypes.Array[ctypes.c_int64]:
    filters = weight.shape[1], *weight.shape[3:], *geometry.stride, *geometry.padding
    return (ctypes.c_int64 * 19)(*x.shape, *x.stride(), *filters, *geometry.pooled(x.shape, weight.shape))


def _differentiable(x: Tensor, weight: Tensor, gradient: Tensor, geometry: Geometry) -> Any:
    """The gradients by torch, for one who wants theirs in turn."""
    layer = torch.vmap(lambda x, weight: F.max_pool2d(F.conv2d(x, weight, None, *geometry), 2))
    return *torch.func.vjp(layer, x, weight)[1](gradient), gradient.sum((1, 3, 4))
