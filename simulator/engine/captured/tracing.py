"""What a step asks of the device: its operators, with their numbers and the memory that they read.

A graph freezes just that. So a replay stands for a call of the step for as long as their traces are equal.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
LIBRARIES = ("builtins", "simulator", "torch", "transformers")


class Trace(TorchDispatchMode):
    """Of the block that it is entered for, which may write only to its own tensors and to the `writable` ones."""

    def __init__(self, device: torch.device, writable: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self.obstacle: str | None = None
        """The first thing that no graph can hold."""
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        """Each other tensor that it has written to, and what that held before."""
        self._device, self._writable = device, set(map(_memory, writable))
        self._made: dict[int, int] = {}
        """For the memory that the block has allocated: the number of the call that did."""
        self._older: dict[int, Any] = {}
        """The other memory that it uses, kept so that no new tensor takes its place."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        is_literal = operator.overloadpacket is aten.lift_fresh
        self.calls.append((operator, *(self._described(value, is_literal) for value in given)))
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            self._save_written(operator, args, kwargs or {})
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = ([each for each in tree if isinstance(each, Tensor)] for tree in (given, tree_leaves(result)))
        read = set(map(_memory, inputs))
        self._made |= {key: len(self.calls) for key in map(_memory, outputs) if is_literal or key not in read}
        self.obstacle = self.obstacle or self._obstacle(operator, inputs, outputs)
        return result

    def difference(self, captured: "Trace") -> str | None:
        """In words, how this call of the step differs from the one that was captured."""
        for now, then in zip(self.calls, captured.calls, strict=False):
            if now[0] != then[0] or len(now) != len(then):
                return f"it calls {_name(now[0])} where it called {_name(then[0])}"
            for new, old in zip(now, then, strict=True):
                if new != old and isinstance(new, tuple):
                    return f"{_name(now[0])} is given a tensor that has been replaced since the capture"
                if new != old:
                    return f"{_name(now[0])} is given the Python value {new}, and was captured with {old}"
        return None if len(self.calls) == len(captured.calls) else "its number of operators changes"

    def _save_written(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        declared = operator._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for tensor in (each for each in tree_leaves(written) if isinstance(each, Tensor) and each.numel()):
            if _memory(tensor) not in self._made and _memory(tensor) not in self._writable:
                self.overwritten.append((tensor.detach(), tensor.detach().clone()))
                self.obstacle = self.obstacle or f"it changes a tensor that is not the model's, in {_name(operator)}"

    def _described(self, value: Any, is_literal: bool) -> Any:
        if isinstance(value, torch.Generator):
            self.obstacle = self.obstacle or "it draws from a generator of its own"
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float) else str(type(value))
        is_older_on_host = (key := _memory(value)) not in self._made and value.is_cpu and self._device.type != "cpu"
        if not value.dim() and (is_older_on_host or (is_literal and value.is_cpu)):
            return repr(value.item())
        if key in self._made or is_literal or not value.numel():
            return self._made.get(key), value.shape, value.dtype
        self._older[key] = value.untyped_storage()
        return key, value.storage_offset(), value.shape, value.stride(), value.dtype

    def _obstacle(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> str | None:
        on_device = [tensor for tensor in (*inputs, *outputs) if tensor.device.type == self._device.type]
        if not on_device:
            return None
        packet = operator.overloadpacket
        reads = torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
        if reads and (packet is not aten.index or any(index.dtype == torch.bool for index in inputs[1:])):
            return f"it needs a tensor's values on the host, in {_name(operator)}"
        if packet is aten.lift_fresh:
            copies = bool(inputs[0].dim()) or not inputs[0].is_cpu
        else:
            on_host = [tensor for tensor in (*inputs, *outputs) if tensor.device.type != self._device.type]
            copies = any(tensor.dim() or packet in (aten.copy_, aten._to_copy) for tensor in on_host)
        return "it copies a tensor between the host and the device" if copies else None


def _memory(tensor: Tensor) -> int:
    return int((tensor.untyped_storage() if tensor.layout == torch.strided else tensor)._cdata)


def _name(operator: Any) -> str:
    name = str(operator.overloadpacket.__name__)
    return "item" if name == "_local_scalar_dense" else name


def python_values(module: nn.Module) -> list[Any]:
    """What the user's layers can see by name in their attributes, classes and globals, and one level inside those.

    It is far cheaper than a trace, and tells when to take one: a callback may have changed such a value.
    """
    found: list[Any] = []
    for layer in module.modules():
        kind: Any = type(layer)
        names, spaces = _names_in_reach(kind)
        values = [space[name] for space in (vars(layer), *spaces) for name in names if name in space]
        for value in list(values):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            values += value if isinstance(value, list) else [inner[name] for name in names if name in inner]
        found += [value if isinstance(value, int | float | str) else id(value) for value in values]
    return found


@functools.cache
def _names_in_reach(kind: Any) -> tuple[list[str], list[Any]]:
    """The names that a class's own methods use, and the namespaces in which they may find them."""
    classes = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in LIBRARIES]
    methods = [value for each in classes for value in vars(each).values() if inspect.isfunction(value)]
    words = {word for method in methods for word in (*method.__code__.co_names, *method.__code__.co_consts)}
    spaces = [*map(vars, classes), *{id(method.__globals__): method.__globals__ for method in methods}.values()]
    return sorted(word for word in words if isinstance(word, str)), spaces
