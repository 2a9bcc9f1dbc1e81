"""Whether a short batch may be padded to a longer one, read from the records of both.

They must be the same calls on the same numbers, apart from sizes: that rules out Python that acts on a batch's length.
The axis on which a value's two shapes differ holds its samples. Every call must then keep the samples apart, and in
their order. An operator that is not known to do so counts as mixing them.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from simulator.record.graph import Call, Record, Value, as_list, mapped

RESHAPES = {"view", "unsqueeze", "squeeze"}
# These only move or repeat numbers, or take no more than a shape from their input.
LAYOUTS = {"t", "transpose", "permute", "expand", "stack", "clone", "_to_copy", "masked_fill", "repeat"}
FILLS = {"zeros", "ones", "full", "rand", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
FILLS |= {"zeros_like", "ones_like", "full_like", "empty_like", "fill"}
# These work along their `dim` alone.
ALONG = {"select", "slice", "split", "split_with_sizes", "unbind", "cat", "gather", "index_select", "flip", "roll"}
ALONG |= {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "std", "var_mean", "any", "all"}
ALONG |= {"prod", "logsumexp", "linalg_vector_norm", "cumsum", "sort", "topk", "glu", "slice_scatter", "select_scatter"}
ALONG |= {"_softmax", "_log_softmax", "_safe_softmax", "index_add", "scatter", "scatter_add"}
# These take each entry of their first axis by itself, if it is the samples' in just these arguments.
BY_ROW = {
    "mm": "self",
    "addmm": "self mat1",
    "bmm": "self mat2",
    "baddbmm": "self batch1 batch2",
    "embedding": "indices",
    "nll_loss_forward": "self target",
    "nll_loss2d_forward": "self target",
    "_scaled_dot_product_flash_attention_for_cpu": "query key value attn_mask",
    **dict.fromkeys(["convolution", "native_group_norm", "native_layer_norm", "native_batch_norm"], "input"),
    **dict.fromkeys(["max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d"], "self"),
    **dict.fromkeys(["upsample_nearest2d", "upsample_bilinear2d", "constant_pad_nd", "reflection_pad2d"], "self"),
}
# With no reduction, which the shapes show, these are pointwise.
LOSSES = {"mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
POINTWISE = LOSSES | {"log_sigmoid_forward", "_prelu_kernel", "hardswish", "hardtanh", "leaky_relu", "gelu", "elu"}


class _Samples(NamedTuple):
    """Where a value has them."""

    axis: int
    run: int | None
    """How many entries in a row along that axis are one sample's. None if all are alike, as in zeros."""


class Padding:
    """The verdicts on one function. `alike` judges its records of batches of two sizes."""

    def __init__(self, usual: int, alike: Callable[[Any, Any, tuple[int, int]], bool]) -> None:
        self._usual, self._alike = max(usual, 2), alike
        self._known: dict[int, bool] = {}
        self._is_blind = False

    def allows(self, size: int, record: Callable[[int], Any]) -> bool:
        """Whether batches of this size compute, for each sample, what those of any other allowed size do."""
        usual, known = self._usual, self._known
        if not known:
            one, other = record(usual), record(usual - 1)
            known[usual] = known[usual - 1] = self._alike(one, other, (usual, usual - 1))
            # Python that never learns a batch's size makes the same calls for all, so two records tell of the rest.
            self._is_blind = one.sizes_seen == other.sizes_seen
        if size not in known:
            known[size] = known[usual] and (self._is_blind or self._alike(record(usual), record(size), (usual, size)))
        return known[size]


def pads_alike(one: Record, other: Record, sizes: tuple[int, int], trusted: Collection[Value] = ()) -> bool:
    """For two functional records of batches of these sizes. What `one` computes from `trusted` inputs is not judged."""
    if len(one.calls) != len(other.calls):
        return False
    found: dict[Value, _Samples] = {}
    for value, twin in zip(one.inputs, other.inputs, strict=True):
        found |= {value: _Samples(0, 1)} if value.shape != twin.shape else {}
    numberings, exempt = (one.numbering(), other.numbering()), set(trusted)
    for call, its_twin in zip(one.calls, other.calls, strict=True):
        pair = zip((call, its_twin), numberings, strict=True)
        ours, theirs = (
            (each.operator, {key: mapped(Value, number, arg) for key, arg in each.named().items()} | _SIZES)
            for each, number in pair
        )
        if ours != theirs or [each is None for each in call.outputs] != [each is None for each in its_twin.outputs]:
            return False
        if not exempt.isdisjoint(call.inputs):
            exempt.update(filter(None, call.outputs))
            continue
        for value, twin in zip(filter(None, call.outputs), filter(None, its_twin.outputs), strict=True):
            axes = _differing(value, twin)
            if not axes and (found.keys().isdisjoint(call.inputs) or _is_beside_the_point(call, value)):
                continue
            if len(axes) != 1 or value.shape[axes[0]] * sizes[1] != twin.shape[axes[0]] * sizes[0]:
                return False
            if (samples := _after(call, found, value, axes[0], sizes[0])) is None:
                return False
            found[value] = samples
    return all(value in exempt or found.get(value, (0, 1)) in ((0, 1), (0, None)) for value in one.outputs)


_SIZES = {"size": None, "N": None}


def _differing(value: Value, twin: Value) -> list[int]:
    if len(value.shape) != len(twin.shape):
        return [0, 1]
    return [axis for axis, (one, other) in enumerate(zip(value.shape, twin.shape, strict=True)) if one != other]


def _is_beside_the_point(call: Call, value: Value) -> bool:
    """A result that has no samples, although its call was given some, and that says nothing of them."""
    is_spare = call.name.startswith("nll_loss") or call.name == "native_batch_norm"
    return call.name in FILLS or (is_spare and value is not call.outputs[0])


def _after(call: Call, found: dict[Value, _Samples], output: Value, axis: int, samples: int) -> _Samples | None:
    """Where an output, whose size follows the batch on `axis`, has the samples. None if they may have been mixed."""
    name, given = call.name, call.named()
    if name in FILLS:
        return _Samples(axis, None)
    carriers = {key: each for key, arg in given.items() for each in as_list(arg) if _is_in(each, found)}
    inputs = [value for value in call.inputs if value in found]
    runs = {found[value].run for value in inputs} - {None}
    if not inputs:
        return _Samples(axis, None) if name == "expand" else None
    if name in RESHAPES:
        (source,), (place, run) = inputs, found[inputs[0]]
        if run is None:
            return _Samples(axis, None)
        run, rest = divmod(run * math.prod(source.shape[place + 1 :]), math.prod(output.shape[axis + 1 :]) or 1)
        return None if rest or not run or output.shape[axis] % (run * samples) else _Samples(axis, run)
    if name in LAYOUTS or name in POINTWISE or torch.Tag.pointwise in call.operator.tags:
        is_apart = True
    elif name in ALONG:
        dims = as_list(given.get("dim", given.get("dims")))
        is_whole = name == "slice" and given["step"] == 1 and not given["start"]
        is_looked_up = name == "index_select" and [*carriers] == ["index"]
        is_apart = is_whole or is_looked_up or (bool(dims) and None not in dims and _avoid(dims, inputs, found))
    elif name == "index":
        is_apart = "self" not in carriers or (len(inputs) == 1 and found[inputs[0]].axis == 0 == _first_index(given))
    else:
        is_apart = name in BY_ROW and carriers.keys() <= set(BY_ROW[name].split()) and not given.get("training")
        is_apart = is_apart and axis == 0 and all(found[value].axis == 0 for value in inputs)
        is_apart = is_apart and len(given.get("pad", given.get("normalized_shape", ()))) < _most(name, inputs[0])
    is_whole_axis = all(value.shape[found[value].axis] == output.shape[axis] for value in inputs)
    return _Samples(axis, next(iter(runs), None)) if is_apart and is_whole_axis and len(runs) <= 1 else None


def _is_in(arg: Any, found: dict[Value, _Samples]) -> bool:
    return isinstance(arg, Value) and arg in found


def _avoid(dims: Any, inputs: list[Value], found: dict[Value, _Samples]) -> bool:
    return all(found[value].axis != dim % len(value.shape) for value in inputs for dim in dims)


def _first_index(given: dict[str, Any]) -> int:
    """0 if the first axis is taken whole."""
    return int(given["indices"][0] is not None)


def _most(name: str, value: Value) -> int:
    """How many numbers of padding, or normalised axes, would reach the first axis."""
    return len(value.shape) * (2 if name == "constant_pad_nd" else 1) - (name == "constant_pad_nd")
