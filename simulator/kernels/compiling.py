"""A record as programs of kernels: one with no Python in it, or several with torch's calls between them.

Each value has a fixed place, and keeps the layout that it was recorded with. So a view needs no instruction, and a
write lands where it did. A result of torch's is copied to its place.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.kernels.operators import RULES
from simulator.kernels.program import NoKernel, Operand, Program, run_steps
from simulator.record.graph import Call, Record, Value, as_list

MEMORY, LINE = 2**26, 64
BYTES_A_CALL = 2**16
"""Copying so many takes about as long as a call from Python."""
# Their kernels take one number at a time, which only a whole program makes up for.
FASTER_IN_TORCH = {"exp", "expm1", "log", "tanh", "sigmoid"}


def has_kernels(graph: Record) -> bool:
    """Judged by the operators' names alone."""
    return all(call.operator.is_view or call.name.removesuffix("_") in (*RULES, "rand") for call in graph.calls)


def compiled(graph: Record, places: dict[int, tuple[int, int]]) -> Program | None:
    """`places` has the slot and the offset in bytes of each storage that the record doesn't make itself."""
    program, places = Program(), dict(places)
    calls = with_addends([call for call in graph.calls if not call.operator.is_view])
    places |= {
        value.storage: (0, program.memory(t) - value.offset * t.itemsize) for value, t in graph.constants.items()
    }
    last_use = {value.storage: call for call in calls for value in (*call.inputs, *call.outputs) if value}
    made, free = dict[int, int](), collections.defaultdict[int, list[tuple[int, int]]](list)

    def operand(value: Value) -> Operand:
        widening = 4 if value.dtype == torch.bool else 1  # A program keeps truth values as floats.
        if value.storage not in places:  # Memory that was freed last is the likeliest to be in the cache.
            size = made[value.storage] = value.storage_bytes * widening
            spare = free[size] or [(0, program.memory(torch.empty(size, dtype=torch.uint8)))]
            places[value.storage] = spare.pop()
        slot, offset = places[value.storage]
        return Operand(
            value.shape, value.stride, value.dtype, slot, offset + value.offset * value.dtype.itemsize * widening
        )

    for call in calls:
        name = call.name.removesuffix("_")
        is_given = [
            value.storage in places and value.storage not in made for value in call.inputs if value.dtype == torch.bool
        ]
        if name not in RULES or not has_types(call, name) or any(is_given):
            return None
        try:
            write(program, call, operand)
        except NoKernel:
            return None
        for storage in {value.storage for value in (*call.inputs, *call.outputs) if value}:
            if last_use[storage] is call and storage in made:
                free[made[storage]].append(places[storage])
    return program


def write(program: Program, call: Call, operand: Callable[[Value], Operand]) -> None:
    """Add the instructions for a call, or raise NoKernel."""
    name, (args, kwargs) = call.name.removesuffix("_"), call.given(operand)
    if call.writes:
        results = [kwargs.pop("out") if "out" in kwargs else args[0]]
    else:
        results = [value and operand(value) for value in call.outputs[: 1 if "nll" in name else None]]
    RULES[name](program, *results, *args, **kwargs)


def with_addends(calls: list[Call]) -> list[Call]:
    """A tensor that is added to a product's result straight away is added in the same pass."""
    merged = calls[:1]
    for call in calls[1:]:
        last, addend = merged[-1], call.args[1:2] and call.args[1]
        follows = (last.name, call.name) == ("baddbmm_", "add_") and call.args[0] is last.args[0]
        if (
            follows
            and "addend" not in last.kwargs
            and isinstance(addend, Value)
            and addend.storage != last.args[0].storage
        ):
            merged[-1] = replace(last, kwargs=last.kwargs | {"addend": addend, "gamma": call.kwargs.get("alpha", 1)})
        else:
            merged.append(call)
    return merged


def has_types(call: Call, name: str) -> bool:
    """Only labels, indices and a pooling's winners may be whole numbers, and only comparisons give truth values."""
    kind, results = (
        name.partition("_")[0],
        [each.dtype for each in (call.inputs[:1] if call.writes else call.outputs) if each],
    )
    whole = {"convolve": torch.uint8} | dict.fromkeys(("index", "embedding", "nll", "eq"), torch.int64)
    if kind in ("index", "embedding") and call.inputs[-1].dtype != torch.int64:
        return False
    is_float = results[0] == (torch.bool if name in ("lt", "le", "gt", "ge", "eq") else torch.float32)
    return (is_float or (name, results[0]) == ("_to_copy", torch.int64)) and all(
        each.dtype in (torch.float32, torch.bool, whole.get(kind)) and 0 not in each.shape for each in call.inputs
    )


def mixed(graph: Record) -> list[Callable[[], object]] | None:
    """What to call in turn, in place of a bound record. None if its values are too large for that to pay."""
    calls = with_addends([call for call in graph.calls if _computes(call)])
    if (tensor := _placed(graph, calls)) is None:
        return None

    def operand(value: Value) -> Operand:
        return Operand(value.shape, value.stride, value.dtype, 0, tensor(value).data_ptr())

    parts: list[Callable[[], object]] = []
    program, copied = None, 0
    for call in calls:
        if _has_kernel(call, operand):
            if program is None:
                parts.append(functools.partial(_run, program := Program(), np.zeros((1, 6), np.int64)))
            write(program, call, operand)
        elif "addend" in call.kwargs or torch.Tag.inplace_view in call.operator.tags:
            return None
        else:
            given = {value.storage for value in call.inputs}
            results = [None if not value or value.storage in given else tensor(value) for value in call.outputs]
            parts.append(functools.partial(_call, call.operator, *call.given(tensor), results))
            program, copied = None, copied + sum(each.nbytes for each in results if each is not None)
    return parts if copied <= BYTES_A_CALL * len(graph.calls) else None


def _computes(call: Call) -> bool:
    given = {value.storage for value in call.inputs}
    return call.writes or not all(value is None or value.storage in given for value in call.outputs)


def _has_kernel(call: Call, operand: Callable[[Value], Operand]) -> bool:
    """A program's truth values are floats, which torch couldn't share."""
    name, values = call.name.removesuffix("_"), [*call.inputs, *filter(None, call.outputs)]
    if name not in RULES or name in FASTER_IN_TORCH or any(value.dtype == torch.bool for value in values):
        return False
    if not has_types(call, name):
        return False
    try:
        write(Program(), call, operand)
    except NoKernel:
        return False
    return True


def _placed(graph: Record, calls: list[Call]) -> Callable[[Value], Tensor] | None:
    """The tensor for each value, unless they don't fit. Memory that was freed last is taken first."""
    homes = {
        value.storage: (tensor.untyped_storage(), (int(tensor.storage_offset()) - value.offset) * tensor.itemsize)
        for value, tensor in graph.constants.items()
    }
    last_use = {value.storage: call for call in calls for value in (*call.inputs, *call.outputs) if value}
    sizes, free, end = dict[int, int](), collections.defaultdict[int, list[int]](list), 0
    for call in calls:
        for value in call.outputs:
            if value and value.storage not in homes:
                if not free[size := -(-value.storage_bytes // LINE) * LINE]:
                    free[size].append(end)
                    end += size
                homes[value.storage], sizes[value.storage] = (_memory().untyped_storage(), free[size].pop()), size
        for storage in dict.fromkeys(value.storage for value in (*call.inputs, *call.outputs) if value):
            if last_use[storage] is call and storage in sizes:
                free[sizes[storage]].append(homes[storage][1])

    def tensor(value: Value) -> Tensor:
        storage, start = homes[value.storage]
        offset = start // value.dtype.itemsize + value.offset
        return torch.empty(0, dtype=value.dtype).set_(storage, offset, value.shape, value.stride)

    return tensor if end <= MEMORY else None


@functools.cache
def _memory() -> Tensor:
    """All records share it, since none keeps a value from one replay to the next. Pages cost nothing until used."""
    return torch.empty(MEMORY, dtype=torch.uint8)


def _run(program: Program, slots: np.ndarray) -> None:
    run_steps(np.array([[program.address, program.length, 0, 0]]), slots)


def _call(operator: Any, args: list[Any], kwargs: dict[str, Any], homes: Sequence[Tensor | None]) -> None:
    for home, result in zip(homes, as_list(operator(*args, **kwargs)), strict=False):
        if home is not None:
            home.copy_(result)
