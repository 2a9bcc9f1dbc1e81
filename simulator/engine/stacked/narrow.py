"""Grouped convolutions with fewer input channels a group than a vector has lanes, as in most first and second layers.

With the channels innermost, oneDNN's AVX2 kernels reach a fraction of their speed on these. Two passes have a faster
equivalent. Other instruction sets have other kernels, on which that has not been measured.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LANES = 8
_TUNED = torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_narrow(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> bool:
    plain = stride in (1, (1, 1)) and dilation in (1, (1, 1)) and not isinstance(padding, str)
    exact = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _TUNED and x.is_cpu and plain and exact and weight.shape[1] < LANES and weight[0, 0].numel() > 1


class NarrowConvolution(torch.autograd.Function):
    """`conv2d` at stride 1, from channels-last to channels-last."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, groups: int) -> Tensor:
        if weight.shape[1] == 1 and (outputs := len(weight) // groups) <= LANES:
            # With a copy of its input for each output, it is depthwise, which is vectorised across the clients.
            x = x.permute(0, 2, 3, 1).unsqueeze(4).expand(-1, -1, -1, -1, outputs).flatten(3).permute(0, 3, 1, 2)
            groups = len(weight)
        return F.conv2d(x, weight, bias, 1, padding, 1, groups)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, _, padding, ctx.groups = inputs
        ctx.padding = [padding] * 2 if isinstance(padding, int) else list(padding)
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        (batch, _, height, width), inputs = x.shape, weight.shape[1]
        # Padded to a whole vector and with the channels outermost, the input's gradient gets the blocked kernel.
        pads = ctx.needs_input_grad[0] and inputs >= LANES // 2 and len(weight) // ctx.groups % LANES == 0
        wanted = [ctx.needs_input_grad[0] and not pads, *ctx.needs_input_grad[1:3]]
        of_x, of_weight, of_bias = torch.ops.aten.convolution_backward(
            gradient, x, weight, [len(weight)], [1, 1], ctx.padding, [1, 1], False, [0, 0], ctx.groups, wanted
        )
        if pads:
            padded = F.pad(weight, (0, 0, 0, 0, 0, LANES - inputs))
            wide = F.conv_transpose2d(gradient.contiguous(), padded, None, 1, ctx.padding, 0, ctx.groups)
            wide = wide.view(batch, ctx.groups, LANES, height, width)
            of_x = wide[:, :, :inputs].permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)
        return of_x, of_weight if wanted[1] else None, of_bias if wanted[2] else None, None, None

    @staticmethod
    def vmap(*_: Any) -> Any:
        """torch asks for this rule inside vmap, although it is never given a mapped tensor."""
        raise NotImplementedError
