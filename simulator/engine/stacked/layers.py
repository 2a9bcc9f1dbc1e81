"""The tuned route: common layers, computed on the whole stack as a user's `forward` calls them.

Each rule has the signature of the function that it replaces, and returns NotImplemented to leave a call to vmap,
as every function without a rule is. Images are folded to [B, K * C, H, W], where a client is a group of channels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from simulator.engine.stacked.axis import ClientAxis, is_mapped
from simulator.engine.stacked.narrow import NarrowConvolution, is_narrow
from simulator.engine.stacked.recurrent import CELLS, unrolled


class StackedLayers(TorchFunctionMode):
    """One forward pass of a pack."""

    def __init__(self, axis: ClientAxis, parameters: dict[int, str], real: Tensor | None, tap: Tensor | None) -> None:
        super().__init__()
        self.axis = axis
        self.parameters = parameters
        """The names of the mapped trainable parameters, by id."""
        self.real = real
        """[K, B]: 1 for a real sample and 0 for padding. None if there is no padding."""
        self.tap = tap
        """A zero that requires a gradient. None in a pass without training."""
        self.linear_calls: list[tuple[str, Tensor, GradientEdge]] = []
        """A weight's name, its layer's input [K, N, in], and where the gradient of the output arrives."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(func)
        if rule is not None and (any(map(is_mapped, args)) or any(map(is_mapped, kwargs.values()))):
            result = rule(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def fold(self, x: Tensor) -> Tensor:
        """[B, C, ...] for each client to [B, K * C, ...]."""
        return self.axis.show(x, 1).flatten(1, 2)

    def unfold(self, folded: Tensor) -> Tensor:
        return self.axis.hide(folded.unflatten(1, (self.axis.clients, -1)), 1)

    def channels(self, tensor: Tensor | None) -> Any:
        """[C, ...] for each client to [K * C, ...]."""
        return None if tensor is None else self.axis.show(tensor).flatten(0, 1)


def _linear(pack: StackedLayers, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    name = pack.parameters.get(id(weight))
    if name is None or weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return NotImplemented
    show = pack.axis.show
    x = show(input)
    rows = x if x.dim() == 3 else x.reshape(len(x), -1, x.shape[-1])
    # Autograd is kept from the weight; its gradient is formed later, from the input and the output's gradient.
    matrix = show(weight).detach().mT
    y = torch.bmm(rows, matrix) if bias is None else torch.baddbmm(show(bias).unsqueeze(1), rows, matrix)
    if torch.is_grad_enabled() and pack.tap is not None:
        y = y if y.requires_grad else y + pack.tap
        pack.linear_calls.append((name, rows.detach(), get_gradient_edge(y)))
    # Not a view: an in-place change to a view would bypass the edge.
    return pack.axis.hide(y if rows is x else torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[-1])))


def _conv2d(
    pack: StackedLayers,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if input.dim() != 4 or not is_mapped(weight):
        return NotImplemented
    x = pack.fold(input)
    if x.is_cpu:
        if weight.shape[2:] == (1, 1) and padding in (0, (0, 0), "valid"):
            # With a stride and under 8 channels, oneDNN's channels-last 1x1 kernel writes past its buffer.
            rows, columns = (stride, stride) if isinstance(stride, int) else (stride[0], stride[-1])
            x, stride = x[:, :, ::rows, ::columns], 1
        # oneDNN's grouped kernels, and pooling after them, are several times faster with the channels innermost.
        x = x.contiguous(memory_format=torch.channels_last)
    groups *= pack.axis.clients
    weight, bias = pack.channels(weight), pack.channels(bias)
    if is_narrow(x, weight, stride, padding, dilation):
        return pack.unfold(NarrowConvolution.apply(x, weight, bias, padding, groups))
    return pack.unfold(F.conv2d(x, weight, bias, stride, padding, dilation, groups))


def _pooling(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(pack: StackedLayers, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        # After a shared layer the clients are outermost, and vmap needs no copy where folding would.
        if input.dim() != 4 or (pack.tap is None and pack.axis.show(input).is_contiguous()):
            return NotImplemented
        return pack.unfold(function(pack.fold(input), *args, **kwargs))

    return rule


def _group_norm(
    pack: StackedLayers,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    groups = num_groups * pack.axis.clients
    return pack.unfold(F.group_norm(pack.fold(input), groups, pack.channels(weight), pack.channels(bias), eps))


def _batch_norm(
    pack: StackedLayers,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    x = pack.fold(input)
    means, variances, scale, shift = map(pack.channels, (running_mean, running_var, weight, bias))
    if not training or pack.real is None or len(x) != pack.real.shape[1]:
        return pack.unfold(F.batch_norm(x, means, variances, scale, shift, training, momentum, eps))

    # Statistics of the real samples only.
    axes, wide = (0, *range(2, x.dim())), (-1, *[1] * (x.dim() - 2))
    real = pack.real.T.repeat_interleave(input.shape[1], 1)
    values = real.sum(0) * x[0, 0].numel()
    share = (real / values).view(len(x), *wide)
    mean = (x * share).sum(axes)
    centred = x - mean.view(wide)
    variance = (centred.square() * share).sum(axes)
    if means is not None:
        means.lerp_(mean.detach(), momentum)
        variances.lerp_(variance.detach() * values / (values - 1), momentum)
    factor = (variance + eps).rsqrt()
    y = centred * (factor if scale is None else factor * scale).view(wide)
    return pack.unfold((y if shift is None else y + shift.view(wide)).to(x.dtype))


def _embedding(
    pack: StackedLayers,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """vmap joins the clients' tables into one, where `padding_idx` holds for the first client only."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise NotImplementedError("an embedding with max_norm, scale_grad_by_freq or sparse")
    if not is_mapped(weight):
        return NotImplemented
    tokens, tables = pack.axis.show(input), pack.axis.show(weight)
    index = tokens.reshape(len(tokens), -1, 1).long().expand(-1, -1, tables.shape[2])
    vectors = tables.gather(1, index).view(*tokens.shape, -1)
    if padding_idx is not None:
        vectors = torch.where((tokens == padding_idx % len(weight)).unsqueeze(-1), vectors.detach(), vectors)
    return pack.axis.hide(vectors)


def _cross_entropy(pack: StackedLayers, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs.get("reduction") != "none" or kwargs.get("weight") is not None or input.dim() < 2:
        return NotImplemented
    losses = F.cross_entropy(pack.channels(input), pack.channels(target), **kwargs)
    return pack.axis.hide(losses.unflatten(0, (pack.axis.clients, -1)))


def _view(pack: StackedLayers, x: Tensor, *shape: Any, **kwargs: Any) -> Any:
    """What is contiguous for one client need not be in the stack."""
    return NotImplemented if kwargs or isinstance(shape[0], torch.dtype) else x.reshape(*shape)


RULES: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.conv2d: _conv2d,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.embedding: _embedding,
    **{function: functools.partial(unrolled, cell) for function, cell in CELLS.items()},
    F.cross_entropy: _cross_entropy,
    Tensor.view: _view,
    # On CUDA a recurrent layer would move its weights into one buffer, unless their addresses are alike.
    Tensor.data_ptr: lambda pack, x: 0,
    Tensor.view_as: lambda pack, x, other: x.reshape_as(other),
    F.max_pool2d: _pooling(F.max_pool2d),
    F.avg_pool2d: _pooling(F.avg_pool2d),
    F.adaptive_avg_pool2d: _pooling(F.adaptive_avg_pool2d),
}


class NoDropout(TorchFunctionMode):
    DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
    was_in_attention = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and kwargs and kwargs.get("dropout_p"):
            self.was_in_attention, kwargs = True, kwargs | {"dropout_p": 0.0}
        return args[0] if func in self.DROPOUTS else func(*args, **(kwargs or {}))
