"""A hash of an object as it stands in memory: its attributes, its code, and the variables that this code names.

It is the same in another process of the same Python. What says how training starts does not count, since runs that
differ in that alone are averaged: a model's weights, generators, and whatever is called `seed`.
"""

import argparse
import bisect
import contextlib
import dis
import functools
import hashlib
import random
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.record import reach
from simulator.torch_internals import layer_table

PLAIN = (int, float, complex, str, bytes, type(None), types.EllipsisType, np.generic)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MOST_NUMBERS = 32

_as_before: dict[tuple[str, str], str | None] = {}
"""By a variable's path and its hash after a run, its hash before; None if it was not there."""


class State:
    def __init__(self, value: object, before: "State | None" = None, is_model: bool = False) -> None:
        """`before` is the same object's state when a run began.

        What has changed since is a cache or a log. It will count as it was, so that the object stays the same one.
        """
        self.numbers: dict[str, float] = {}
        """The first few among its variables, by which people can tell it from another."""
        self._before, self._hashes = before, dict[str, str | None]()
        self._seen: dict[int, tuple[object, str]] = {}
        weights = [*value.parameters(), *value.buffers()] if is_model and isinstance(value, nn.Module) else []
        # A buffer of one number is as a rule a setting, such as a temperature.
        weights = [each for each in weights if not nn.parameter.is_lazy(each)]
        self._weights = {_memory(each) for each in weights if isinstance(each, nn.Parameter) or each.shape != ()}
        self.hash = self._whole(value, getattr(value, "__qualname__", type(value).__qualname__))[:8]

    def _whole(self, value: object, path: str) -> str:
        """What holds a file, a lock or a connection, as a logger does, is known by its class alone."""
        try:
            return self._of(value, path)
        except Exception:
            return _hashed(type(value).__qualname__)

    def _variables(self, variables: Mapping[str, Any], path: str, are_shown: bool = True) -> Iterator[str]:
        for name, value in sorted(variables.items(), key=lambda item: item[0]):
            if name.lower() == "seed":
                continue
            place = f"{path}.{name}"
            found = self._whole(value, place)
            if self._before and found != (was := self._before._hashes.get(place)):
                _as_before[place, found] = was
            self._hashes[place] = kept = _as_before.get((place, found), found)
            if kept:
                yield f"{name}={kept}"
            if kept == found and are_shown and name[0] != "_" and len(self.numbers) < MOST_NUMBERS:
                number = value.item() if isinstance(value, np.generic) else value
                if isinstance(number, int | float) and abs(number) < float("inf"):
                    self.numbers.setdefault(name, number)

    def _of(self, value: Any, path: str) -> str:
        if isinstance(value, PLAIN):
            plain = value.item() if isinstance(value, np.generic) else value
            return _hashed(repr(plain))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            try:
                self._seen[id(value)] = value, _hashed(*self._parts(value, path))
            except Exception:
                del self._seen[id(value)]
                raise
        return self._seen[id(value)][1]

    def _each(self, values: Iterable[object], path: str) -> list[str]:
        return [self._of(value, f"{path}.{place}") for place, value in enumerate(values)]

    def _parts(self, value: Any, path: str) -> Iterable[object]:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            is_plain = not value.dtype.hasobject
            return value.dtype, value.shape, _bytes_of(value) if is_plain else self._each(value.flat, path)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            if not reach.is_users(value.__module__):
                return value.__module__, value.__qualname__
            members = self._variables(reach.members_of(value), value.__qualname__)
            return value.__qualname__, *members, *self._each(value.__bases__, path)
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, GENERATORS):
            return [type(value).__qualname__]
        if isinstance(value, property):
            return self._each([value.fget, value.fset], path)
        if isinstance(value, functools.cached_property):
            return [self._of(value.func, path)]
        if isinstance(value, types.MethodType):
            return self._each([value.__func__, value.__self__], path)
        if isinstance(value, functools.partial):
            return *self._each([value.func, value.args], path), *self._variables(value.keywords, path)
        if isinstance(value, set | frozenset):
            return sorted(self._of(each, path) for each in value)
        if isinstance(value, list | tuple):
            return self._each(value, path)
        if isinstance(value, dict):
            if all(isinstance(key, str) and key for key in value):
                return self._variables(dict(value), path, are_shown=False)
            return self._each(value.items(), path)
        return self._object(value, path)

    def _object(self, value: Any, path: str) -> Iterator[object]:
        yield self._of(kind := type(value), path)
        if isinstance(value, nn.Module):
            yield from self._variables(_settings_of(value), path, reach.is_users(kind.__module__))
        elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            yield self._of(value.__wrapped__, path)
        elif reach.is_users(kind.__module__) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
            slots = (name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if name[:2] != "__")
            own = {name: getattr(value, name, None) for name in slots}
            yield from self._variables(own | getattr(value, "__dict__", {}), path)
        elif isinstance(value, torch.dtype | torch.device | types.BuiltinFunctionType | np.ufunc):
            yield getattr(value, "__name__", value)
        elif isinstance(reduced := value.__reduce_ex__(4), str):
            yield reduced
        else:  # What a pickle would hold of it.
            state = reduced[2] if len(reduced) > 2 else None
            items = [list(each) for each in reduced[3:5] if each is not None]
            yield from self._each([reduced[1], list(state.items()) if isinstance(state, dict) else state, items], path)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        name, closed_over = function.__qualname__, reach.contents_of(function)
        if not reach.is_users(function.__globals__.get("__name__")):
            # A library's decorator leads to the user's function, and what its factory makes has settings.
            kept = {key: each for key, each in closed_over.items() if callable(each) or isinstance(each, PLAIN)}
            yield from (function.__module__, name, *self._variables(kept, name, are_shown=False))
            return
        yield from _instructions(function.__code__)
        yield from self._variables({"": function.__defaults__}, name, are_shown=False)
        yield from self._variables((function.__kwdefaults__ or {}) | closed_over, name)
        for space, key in reach.globals_of(function):
            yield from self._variables({key: space[key]}, space.get("__name__", ""))

    def _tensor(self, tensor: Tensor) -> Iterable[object]:
        if nn.parameter.is_lazy(tensor) or tensor.grad_fn:
            return []
        facts = tensor.dtype, tuple(tensor.shape), tensor.requires_grad
        if _memory(tensor) in self._weights:
            return facts
        flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
        return *facts, _bytes_of(flat.view(torch.uint8).numpy())


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    """Hooks are numbered by the process, and a run sets the mode of all but frozen layers."""
    own = {name: list(each.values()) if _holds_hooks(name, each) else each for name, each in vars(layer).items()}
    if not (weights := list(layer.parameters(recurse=False))) or any(each.requires_grad for each in weights):
        own.pop("training", None)
    own["_order"] = list(layer_table(layer))
    return {name: each for name, each in own.items() if not (isinstance(each, list | dict | set) and not each)}


def _holds_hooks(name: str, value: object) -> bool:
    return name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _instructions(code: types.CodeType) -> Iterator[object]:
    """Without what comments, docstrings and layout change: lines, and the numbers of constants and offsets."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [each.offset for each in steps]
    yield code.co_argcount, code.co_kwonlyargcount
    for step in steps:
        # Python 3.11 doesn't look up the names of a call's keywords.
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            value = bisect.bisect_left(offsets, value)
        elif isinstance(value, types.CodeType):
            value = list(_instructions(value))
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        yield step.opname, value


def _memory(tensor: Tensor) -> int:
    with contextlib.suppress(RuntimeError, ValueError):  # A sparse or a lazy one has none.
        return tensor.untyped_storage().data_ptr()
    return id(tensor)


def _bytes_of(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def _hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
