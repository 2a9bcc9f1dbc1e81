"""The same record without any write in place, or any operator that depends on how a tensor lies in memory.

Each value then has one meaning, so calls can be judged, dropped, replaced or run on another layout one by one.
`torch.func.functionalize` does this too, but takes seconds to import what it needs.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from simulator.record.draws import NotRecordable
from simulator.record.graph import Call, Record, Value
from simulator.record.recorder import unrecorded
from simulator.torch_internals import schema_of

aten = torch.ops.aten


def functional(graph: Record) -> tuple[Record, dict[Value, Value]]:
    """Also gives the new value of each input that the record changes. No call is dropped yet."""
    rewriter = _Rewriter()
    for call in graph.calls:
        rewriter.take(call)
    outputs = list(map(rewriter.now, graph.outputs))
    changed = {value: new for value in graph.inputs if (new := rewriter.now(value)) is not value}
    return replace(graph, calls=rewriter.calls, outputs=outputs), changed


class _Rewriter:
    """A write gives the tensor that owns the memory a new value. Its views are then made again when they are read."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._now: dict[Value, Value] = {}
        self._views: dict[Value, tuple[Call, Value]] = {}
        """The call that has made each, and the owner."""
        self._made_from: dict[Value, Value] = {}
        """The owner's value when each view was last made."""

    def now(self, value: Value) -> Value:
        if value in self._views:
            call, owner = self._views[value]
            if self._made_from.get(value) is not self.now(owner):
                self._view(call, owner)
        return self._now.get(value, value)

    def take(self, call: Call) -> None:
        if call.operator.is_view:
            owner = self._views.get(call.inputs[0], (None, call.inputs[0]))[1]
            self._views |= {value: (call, owner) for value in call.outputs if value}
        elif call.writes:
            self._write(call)
        elif call.name == "clone" and call.output.stride == call.inputs[0].stride:
            self._now[call.output] = self.now(call.inputs[0])
        else:
            self.calls.append(Call(call.operator, *call.given(self.now), call.outputs))

    def _add(self, like: Value, operator: Any, *args: Any, **kwargs: Any) -> Value:
        self.calls.append(Call(operator, args, kwargs, [output := replace(like, constant=None)]))
        return output

    def _shaped(self, value: Value, shape: tuple[int, ...]) -> Value:
        like = replace(value, shape=shape, stride=())
        return value if value.shape == shape else self._add(like, aten.view.default, value, list(shape))

    def _view(self, call: Call, owner: Value) -> None:
        if call.name in ("detach", "alias"):
            outputs: list[Any] = [self.now(call.inputs[0])]
        elif call.name == "as_strided":
            found, places = self.now(owner), _places(call.output, owner)
            if places is not None:
                flat, like = self._shaped(found, (math.prod(owner.shape),)), replace(found, shape=places.shape)
                found = self._add(like, aten.index_select.default, flat, 0, places)
            outputs = [self._shaped(found, call.output.shape)]
        else:
            args, kwargs = call.given(self.now)
            self.calls.append(Call(call.operator, args, kwargs, outputs := [v and replace(v) for v in call.outputs]))
        for old, new in zip(call.outputs, outputs, strict=True):
            if old:
                self._now[old], self._made_from[old] = new, self.now(owner)

    def _write(self, call: Call) -> None:
        target, (args, kwargs) = call.kwargs.get("out") or call.args[0], call.given(self.now)
        kwargs = {key: arg for key, arg in kwargs.items() if key != "out"}
        where = {"dtype": target.dtype, "device": target.device}
        if call.name == "copy_" or call.operator is aten.fill_.Tensor:
            new = args[1]
        elif call.name in ("fill_", "zero_"):
            new = self._add(target, aten.full.default, list(target.shape), (*args, 0)[1], **where)
        else:
            new = self._add(target, _out_of_place(call.operator), *args, **kwargs)
        floats = [value.dtype for value in call.inputs if value.dtype.is_floating_point]
        if (new.dtype, new.device) != (target.dtype, target.device) or len(set(floats)) > 1:
            new = self._add(replace(new, **where), aten._to_copy.default, new, **where)
        if new.shape != target.shape:
            new = self._add(target, aten.expand.default, new, list(target.shape))
        if target in self._views:
            owner, size = self._views[target][1], math.prod(target.shape)
            if (places := _places(target, owner)) is not None:
                flat = self._shaped(self.now(owner), (math.prod(owner.shape),))
                new = self._add(flat, aten.index_copy.default, flat, 0, places, self._shaped(new, (size,)))
            target, new = owner, self._shaped(new, owner.shape)
        self._now[target] = new


@functools.cache
def _out_of_place(operator: Any) -> Any:
    def arguments(each: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(each).arguments if argument.name != "out"]

    name = operator.overloadpacket.__name__
    packet = getattr(aten, name.removesuffix("_"), None)
    for other in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if (
            arguments(other) == arguments(operator)
            and not schema_of(other).is_mutable
            and len(schema_of(other).returns) == 1
        ):
            return other
    raise NotRecordable(f"it calls {name}, which has no form that leaves its arguments alone")


def _places(view: Value, owner: Value) -> Value | None:
    """For each entry of a view, its place in the flattened owner of its memory. None if that is all, and in order."""

    def addresses(value: Value) -> torch.Tensor:
        found = torch.tensor([value.offset])
        for size, stride in zip(value.shape, value.stride, strict=True):
            found = (found[:, None] + torch.arange(size) * stride).flatten()
        return found

    with unrecorded():
        wanted, there = addresses(view), addresses(owner)
        if torch.equal(wanted, there):
            return None
        places = torch.full((owner.storage_bytes // owner.dtype.itemsize + owner.offset,), -1)
        places = places.index_copy(0, there, torch.arange(len(there)))[wanted]
        if (places < 0).any():
            raise NotRecordable("it reads past a tensor's own memory, by as_strided")
        places = places.to(owner.device)
    return Value(tuple(places.shape), (1,), 0, places.dtype, places.device, 0, 0, places, (view.shape, view.stride))
