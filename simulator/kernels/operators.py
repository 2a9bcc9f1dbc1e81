"""Which kernels compute each of torch's operators. Each rule gets the program, the result and the arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from simulator.kernels import convolution
from simulator.kernels.program import AXES, NoKernel, Operand, Program, run_now

Rule = Callable[..., None]
Given = Operand | float


def _loop(
    program: Program,
    kernel: str,
    shape: Sequence[int],
    given: Sequence[Given],
    alpha: float,
    lead: int,
    beta: float = 0,
) -> None:
    """Over `shape`, with as few axes as can be, in the order in which the operand at `lead` lies in memory."""
    operands = [(each if isinstance(each, Operand) else program.number(each)).expanded(shape) for each in given]
    axes: list[list[int]] = []  # Each has a size, and then the operands' strides.
    for axis in sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda a: -operands[lead].stride[a]):
        size, strides = shape[axis], [each.stride[axis] for each in operands]
        if axes and axes[-1][1:] == [size * stride for stride in strides]:
            size *= axes.pop()[0]
        axes.append([size, *strides])
    if len(axes) > AXES:
        raise NoKernel
    sizes, *columns = zip(*[[1] * (1 + len(given))] * (AXES - len(axes)), *axes, strict=True)
    program.add(
        kernel, sizes, [each._replace(stride=own) for each, own in zip(operands, columns, strict=True)], alpha, beta
    )


def _map(program: Program, kernel: str, out: Operand, *given: Given, alpha: float = 1) -> None:
    _loop(program, f"map_{kernel}", out.shape, (out, *given), alpha, 0)


def _plain(kernel: str, *more: float) -> Rule:
    return lambda program, out, *given: _map(program, kernel, out, *given, *more)


def _copy(program: Program, out: Operand, source: Given, *_: Any, **__: Any) -> None:
    _map(program, "scale", out, source)


def _clamp(program: Program, out: Operand, x: Operand, min: Given | None = None, max: Given | None = None) -> None:
    _map(program, "maximum", out, x, -math.inf if min is None else min)
    _map(program, "minimum", out, out, math.inf if max is None else max)


def _divide(program: Program, out: Operand, a: Operand, b: Given, rounding_mode: str | None = None) -> None:
    _require(not rounding_mode)
    _map(program, "divide", out, a, b)


def _if_above(program: Program, out: Operand, gradient: Operand, x: Operand, level: float) -> None:
    _require(level == 0)
    _map(program, "if_positive", out, gradient, x)


def _power(program: Program, out: Operand, x: Operand, exponent: Given) -> None:
    _require(exponent in (1, 2))
    _map(program, "multiply", out, x, x if exponent == 2 else 1)


def _sum(
    program: Program,
    out: Operand,
    x: Operand,
    dim: Any = None,
    *_: Any,
    times: Given = 1,
    is_mean: bool = False,
    **__: Any,
) -> None:
    summed = {axis % max(len(x.shape), 1) for axis in dim or range(len(x.shape))}
    strides = iter(
        stride for axis, stride in enumerate(out.stride) if len(out.shape) < len(x.shape) or axis not in summed
    )
    spread = out._replace(shape=x.shape, stride=tuple(0 if a in summed else next(strides) for a in range(len(x.shape))))
    _copy(program, out, 0)
    _loop(
        program, "add_up", x.shape, (spread, x, times), math.prod(out.shape) / math.prod(x.shape) if is_mean else 1, 1
    )


def _norm(program: Program, out: Operand, x: Operand, order: float = 2, dim: Any = None, *_: Any) -> None:
    _require(order == 2)
    _sum(program, out, x, dim, times=x)
    _map(program, "sqrt", out, out)


def _cat(program: Program, out: Operand, parts: list[Operand], dim: int = 0) -> None:
    for part in parts:
        if len(part.shape) < len(out.shape):  # To be stacked, it gains an axis.
            order = list(range(1, len(out.shape)))
            order.insert(dim % len(out.shape), 0)
            part = part.expanded((1, *part.shape)).permuted(order)
        _copy(program, out._replace(shape=part.shape), part)
        out = out._replace(offset=out.offset + 4 * part.shape[dim] * out.stride[dim])


def _by_row(program: Program, kernel: str, dim: int, *operands: Operand, alpha: float = 0) -> None:
    shape = operands[0].shape
    _require(0 < len(shape) <= AXES)
    order = sorted(range(len(shape)), key=lambda axis: axis == dim % len(shape))
    turned = [each.permuted(order) for each in operands]
    program.add(kernel, (1, 1, 1, *turned[0].shape)[-AXES:], turned, alpha)


def _pick(program: Program, out: Operand, source: Operand, labels: Operand, *settings: Any) -> None:
    """The negative log-likelihood of each sample, or its gradient."""
    weight, reduction, ignored = settings[:3]
    wide = max(out, source, key=lambda each: len(each.shape))
    _require(weight is None and not reduction and len(wide.shape) == 2 and labels.dtype == torch.int64)
    operands = [each if each is wide else each._replace(stride=(*each.stride, 0)) for each in (out, source, labels)]
    _copy(program, out, 0)
    program.add("pick", (1, 1, *wide.shape), operands, 0, ignored)


def _is_label(program: Program, out: Operand, labels: Operand, label: Given) -> None:
    _require(labels.dtype == torch.int64 and len(labels.shape) == 1 and not isinstance(label, Operand))
    program.add("is_label", (1, 1, 1, *out.shape), (out, labels), label)  # type: ignore[arg-type]


def _look_up(program: Program, out: Operand, table: Operand, indices: list[Operand | None], wraps: bool = True) -> None:
    rows = indices[0]
    _require(len(indices) == 1 and rows and len(rows.shape) == 1 and len(table.shape) <= 2)
    assert rows is not None
    operands = [each._replace(stride=(*each.stride, 0)[:2]) for each in (out, table, rows)]
    program.add("look_up", (1, 1, *(*out.shape, 1)[:2], table.shape[0]), operands, wraps)


def _rows(tensor: Operand, axes: int = 1) -> Operand:
    """As one axis of rows and, with 2 `axes`, that of their entries."""
    kept, rows, step = len(tensor.shape) - axes + 1, 1, 0
    for size, stride in reversed([*zip(tensor.shape[:kept], tensor.stride, strict=False)]):
        _require(1 in (rows, size) or stride == rows * step)
        rows, step = rows * size, stride if rows == 1 else step
    return tensor._replace(shape=(rows, *tensor.shape[kept:]), stride=(step, *tensor.stride[kept:]))


def _embed(program: Program, out: Operand, table: Operand, ids: Operand, *_: Any) -> None:
    _look_up(program, _rows(out, 2), table, [_rows(ids)], wraps=False)


def _embed_backward(
    program: Program, out: Operand, gradient: Operand, ids: Operand, rows: int, padding: int, by_frequency: bool
) -> None:
    _require(not by_frequency)
    gradient, ids = _rows(gradient, 2), _rows(ids)
    _copy(program, out, 0)
    program.add(
        "add_rows", (1, 1, *gradient.shape, rows), (out, gradient, ids._replace(stride=(*ids.stride, 0))), 0, padding
    )


def _convert(program: Program, out: Operand, source: Operand, **_: Any) -> None:
    if out.dtype != torch.int64:
        return _copy(program, out, source)
    return _loop(program, "to_whole", out.shape, (out, source), 1, 0)


def _by_pixel(channel_axes: range, *tensors: Operand | None) -> None:
    """Require that they lie without gaps, with the channels innermost."""
    for tensor in filter(None, tensors):
        order = sorted(range(len(tensor.shape)), key=lambda axis: axis in channel_axes)
        flat = _rows(tensor.permuted(order))
        _require(flat.stride[0] == 1 or flat.shape[0] == 1)


def _norm_sizes(x: Operand, how: Any, pictures: Sequence[Any], others: Sequence[Any]) -> tuple[int, ...]:
    """Samples, pixels, channels and groups. `how` are the groups of a GroupNorm, or a LayerNorm's shape."""
    _by_pixel(range(1, 2 * isinstance(how, int)), x, *pictures)
    _by_pixel(range(0), *others)
    if isinstance(how, int):
        return x.shape[0], math.prod(x.shape[2:]), x.shape[1], how
    return math.prod(x.shape) // math.prod(how), 1, math.prod(how), 1


def _laid_out_as(program: Program, tensor: Operand, like: Operand | None) -> Operand:
    """A copy of the tensor, if it lies otherwise."""
    if like is None or tensor.stride == like.stride:
        return tensor
    copy = like._replace(slot=0, offset=program.memory(torch.empty_strided(like.shape, like.stride)))
    _copy(program, copy, tensor)
    return copy


def _normalize(
    program: Program, results: Sequence[Any], x: Operand, affine: Sequence[Any], how: Any, eps: float
) -> None:
    x = _laid_out_as(program, x, results[0])
    program.add("normalize", _norm_sizes(x, how, results[:1], (*results[1:], *affine)), (*results, x, *affine), eps)


def _normalize_backward(program: Program, operands: Sequence[Any], how: Any) -> None:
    """The three results; the gradient and x; the mean, the scale and the weight."""
    of_x, of_weight, of_bias, gradient, x, *others = operands
    gradient, x = (_laid_out_as(program, each, of_x) for each in (gradient, x))
    sizes = _norm_sizes(x, how, (of_x, gradient), (of_weight, of_bias, *others))
    program.add("normalize_backward", sizes, (*operands[:3], gradient, x, *others))


def product(
    program: Program,
    out: Operand,
    left: Operand,
    right: Operand,
    base: Operand | None,
    alpha: float,
    beta: float,
    addend: Operand | None = None,
    gamma: float = 0,
) -> None:
    shape, depth = (1, *out.shape)[-3:], left.shape[-1]
    _require(depth and (out.stride[-1] == 1 or shape[2] == 1))
    operands = out, left, right, *((each or out).expanded(shape) for each in (base, addend))
    program.add("product", (*shape, depth), operands, alpha, beta if base else 0, gamma)


def _add_product(
    program: Program,
    out: Operand,
    base: Operand,
    left: Operand,
    right: Operand,
    beta: float = 1,
    alpha: float = 1,
    **more: Any,
) -> None:
    product(program, out, left, right, base, alpha, beta, **more)


def multiply(*tensors: Tensor, beta: float = 1, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """In place of torch's `mm`, `bmm`, `addmm` or `baddbmm`, for float32."""
    *base, left, right = tensors
    out = left.new_empty((*left.shape[:-1], right.shape[-1])) if out is None else out
    run_now(product, (out, left, right, base[0] if base else out), alpha, beta if base else 0)
    return out


def _select_backward(program: Program, out: Operand, gradient: Operand, _: Any, dim: int, index: int) -> None:
    _copy(program, out, 0)
    strides = list(out.stride)
    offset = out.offset + 4 * strides.pop(dim) * (index % out.shape[dim])
    _copy(program, out._replace(shape=gradient.shape, stride=tuple(strides), offset=offset), gradient)


def _write_adam(program: Program, *given: Any) -> None:
    _loop(program, "adam", given[0].shape, given[:6], given[6], 0, given[7])


def _adam(*given: Any) -> Any:
    run_now(_write_adam, given[:6], *given[6:])
    return given[0]


# It is registered with torch, so that a step's record sees it.
convolution.OPERATORS.define(
    "adam_(Tensor(a!) weights, Tensor(b!) first, Tensor(c!) second, Tensor gradient, Tensor epsilon, Tensor rate, "
    "float beta1, float beta2) -> Tensor(a!)"
)
convolution.OPERATORS.impl("adam_", _adam, "CPU")
adam_step = torch.ops.fedstack.adam_.default


def _require(condition: object) -> None:
    if not condition:
        raise NoKernel


RULES: dict[str, Rule] = {
    **{name: _plain(name) for name in ("lerp", "maximum", "minimum", "ceil", "sqrt", "exp", "expm1", "log", "tanh")},
    **{name: _plain(name) for name in ("sigmoid", "tanh_backward", "sigmoid_backward")},
    "mul": _plain("multiply"),
    "div": _divide,
    "add": lambda p, out, a, b, alpha=1: _map(p, "add", out, a, b, alpha=alpha),
    "sub": lambda p, out, a, b, alpha=1: _map(p, "add", out, a, b, alpha=-alpha),
    "rsub": lambda p, out, a, b, alpha=1: _map(p, "add", out, b, a, alpha=-alpha),
    "neg": lambda p, out, a: _map(p, "scale", out, a, alpha=-1),
    "reciprocal": lambda p, out, a: _map(p, "divide", out, 1, a),
    "addcmul": lambda p, out, a, b, c, value=1: _map(p, "add_product", out, a, b, c, alpha=value),
    "lt": _plain("less"),
    "le": _plain("at_most"),
    "gt": lambda p, out, a, b: _map(p, "less", out, b, a),
    "ge": lambda p, out, a, b: _map(p, "at_most", out, b, a),
    "eq": _is_label,
    "where": _plain("where"),
    "masked_fill": lambda p, out, x, mask, value: _map(p, "where", out, mask, value, x),
    "scalar_tensor": lambda p, out, value, **_: _copy(p, out, value),
    "pow": _power,
    "clamp": _clamp,
    "relu": _plain("maximum", 0),
    "threshold_backward": _if_above,
    "leaky_relu": lambda p, out, x, slope=0.01: _map(p, "leak", out, x, x, alpha=slope),
    "leaky_relu_backward": lambda p, out, g, x, slope, _: _map(p, "leak", out, g, x, alpha=slope),
    "clone": _copy,
    "_to_copy": _convert,
    "copy": lambda p, out, _, source, *__: _copy(p, out, source),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], lambda p, out, *_, **__: _copy(p, out, 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda p, out, *_, **__: _copy(p, out, 1)),
    "full": lambda p, out, _, value, **__: _copy(p, out, value),
    "cat": _cat,
    "stack": _cat,
    "sum": _sum,
    "mean": lambda *given, **more: _sum(*given, **more, is_mean=True),
    "linalg_vector_norm": _norm,
    "_log_softmax": lambda p, out, x, dim, _: _by_row(p, "log_softmax", dim, out, x),
    "_log_softmax_backward_data": lambda p, out, g, y, dim, _: _by_row(p, "log_softmax_backward", dim, out, g, y),
    "_softmax": lambda p, out, x, dim, _: _by_row(p, "softmax", dim, out, x),
    "_safe_softmax": lambda p, out, x, dim, *_: _by_row(p, "softmax", dim, out, x, alpha=1),
    "_softmax_backward_data": lambda p, out, g, y, dim, _: _by_row(p, "softmax_backward", dim, out, g, y),
    "native_group_norm": lambda p, *a: _normalize(p, a[:3], a[3], a[4:6], *a[9:]),
    "native_layer_norm": lambda p, *a: _normalize(p, a[:3], a[3], a[5:7], a[4], a[7]),
    "native_group_norm_backward": lambda p, *a: _normalize_backward(p, a[:8], a[11]),
    "native_layer_norm_backward": lambda p, *a: _normalize_backward(p, (*a[:5], *a[6:9]), a[5]),
    "select_backward": _select_backward,
    "adam": lambda p, _, *given: _write_adam(p, *given),
    "embedding": _embed,
    "embedding_dense_backward": _embed_backward,
    "nll_loss_forward": _pick,
    "nll_loss_backward": lambda p, out, g, _, *others: _pick(p, out, g, *others),
    "index": _look_up,
    **dict.fromkeys(["mm", "bmm"], lambda p, out, left, right: product(p, out, left, right, None, 1, 0)),
    **dict.fromkeys(["addmm", "baddbmm"], _add_product),
    **dict.fromkeys(convolution.NAMES.values(), convolution.write_forward),
    **{f"{name}_backward": convolution.write_backward for name in convolution.NAMES.values()},
}
