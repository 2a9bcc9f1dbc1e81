"""Running one client's functional record for K clients at once, on tensors that lead with a client axis.

What no client's own tensor flows into is computed once. Images are folded to [B, K * C, H, W], where a client is a
group of channels. An operator without a rule here goes to `torch.vmap`, or else through the clients in turn.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulator.record.graph import Call, Record, Value, as_list, mapped, named
from simulator.torch_internals import has_kernel

aten = torch.ops.aten


class OfStacks:
    """In place of an operator: a function that takes and gives tensors with a client axis."""

    is_view = False

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.__name__, self.function = name, function


def run_stacked(graph: Record, own: dict[Value, Tensor], shared: dict[Value, Tensor]) -> list[Tensor]:
    """The outputs [K, ...], for inputs of the clients' `own` [K, ...] and `shared` ones."""
    clients = len(next(iter(own.values())))
    stacks = _Stacks(clients, set(own if clients > 1 else ()))
    found = graph.run(shared | (own if clients > 1 else {value: t[0] for value, t in own.items()}), stacks.perform)
    return [
        tensor if value in stacks.stacked else tensor.expand(clients, *tensor.shape)
        for value, tensor in zip(graph.outputs, found, strict=True)
    ]


def is_dense(graph: Record) -> bool:
    """Whether stacking it takes only matrix products and the plainest operators."""
    return all(_rule(call.operator) not in (_by_torch, *_OF_IMAGES) for call in graph.calls if call.inputs)


class _Stacks:
    def __init__(self, clients: int, stacked: set[Value]) -> None:
        self.clients, self.stacked = clients, stacked

    def perform(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
        rule, is_draw = _rule(call.operator), call.operator is aten.rand.default and self.clients > 1
        if is_draw or not self.stacked.isdisjoint(call.inputs):
            self.stacked.update(call.outputs)  # type: ignore[arg-type]
            return rule(_Stacked(call, args, kwargs, self.clients, self.stacked))
        if rule in _OF_IMAGES:  # For the layout that they choose.
            result = rule(_Stacked(call, args, kwargs, 1, self.stacked))
            return [None if each is None else each[0] for each in as_list(result)]
        if rule is _reshape:
            return args[0].reshape(call.output.shape)
        if rule is _pointwise and len(call.output.shape) == 4:  # It is slow on two layouts.
            is_image = [isinstance(arg, Tensor) and arg.is_cpu and arg.shape == call.output.shape for arg in args]
            if any(image and arg.stride(1) == 1 < arg.shape[1] for arg, image in zip(args, is_image, strict=True)):
                args = [_packed(arg) if image else arg for arg, image in zip(args, is_image, strict=True)]
        if rule is _by_torch:
            args, kwargs = _Stacked(call, args, kwargs, 1, self.stacked).each(_as_recorded)
        return call.operator(*args, **kwargs)


class _Stacked:
    """A call, and its arguments for K clients."""

    def __init__(self, call: Call, args: list[Any], kwargs: dict[str, Any], clients: int, stacked: set[Value]) -> None:
        self.call, self.operator, self.args, self.kwargs = call, call.operator, args, kwargs
        self.clients, self._stacked = clients, stacked

    def is_own(self, place: int) -> bool:
        return self.call.args[place] in self._stacked

    def stack(self, place: int) -> Any:
        """An argument with a client axis, which is an expanded one if they share it."""
        return None if self.args[place] is None else self.expanded(self.args[place], self.call.args[place])

    def expanded(self, tensor: Tensor, value: Value) -> Tensor:
        return tensor if value in self._stacked else tensor.expand(self.clients, *tensor.shape)

    def each(self, change: Callable[[Tensor, Value], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with every tensor changed."""
        values = iter(self.call.inputs)
        args = [mapped(Tensor, lambda tensor: change(tensor, next(values)), arg) for arg in self.args]
        return args, {key: mapped(Tensor, lambda t: change(t, next(values)), arg) for key, arg in self.kwargs.items()}

    def aligned(self, tensor: Tensor, value: Value) -> Tensor:
        """So that it broadcasts against the output."""
        missing = len(self.call.output.shape) - len(value.shape)
        return tensor[(slice(None), *[None] * missing)] if missing and value in self._stacked else tensor

    def folded(self, tensor: Tensor, value: Value) -> Tensor:
        """[B, C, ...] for each client to [B, K * C, ...], and [C] to [K * C]."""
        stack = self.expanded(tensor, value)
        if self.clients == 1 and "norm" in self.call.name and self.args[0].is_contiguous():
            return tensor.contiguous()  # It is not worth turning.
        return stack.flatten() if stack.dim() == 2 else _packed(stack.transpose(0, 1).flatten(1, 2))

    def unfolded(self, result: Any) -> list[Tensor | None]:
        def unfold(tensor: Tensor) -> Tensor:
            if tensor.dim() == 1:
                return tensor.view(self.clients, len(tensor) // self.clients)
            return tensor.unflatten(1, (self.clients, -1)).transpose(0, 1)

        return [None if each is None else unfold(each) for each in as_list(result)]


def _packed(x: Tensor) -> Tensor:
    """On a CPU, convolutions and pooling are up to several times faster with the channels innermost."""
    if x.dim() != 4 or not x.is_cpu:
        return x.contiguous()
    # With one channel, `contiguous` would leave open which layout is meant.
    return x.to(memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)


def _as_recorded(tensor: Tensor, value: Value) -> Tensor:
    """An operator may count on its caller to have made a tensor contiguous, or on a last axis without gaps."""
    is_as_it_was = tensor.dim() == len(value.stride) and tensor.stride() == value.stride
    return tensor if is_as_it_was else tensor.contiguous()


def _by_torch(given: _Stacked) -> Any:
    operator = given.operator
    if has_kernel(operator.name(), "FuncTorchBatched") and operator not in _IN_TURN:
        tensors: list[Tensor] = []
        given.each(lambda tensor, value: tensors.append(given.expanded(tensor, value)))

        def of_one(*own: Tensor) -> list[Tensor]:
            rest = iter(own)
            args, kwargs = given.each(lambda *_: next(rest))
            pairs = zip(as_list(operator(*args, **kwargs)), given.call.outputs, strict=False)
            return [result for result, value in pairs if value]

        results = iter(torch.vmap(of_one)(*tensors))
        return [value and next(results) for value in given.call.outputs]

    def of_client(client: int) -> Any:
        args, kwargs = given.each(lambda tensor, value: _as_recorded(given.expanded(tensor, value)[client], value))
        return as_list(operator(*args, **kwargs))

    columns = zip(*map(of_client, range(given.clients)), strict=True)
    return [value and torch.stack(column) for value, column in zip(given.call.outputs, columns, strict=False)]


def _pointwise(given: _Stacked) -> Any:
    args, kwargs = given.each(given.aligned)
    if kwargs.get("memory_format") == torch.channels_last:
        del kwargs["memory_format"]
    result, dtype = given.operator(*args, **kwargs), given.call.output.dtype
    # A tensor without axes has a lesser say in the result's type, which it loses with a client axis.
    return result.to(dtype) if isinstance(result, Tensor) else result


def _reshape(given: _Stacked) -> Tensor:
    return given.args[0].reshape(given.clients, *given.call.output.shape)


def _expand(given: _Stacked) -> Tensor:
    return given.aligned(given.args[0], given.call.inputs[0]).expand(given.clients, *given.call.output.shape)


def _transposed(given: _Stacked) -> Tensor:
    return given.args[0].mT if given.args[0].dim() == 3 else given.args[0]


def _along(given: _Stacked) -> Any:
    """An operator that works along the axes that it is given, which move by one."""
    arguments = named(given.operator, *given.each(given.expanded))
    axes = [key for key in ("dim", "dims", "dim0", "dim1") if key in arguments]
    rank = len(given.call.inputs[0].shape)
    if not axes or not rank or any(value.shape == (0,) for value in given.call.inputs):
        return _by_torch(given)
    for key in axes:
        is_all = arguments[key] is None or arguments[key] == []
        arguments[key] = mapped(int, lambda axis: axis + (axis >= 0), list(range(rank)) if is_all else arguments[key])
    if given.operator is aten.permute.default:
        arguments["dims"].insert(0, 0)
    if "input_sizes" in arguments:
        arguments["input_sizes"] = [given.clients, *arguments["input_sizes"]]
    return given.operator(**arguments)


def _draw(given: _Stacked) -> Tensor:
    return torch.rand([given.clients, *given.args[0]], **given.kwargs)


def _product(given: _Stacked) -> Tensor:
    """Of matrices or of batches of them, perhaps added to something."""
    last, shape = len(given.args) - 1, (given.clients, *given.call.output.shape)
    left, right = given.stack(last - 1), given.stack(last)
    if len(shape) == 4:
        product = torch.bmm(left.flatten(0, 1), right.flatten(0, 1)).view(shape)
    else:
        product = torch.bmm(left, right) if given.is_own(last) else (left.flatten(0, 1) @ given.args[last]).view(shape)
    if last == 1:
        return product
    alpha, beta = (given.kwargs.get(key, 1) for key in ("alpha", "beta"))
    product = product if alpha == 1 else product * alpha
    return product.add(given.aligned(given.args[0], given.call.inputs[0]), alpha=beta) if beta else product


def _by_row(given: _Stacked) -> Any:
    """An operator that takes each entry of its tensors' first axis by itself."""
    arguments = given.call.named()
    rows = given.call.output.shape[:1]
    loose = [key for key, arg in arguments.items() if isinstance(arg, Value) and arg.shape[:1] != rows]
    if arguments.get("reduction") or arguments.get("weight") or not rows or set(loose) - {"total_weight"}:
        return _by_torch(given)

    def joined(tensor: Tensor, value: Value) -> Tensor:
        stack = given.expanded(tensor, value)
        return stack.flatten(0, 1).contiguous() if value.shape else stack[0]

    args, kwargs = given.each(joined)
    results = as_list(given.operator(*args, **kwargs))
    return [each.unflatten(0, (given.clients, -1)) if each.dim() else each.expand(given.clients) for each in results]


def _embedding(given: _Stacked) -> Tensor:
    table, ids = given.args[0], given.stack(1)
    if not given.is_own(0):
        return aten.embedding.default(table, ids)
    places = ids.reshape(given.clients, -1, 1).long().expand(-1, -1, table.shape[2])
    return table.gather(1, places).view(*ids.shape, -1)


def _embedding_backward(given: _Stacked) -> Tensor:
    _, _, rows, padding, by_frequency = given.args
    if by_frequency:
        return _by_torch(given)
    gradient, ids = given.stack(0), given.stack(1).reshape(given.clients, -1, 1).long()
    gradient = gradient.reshape(*ids.shape[:2], -1)
    gradient = gradient if padding < 0 else gradient.masked_fill(ids == padding, 0)
    return gradient.new_zeros(given.clients, rows, gradient.shape[2]).scatter_add(1, ids.expand_as(gradient), gradient)


def _by_channel(given: _Stacked) -> Any:
    """Pooling and BatchNorm."""
    if "pool" in given.call.name and len(given.call.inputs[0].shape) != 4:
        return _by_torch(given)
    args, kwargs = given.each(given.folded)
    return given.unfolded(given.operator(*args, **kwargs))


def _group_norm(given: _Stacked) -> Any:
    arguments = named(given.operator, *given.each(given.folded))
    arguments |= {key: arguments[key] * given.clients for key in ("C", "group")}
    return given.unfolded(given.operator(**arguments))


def _convolution(given: _Stacked) -> Any:
    """Forward or backward. The clients are groups, or more samples if they share the filters."""
    is_backward, clients = given.operator is aten.convolution_backward.default, given.clients
    arguments, images = named(given.operator, given.args, given.kwargs), ["grad_output", "input"][1 - is_backward :]
    count = len(images)
    wants_filters = is_backward and any(arguments["output_mask"][1:])
    is_shared = not (given.is_own(count) or wants_filters or (not is_backward and given.is_own(2)))
    samples, filters = given.call.args[count - 1].shape, given.call.args[count].shape
    # Large filters cost more to turn channels-last than that gains. With few channels, oneDNN's channels-last kernel
    # for a strided 1x1 writes past its buffer.
    is_unsafe = filters[2:] == (1, 1) and max(arguments["stride"]) > 1 and min(filters[:2]) < 16
    is_plain = is_unsafe or (math.prod(filters) > math.prod(samples) and (clients == 1 or is_shared))
    for place, key in enumerate(images):
        x = given.stack(place).flatten(0, 1) if is_shared else given.stack(place).transpose(0, 1).flatten(1, 2)
        arguments[key] = (
            x.clone(memory_format=torch.contiguous_format) if is_unsafe else x.contiguous() if is_plain else _packed(x)
        )
    if not is_shared:
        arguments |= {"weight": given.stack(count).flatten(0, 1), "groups": arguments["groups"] * clients}
        if is_backward:
            arguments["bias_sizes"] = arguments["bias_sizes"] and [arguments["bias_sizes"][0] * clients]
        elif arguments["bias"] is not None:
            arguments["bias"] = given.stack(2).flatten()
    image, *others = as_list(given.operator(**arguments))
    image = given.unfolded(image)[0] if image is None or not is_shared else image.unflatten(0, (clients, -1))
    return [image, *(each if each is None else each.unflatten(0, (clients, -1)) for each in others)]


def _kernel(given: _Stacked) -> Any:
    return given.operator.function(*given.each(given.expanded)[0])


_BY_NAME: dict[Callable[[_Stacked], Any], str] = {
    _pointwise: "_to_copy clone zeros_like ones_like full_like empty_like leaky_relu leaky_relu_backward gelu "
    "gelu_backward hardtanh_backward",
    _reshape: "view squeeze unsqueeze",
    _expand: "expand",
    _transposed: "t",
    _along: "transpose permute select slice split split_with_sizes unbind cat stack select_backward slice_backward "
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data sum mean amax gather",
    _draw: "rand",
    _product: "mm addmm bmm baddbmm",
    _by_row: "nll_loss_forward nll_loss_backward _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    _embedding: "embedding",
    _embedding_backward: "embedding_dense_backward",
    _by_channel: "max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward "
    "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward native_batch_norm _native_batch_norm_legit_functional "
    "native_batch_norm_backward",
    _group_norm: "native_group_norm native_group_norm_backward",
    _convolution: "convolution convolution_backward",
}
_OF_IMAGES = (_by_channel, _group_norm, _convolution, _kernel)
# vmap's rules for these are wrong, or lack a case.
_IN_TURN = {aten.embedding_dense_backward.default, aten.index_put.default}


@functools.cache
def _rule(operator: Any) -> Callable[[_Stacked], Any]:
    name, _, overload = operator.__name__.partition(".")
    if not hasattr(operator, "tags"):  # A rewrite's own function. Any other kind is for one client alone.
        return _kernel if isinstance(operator, OfStacks) else _product
    if (name, overload) in (("view", "dtype"), ("masked_fill", "Tensor")):
        return _by_torch
    listed = (rule for rule, names in _BY_NAME.items() if name in names.split())
    return next(listed, _pointwise if torch.Tag.pointwise in operator.tags else _by_torch)
