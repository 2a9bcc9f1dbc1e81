"""What a record can't see: the Python values within reach of a module or a function, and whether they change.

In reach are the attributes of layers and of the user's objects, the variables that the user's functions close over or
name, and what lists and dictionaries among those hold.
"""

import collections
import functools
import itertools
import operator
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

PLAIN = (int, float, str, bytes, bool, type(None), np.generic)
LONGEST = 1024
"""Of a longer list, only the length is watched; of a longer dictionary, so many items; of a longer array, nothing."""
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Place(NamedTuple):
    path: str
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]
    saved: dict[Any, Any]


_GONE = object()


class PythonState:
    def __init__(self, *roots: object) -> None:
        self._places: list[_Place] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._seen: dict[int, object] = {}
        for root in roots:
            self._visit(root, "", ())

    def is_as_it_was(self) -> bool:
        """Tensors included."""
        return not any(self._changes()) and all(tensor._version == version for tensor, version in self._versions)

    def undo(self) -> str | None:
        """Put back what has changed, and name one such thing. A tensor that is only stored is left: a record shows
        whether it is ever read."""
        changes = [(place, key) for place, key, new in self._changes() if not isinstance(new, Tensor)]
        for place, key in changes:
            place.write(key, place.saved.get(key, _GONE))
        return next((f"{place.path}.{key}".strip(".") for place, key in changes), None)

    def _changes(self) -> Iterator[tuple[_Place, Any, Any]]:
        for place in self._places:
            now, saved = place.read(), place.saved
            if len(now) != len(saved) or not all(map(operator.is_, now.values(), saved.values())):
                for key in {**saved, **now}:
                    new, old = now.get(key, _GONE), saved.get(key, _GONE)
                    is_same = new is old or (type(new) is type(old) and isinstance(new, PLAIN) and new == old)
                    if not is_same and not str(key).startswith("_flat_weight"):  # A recurrent layer's own lists.
                        yield place, key, new

    def _watch(self, path: str, read: Callable[[], dict[Any, Any]], write: Any, names: tuple[str, ...]) -> None:
        self._places.append(place := _Place(path, read, write, read()))
        for key, value in place.saved.items():
            if not isinstance(value, PLAIN) and key not in ("_parameters", "_buffers", "_flat_weights"):
                self._visit(value, path if key == "_modules" else f"{path}.{key}", names)

    def _watch_whole(self, path: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._watch(path, lambda: {"": pickle.dumps(read())}, lambda _, saved: write(pickle.loads(saved)), ())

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
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._versions += [] if value.is_inference() else [(value, value._version)]
        elif isinstance(value, dict):
            if not path.endswith(("_hooks", "_kwargs", "_called")) or value:
                self._watch_attributes(path, value, names, None if len(value) <= LONGEST else list(value)[-LONGEST:])
        elif isinstance(value, list | collections.deque | set | tuple):
            self._visit_items(value, path, names)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._watch_whole(path, value.getstate, value.setstate)
        elif isinstance(value, np.random.RandomState):
            self._watch_whole(path, value.get_state, value.set_state)
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._watch_whole(path, lambda: bits.state, functools.partial(setattr, bits, "state"))
        elif isinstance(value, np.ndarray) and value.size <= LONGEST and value.dtype != object:
            self._watch_whole(path, value.copy, functools.partial(np.copyto, value))
        elif isinstance(value, itertools.count):
            self._watch(path, lambda: {"": repr(value)}, lambda *_: None, ())
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit((getattr(value, "__func__", None), value.__self__), path, names)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path, names)
        elif isinstance(value, types.ModuleType):
            if _is_users(value.__name__):
                del self._seen[id(value)]  # Other code may name other parts of it.
                self._watch_attributes(path, value, (), names)
        elif isinstance(value, type):
            for each in (each for each in value.__mro__ if _is_users(each.__module__)):
                self._watch_attributes(each.__name__, each, names, [key for key in vars(each) if key != "__dict__"])
        elif isinstance(value, nn.Module | types.SimpleNamespace) or _is_users(type(value).__module__):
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

        self._watch(path, read, write, names)

    def _visit_function(self, function: types.FunctionType) -> None:
        """Ours and a library's only lead to the user's."""
        names, is_users = _names_in(function.__code__), _is_users(function.__module__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(_contents, name, cell)
            if is_users:
                self._watch("", read, lambda _, value, cell=cell: setattr(cell, "cell_contents", value), names)
            elif callable(inner := read().get(name)):
                self._visit(inner, name, names)
        if is_users:
            self._visit(function.__defaults__, function.__name__, names)
            self._watch_attributes("", function.__globals__, names, names)


def _contents(name: str, cell: types.CellType) -> dict[str, Any]:
    return {} if cell == types.CellType() else {name: cell.cell_contents}


@functools.cache
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@functools.cache
def _is_users(module: str | None) -> bool:
    if module is None or module.partition(".")[0] in ("simulator", "torch", *sys.stdlib_module_names):
        return module == "__main__"
    return not str(getattr(sys.modules.get(module), "__file__", "")).startswith(_INSTALLED)
