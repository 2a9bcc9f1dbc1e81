"""Rewrites that hand parts of a record to the compiled kernels. Each is found from operators and shapes alone."""

import collections
import itertools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from simulator.kernels import convolution
from simulator.kernels.operators import multiply
from simulator.record.graph import Call, Record, Value

# These never decrease, so they give the same after a max-pooling as before it, on a quarter of the numbers.
RISING = {"relu": "threshold_backward", "leaky_relu": "leaky_relu_backward", "tanh": "tanh_backward"}
# Below so many multiplications, torch's call costs less than ours saves.
SMALLEST_PRODUCT = 2**17


def with_convolutions(graph: Record) -> Record:
    """For a functional record. One that is followed by 2x2 max-pooling, perhaps after an activation, takes that in."""
    users = collections.defaultdict[Value | None, list[Call | None]](list)
    for call in graph.calls:
        for value in dict.fromkeys(call.inputs):
            users[value].append(call)
    for value in graph.outputs:
        users[value].append(None)
    producers, swaps = graph.producers(), dict[Call, list[Call]]()
    for pool in (call for call in graph.calls if _halves(call)):
        if (found := _chain(pool, producers, users)) is not None:
            swaps |= _fused(*found)
    calls = []
    for call in graph.calls:
        calls += swaps.get(call, [_alone(call)])
    return replace(graph, calls=calls)


def _alone(call: Call) -> Call:
    if call.name == "convolution" and _suits(call, pools=False):
        return Call(convolution.FORWARD[False], [*call.args[:3], *_geometry(call)], {}, call.outputs)
    if call.name == "convolution_backward" and call.named()["output_mask"][1] and _suits(call, pools=False):
        of_x, of_weight, of_bias = call.outputs
        arguments = [*call.args[:3], None, *_geometry(call), [of_bias is not None, of_x is not None]]
        return Call(convolution.BACKWARD[False], arguments, {}, [of_weight, of_bias, of_x])
    return call


def _halves(call: Call) -> bool:
    if call.name != "max_pool2d_with_indices":
        return False
    given = call.named()
    sizes = [set(given[key] or given["kernel_size"]) for key in ("kernel_size", "stride", "padding", "dilation")]
    return sizes == [{2}, {2}, {0}, {1}] and not given["ceil_mode"]


def _chain(
    pool: Call, producers: dict[Value, Call], users: dict[Any, list[Any]]
) -> tuple[list[Call], list[Call]] | None:
    """The calls from a convolution to this pooling, and those of their gradients, if nothing else needs them."""
    forward = [pool]
    while (before := producers.get(forward[0].args[0])) and before.name in ("convolution", *RISING):
        forward.insert(0, before)
        if before.name == "convolution" or len(forward) == 3:
            break
    if forward[0].name != "convolution" or not _suits(forward[0], pools=True):
        return None
    if any(call.named().get("negative_slope", 0) < 0 for call in forward):
        return None
    backward = users[pool.outputs[1]][:1] if pool.outputs[1] else []
    while backward and backward[-1] and len(backward) < len(forward) and len(users[backward[-1].outputs[0]]) == 1:
        backward.append(users[backward[-1].output][0])
    wanted = ["max_pool2d_with_indices_backward", *(RISING[c.name] for c in forward[1:-1]), "convolution_backward"]
    if backward and [call and call.name for call in backward] != wanted:
        return None
    inner = [*(call.output for call in forward[:-1]), *filter(None, pool.outputs[1:])]
    is_closed = all(user in (*forward, *backward) for value in inner for user in users[value])
    flows = all(call.args[0] is before.output for before, call in itertools.pairwise(backward))
    is_its_own = not backward or backward[-1].args[1:3] == forward[0].args[:2]
    return (forward, backward) if is_closed and flows and is_its_own else None


def _suits(call: Call, pools: bool) -> bool:
    given = call.named()
    if len(given["input"].shape) != 4 or given["input"].dtype != torch.float32:
        return False
    is_plain = not given["transposed"] and given["groups"] == 1 and set(given["dilation"]) == {1}
    shapes, (stride, padding) = (given["input"].shape, given["weight"].shape), _geometry(call)
    return is_plain and convolution.suits(*shapes, stride, padding, pools)


def _geometry(call: Call) -> list[list[int]]:
    return [(list(call.named()[key]) * 2)[:2] for key in ("stride", "padding")]


def _fused(forward: list[Call], backward: list[Call]) -> dict[Call, list[Call]]:
    """What takes the place of each of these calls."""
    first, *activation, pool = forward
    pooled, winners = replace(pool.output) if activation else pool.output, replace(pool.output, dtype=torch.uint8)
    swaps = {call: list[Call]() for call in (*forward, *backward)}
    swaps[pool] = [Call(convolution.FORWARD[True], [*first.args[:3], *_geometry(first)], {}, [pooled, winners])]
    swaps[pool] += [replace(call, args=[pooled, *call.args[1:]], outputs=[pool.output]) for call in activation]
    if backward:
        gradient, last = backward[0].args[0], backward[-1]
        for call in backward[1:-1]:
            seen = pooled if call.args[1] is first.output else pool.output
            swaps[call] = [replace(call, args=[gradient, seen, *call.args[2:]], outputs=[gradient := replace(pooled)])]
        of_x, of_weight, of_bias = last.outputs
        arguments = [gradient, *first.args[:2], winners, *_geometry(first), [True, of_x is not None]]
        swaps[last] = [Call(convolution.BACKWARD[True], arguments, {}, [of_weight, of_bias, of_x])]
    return swaps


def with_products(graph: Record) -> Record:
    """The last rewrite: its products are no longer operators of torch."""
    return replace(graph, calls=[_product(call) for call in graph.calls])


def _product(call: Call) -> Call:
    if call.name.rstrip("_") not in ("mm", "bmm", "addmm", "baddbmm") or "out" in call.kwargs:
        return call
    left, right = call.args[-2:]
    is_large = math.prod(left.shape) * right.shape[-1] >= SMALLEST_PRODUCT
    if not is_large or left.dtype != torch.float32 or (call.writes and call.args[0].stride[-1] != 1):
        return call
    return replace(call, operator=_multiply_into if call.writes else multiply)


def _multiply_into(base: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return multiply(base, left, right, **factors, out=base)
