"""What a record can't see: the Python values within reach of a module or a function, and whether they change.

In reach are the attributes of layers and of the user's objects, the variables that the user's functions close over or
name, and what lists and dictionaries among those hold.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator.record.reach import is_users, names_in
from simulator.torch_internals import version_of

PLAIN = (int, float, str, bytes, bool, type(None), np.generic)
LONGEST = 1024
"""Of a longer list, only the length is watched; of a longer dictionary, so many items; of a longer array, nothing."""


class _Place(NamedTuple):
    path: str
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]
    saved: dict[Any, Any]
    is_whole: bool
    """Whether it goes by one name, as a list does."""

    def name(self, key: Any) -> str:
        return f"{self.path}.{'' if self.is_whole else key}".strip(".")


_GONE = object()
# The global generators, as `from random import random` reaches one. They are seeded for each client.
_SEEDED = random.random.__self__, np.random.mtrand._rand, torch.default_generator  # type: ignore[attr-defined]


class PythonState:
    def __init__(self, *roots: object, without: Collection[str] = ()) -> None:
        """`without` are methods that won't be called. Then only what other code names counts, of an object that has
        such a method or merely holds settings."""
        self._without, self._names, self._doubtful = without, set[str](), dict[str, str]()
        self._places: list[_Place] = []
        self._versions: list[tuple[str, Tensor, int]] = []
        self.generators: set[str] = set()
        self._seen: dict[int, object] = {}
        for root in roots:
            self._visit(root, "", ())

    def is_as_it_was(self) -> bool:
        """Tensors included."""
        return not any(self._changes()) and all(version_of(tensor) == version for _, tensor, version in self._versions)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: tensor for path, tensor, _ in self._versions}

    def changed(self, only_values: bool = False) -> list[str]:
        """`only_values` leaves out what has become an object of another kind, such as an open file."""
        values = (*PLAIN, Tensor, np.ndarray, list, tuple, dict)
        names = [place.name(key) for place, key, new in self._changes() if isinstance(new, values) or not only_values]
        names += [path for path, tensor, version in self._versions if version_of(tensor) != version]
        reads_any = not self._names.isdisjoint(("getattr", "vars", "__dict__", "asdict"))
        unread = tuple(f"{path}." for path, name in self._doubtful.items() if not (reads_any or name in self._names))
        return [name for name in names if not f"{name}.".startswith(unread)]

    def changed_numbers(self) -> Iterator[tuple[str, Any, Any, Callable[[Any], object]]]:
        """Each one's name, what it was, what it is, and how to set it."""
        for place, key, new in list(self._changes()):
            if type(new) in (int, float) and type(old := place.saved.get(key)) in (int, float) and not place.is_whole:
                yield place.name(key), old, new, functools.partial(place.write, key)

    def undo(self) -> str | None:
        """Put back what has changed, and name one such thing. A tensor that is only stored is left: a record shows
        whether it is ever read."""
        changes = [(place, key) for place, key, new in self._changes() if not isinstance(new, Tensor)]
        for place, key in changes:
            place.write(key, place.saved.get(key, _GONE))
        return next((place.name(key) for place, key in changes), None)

    def _changes(self) -> Iterator[tuple[_Place, Any, Any]]:
        for place in self._places:
            now, saved = place.read(), place.saved
            if len(now) != len(saved) or not all(map(operator.is_, now.values(), saved.values())):
                for key in {**saved, **now}:
                    new, old = now.get(key, _GONE), saved.get(key, _GONE)
                    is_same = new is old or (type(new) is type(old) and isinstance(new, PLAIN) and new == old)
                    if not is_same and not str(key).startswith("_flat_weight"):  # A recurrent layer's own lists.
                        yield place, key, new

    def _watch(
        self, path: str, read: Callable[[], dict[Any, Any]], write: Any, names: tuple[str, ...], is_whole: bool = False
    ) -> None:
        self._places.append(place := _Place(path, read, write, read(), is_whole))
        for key, value in place.saved.items():
            if not isinstance(value, PLAIN) and key not in ("_parameters", "_buffers", "_flat_weights"):
                self._visit(value, path if key == "_modules" else f"{path}.{key}", names)

    def _watch_whole(self, path: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._watch(path, lambda: {"": pickle.dumps(read())}, lambda _, saved: write(pickle.loads(saved)), ())

    def _watch_generator(self, path: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.generators.add(path.strip("."))
        self._watch_whole(path, read, write)

    def _watch_attributes(self, path: str, owner: Any, names: tuple[str, ...], is_chosen: Any = None) -> None:
        space = owner if isinstance(owner, dict) else vars(owner)

        def write(key: Any, value: Any) -> None:
            if isinstance(owner, type):
                delattr(owner, key) if value is _GONE else setattr(owner, key, value)
            else:
                space.pop(key) if value is _GONE else space.update({key: value})

        read = space.copy if is_chosen is None else lambda: {key: space[key] for key in is_chosen if key in space}
        self._watch(path, read, write, names)

    def _visit(self, value: Any, path: str, names: tuple[str, ...]) -> None:
        """`names` are those that the code which has led here uses."""
        if isinstance(value, PLAIN) or id(value) in self._seen or any(value is each for each in _SEEDED):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._versions += [] if value.is_inference() else [(path.strip("."), value, version_of(value))]
        elif isinstance(value, dict):
            if not path.endswith(("_hooks", "_kwargs", "_called")) or value:
                self._watch_attributes(path, value, names, None if len(value) <= LONGEST else list(value)[-LONGEST:])
        elif isinstance(value, list | collections.deque | set | tuple):
            self._visit_items(value, path, names)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._watch_generator(path, value.getstate, value.setstate)
        elif isinstance(value, np.random.RandomState):
            self._watch_generator(path, value.get_state, value.set_state)
        elif isinstance(value, torch.Generator):
            self._watch_generator(path, lambda: value.get_state().numpy(), lambda s: value.set_state(torch.tensor(s)))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._watch_generator(path, lambda: bits.state, functools.partial(setattr, bits, "state"))
        elif isinstance(value, np.ndarray) and value.size <= LONGEST and value.dtype != object:
            self._watch_whole(path, value.copy, functools.partial(np.copyto, value))
        elif isinstance(value, itertools.count):
            self._watch(path, lambda: {"": repr(value)}, lambda *_: None, ())
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit((getattr(value, "__func__", None), value.__self__), path, names)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__, path, names)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path, names)
        elif isinstance(value, types.ModuleType):
            if is_users(value.__name__):
                del self._seen[id(value)]  # Other code may name other parts of it.
                self._watch_attributes(path, value, (), names)
        elif isinstance(value, type):
            for each in (each for each in value.__mro__ if is_users(each.__module__)):
                keys = [key for key in vars(each) if key != "__dict__" and key not in self._without]
                self._watch_attributes(each.__name__, each, names, keys)
        elif isinstance(value, nn.Module | types.SimpleNamespace | argparse.Namespace) or is_users(
            type(value).__module__
        ):
            holds_settings = dataclasses.is_dataclass(value) and type(value).__base__ is object
            holds_settings |= isinstance(value, types.SimpleNamespace | argparse.Namespace)
            if any(holds_settings or hasattr(type(value), method) for method in self._without):
                self._doubtful |= {f"{path}.{key}".strip("."): key for key in getattr(value, "__dict__", ())}
            if hasattr(value, "__dict__"):
                self._watch_attributes(path, value, names)
            self._visit(type(value), path, names)

    def _visit_items(self, items: Any, path: str, names: tuple[str, ...]) -> None:
        before = list(items) if len(items) <= LONGEST else None

        def read() -> dict[Any, Any]:
            return {"": len(items), **dict(enumerate(items if before is not None else ()))}

        def write(key: Any, value: Any) -> None:
            if before is not None:
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(before)

        self._watch(path, read, write, names, is_whole=True)

    def _visit_function(self, function: types.FunctionType) -> None:
        """Ours and a library's only lead to the user's."""
        names, is_own = names_in(function.__code__), is_users(function.__module__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(_contents, name, cell)
            if is_own:
                self._watch("", read, lambda _, value, cell=cell: setattr(cell, "cell_contents", value), names)
            elif callable(inner := read().get(name)):
                self._visit(inner, name, names)
        if is_own:
            self._names.update(names if function.__name__ != "__init__" else ())
            self._visit(function.__defaults__, function.__name__, names)
            self._watch_attributes("", function.__globals__, names, names)


def _contents(name: str, cell: types.CellType) -> dict[str, Any]:
    return {} if cell == types.CellType() else {name: cell.cell_contents}
