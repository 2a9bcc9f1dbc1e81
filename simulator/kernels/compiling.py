"""A record whose every operator has a kernel, as a program that runs with no Python between them.

Each value keeps the layout that it was recorded with. So a view needs no instruction, and a write lands where it did.
"""

import collections
from collections.abc import Callable
from dataclasses import replace

import torch

from simulator.kernels.operators import RULES
from simulator.kernels.program import NoKernel, Operand, Program
from simulator.record.graph import Call, Graph, Value


def has_kernels(graph: Graph) -> bool:
    """Judged by the operators' names alone."""
    return all(call.operator.is_view or call.name.removesuffix("_") in (*RULES, "rand") for call in graph.calls)


def compiled(graph: Graph, places: dict[int, tuple[int, int]]) -> Program | None:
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
    kind = name.partition("_")[0]
    whole = {"index": torch.int64, "nll": torch.int64, "eq": torch.int64, "convolve": torch.uint8}.get(kind)
    results = [value.dtype for value in (call.inputs[:1] if call.writes else call.outputs) if value]
    if kind == "index" and call.inputs[-1].dtype != whole:
        return False
    is_float = results[0] == (torch.bool if name in ("lt", "le", "gt", "ge", "eq") else torch.float32)
    return is_float and all(
        each.dtype in (torch.float32, torch.bool, whole) and 0 not in each.shape for each in call.inputs
    )
