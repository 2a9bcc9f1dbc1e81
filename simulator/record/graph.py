"""A record: the operators that a function has called, in order, with the tensors that flow between them."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from simulator.torch_internals import schema_of, storage_id


@dataclass(eq=False, slots=True)
class Value:
    """A tensor in a record, as it was laid out then."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage: int
    """Equal for values that share their memory."""
    storage_bytes: int
    constant: Tensor | None = None
    """The tensor itself, if it is neither an input nor a result: a frozen parameter, for example."""
    identity: Hashable = None
    """What tells a constant from another."""

    @property
    def is_literal(self) -> bool:
        """Whether it is a constant that was made from Python's numbers."""
        return isinstance(self.identity, tuple) and isinstance(self.identity[-1], bytes)


@dataclass(eq=False)
class Call:
    operator: Any
    args: Sequence[Any]
    """With a `Value` in place of each tensor."""
    kwargs: dict[str, Any]
    outputs: list[Value | None]
    writes: bool = False
    """Whether it changes one of its arguments."""

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in leaves([*self.args, *self.kwargs.values()]) if isinstance(leaf, Value)]

    @property
    def output(self) -> Value:
        assert self.outputs[0] is not None
        return self.outputs[0]

    @property
    def name(self) -> str:
        return str(self.operator.__name__.partition(".")[0])

    def named(self) -> dict[str, Any]:
        return named(self.operator, self.args, self.kwargs)

    def given(self, swap: Callable[[Value], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with something else in place of each value."""
        args = list(self.args)
        for place, arg in self._with_values:
            args[place] = swap(arg) if type(arg) is Value else mapped(Value, swap, arg)
        return args, self.kwargs and {key: mapped(Value, swap, arg) for key, arg in self.kwargs.items()}

    @functools.cached_property
    def _with_values(self) -> list[tuple[int, Any]]:
        return [(place, arg) for place, arg in enumerate(self.args) if Value in map(type, as_list(arg))]


Perform = Callable[[Call, list[Any], dict[str, Any]], Any]


@dataclass(eq=False)
class Record:
    inputs: list[Value]
    calls: list[Call]
    outputs: list[Value]
    has_own_backward: bool = False
    """Whether Python has computed something in a backward pass, as a hook or an `autograd.Function` does."""
    sizes_seen: list[object] = field(default_factory=list)
    """The shape of each tensor whose size Python has asked for."""
    _bound: dict[Value, Tensor] = field(default_factory=dict)

    @functools.cached_property
    def constants(self) -> dict[Value, Tensor]:
        used = [*(value for call in self.calls for value in call.inputs), *self.outputs]
        return {value: value.constant for value in used if value.constant is not None} | self._bound

    @functools.cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each call, the values that no later one needs."""
        needed, found = set(self.outputs), []
        for call in reversed(self.calls):
            found.append([value for value in {*call.inputs, *call.outputs} if value and value not in needed])
            needed.update(call.inputs)
        return found[::-1]

    def run(self, given: Mapping[Value, Tensor], perform: Perform | None = None) -> list[Tensor]:
        """The outputs, for a tensor in place of each input. `perform` may stand in for the operators."""
        tensors: dict[Any, Tensor] = {**self.constants, **given}
        for call, spent in zip(self.calls, self.last_uses, strict=True):
            args, kwargs = call.given(tensors.__getitem__)
            result = perform(call, args, kwargs) if perform else call.operator(*args, **kwargs)
            if isinstance(result, Tensor):
                tensors[call.outputs[0]] = result
            else:
                tensors.update(zip(call.outputs, result, strict=False))
            for value in spent:
                del tensors[value]
        return [tensors[value] for value in self.outputs]

    def bound(self, given: Mapping[Value, Tensor]) -> "Record":
        """The same, always on these tensors. Their views are made now, and not in each run."""
        tensors, calls = {**self.constants, **given}, []
        for call in self.calls:
            if call.operator.is_view and call.inputs[0] in tensors:
                args, kwargs = call.given(tensors.__getitem__)
                tensors.update(zip(call.outputs, as_list(call.operator(*args, **kwargs)), strict=True))  # type: ignore[arg-type]
            else:
                calls.append(call)
        return replace(self, inputs=[], calls=calls, _bound=tensors)

    def giving(self, outputs: Sequence[Value]) -> "Record":
        """Only the calls that these outputs need, and those that write."""
        needed, kept = set(outputs), []
        for call in reversed(self.calls):
            if call.writes or not needed.isdisjoint(call.outputs):
                kept.append(call)
                needed.update(call.inputs)
        return replace(self, calls=kept[::-1], outputs=list(outputs))

    def forked(self, inputs: Sequence[Value]) -> "Record":
        """It takes these inputs a second time, and gives its outputs a second time. All else is computed once."""
        copies, calls = {value: replace(value) for value in inputs}, list(self.calls)

        def second(value: Value) -> Value:
            return copies.get(value, value)

        for call in self.calls:
            if not copies.keys().isdisjoint(call.inputs):
                args, kwargs = call.given(second)
                copies.update((value, replace(value)) for value in call.outputs if value)
                calls.append(Call(call.operator, args, kwargs, [value and copies[value] for value in call.outputs]))
        outputs = [*self.outputs, *map(second, self.outputs)]
        return replace(self, inputs=[*self.inputs, *map(copies.__getitem__, inputs)], calls=calls, outputs=outputs)

    def producers(self) -> dict[Value, Call]:
        return {value: call for call in self.calls for value in call.outputs if value}

    def numbering(self) -> Callable[[Value], Hashable]:
        """A name for each value, which it has in any record of the same calls."""
        values = [*self.inputs, *(value for call in self.calls for value in call.outputs)]
        numbers = {value: f"%{number}" for number, value in enumerate(values)}
        return lambda value: numbers.get(value, value.identity)

    def signature(self) -> str:
        """Equal for two records that compute the same."""
        number = self.numbering()
        calls = [(id(call.operator), *call.given(number)) for call in self.calls]
        return repr((calls, list(map(number, self.outputs)), [(each.shape, each.dtype) for each in self.inputs]))


def memory_of(tensor: Tensor) -> tuple[int, int, torch.Size, tuple[int, ...], torch.dtype]:
    """Equal for two tensors that are the same numbers in the same memory. The first stands for their storage."""
    return storage_id(tensor), int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype


def as_list(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def leaves(args: Sequence[Any]) -> Iterator[Any]:
    """An operator's arguments nest only one deep."""
    for arg in args:
        yield from as_list(arg)


def mapped(kind: type, change: Callable[[Any], Any], arg: Any) -> Any:
    """An operator's argument, with everything of one kind changed."""
    if isinstance(arg, tuple | list):
        return [change(each) if isinstance(each, kind) else each for each in arg]
    return change(arg) if isinstance(arg, kind) else arg


def named(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operator's arguments by their names, with the defaults."""
    defaults = _defaults(operator)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@functools.cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema_of(operator).arguments}


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Their places and names."""
    arguments = enumerate(schema_of(operator).arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


@functools.cache
def may_read_values(operator: Any) -> bool:
    """Whether it may turn values into Python's numbers or into a shape."""
    by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return operator is torch.ops.aten._pack_padded_sequence.default or not by_values.isdisjoint(operator.tags)
