"""Handing the caller's objects to other processes as the caller has them.

Those import the user's modules from their files, which may have been edited since, and which know nothing of a variable
that the caller has set. So functions travel by value, with the globals that they name, and classes with their members.
"""

import contextlib
import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from simulator.choices import Live, users_code
from simulator.errors import ConfigError, one_line
from simulator.job.states import State
from simulator.record import reach
from simulator.torch_internals import hooks_of, with_hooks

FUNCTIONS_OWN = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__annotations__")


class Parcel(Mapping[str, Live]):
    """The objects travel in one piece, so that they still share what they shared."""

    def __init__(self, objects: Mapping[str, Live], named: list[str], has_one_caller: bool) -> None:
        """`named` are the dotted names in the config. Under torchrun every process is a caller, with its modules."""
        self._objects, self._named, self._has_one_caller, self._pickled = dict(objects), named, has_one_caller, b""

    def __getitem__(self, name: str) -> Live:
        return self._opened()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened())

    def __len__(self) -> int:
        return len(self._opened())

    def __getstate__(self) -> dict[str, Any]:
        values = {name: (each.value, hooks_of(each.value)) for name, each in self.items() if each.travels}
        try:
            pickled = self._pickle((values, [_Bindings(_globals_named(self._named))] * self._has_one_caller))
        except Exception as error:
            name = next((self[name].name for name, value in values.items() if not self._fits(value)), "simulator.run")
            raise ConfigError(f"{name}: can't be sent to other processes ({one_line(error)}); use nprocs=1") from None
        empty = {name: Live(each.name, None, each.travels) for name, each in self.items()}
        return vars(self) | {"_objects": empty, "_pickled": pickled}

    def _pickle(self, value: object) -> bytes:
        # Pickling alone would part tensors that share memory.
        torch.save(value, file := io.BytesIO(), sys.modules[__name__] if self._has_one_caller else cloudpickle)
        return file.getvalue()

    def _fits(self, value: object) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._pickle(value))
        return False

    def _opened(self) -> dict[str, Live]:
        if self._pickled:
            with users_code("another process can't make your objects from your files. Reload them, or use nprocs=1"):
                values, _ = torch.load(io.BytesIO(self._pickled), weights_only=False)
            self._objects |= {name: Live(self._objects[name].name, with_hooks(*own)) for name, own in values.items()}
            self._pickled = b""
        return self._objects


@dataclass(frozen=True)
class _Space:
    """Stands for a function's globals."""

    variables: dict[str, Any]


@dataclass(frozen=True)
class _Bindings:
    """Unpickling it sets these globals."""

    places: list[tuple[dict[str, Any], str]]


@dataclass(frozen=True)
class _Unsent:
    """A value that can't be pickled, so the file must give an equal one."""

    hash: str


class Pickler(cloudpickle.Pickler):
    """torch.save looks for this name."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._spaces: dict[int, _Space] = {}
        self._sent: dict[int, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and _is_users(value):
            own = {name: getattr(value, name) for name in FUNCTIONS_OWN} | vars(value)
            is_wrapper = _module_of(value.__globals__) and not reach.is_users(value.__globals__["__name__"])
            needs = () if is_wrapper else (_submodules(value), _Bindings(list(reach.globals_of(value))))
            made = value.__code__, self._space(value.__globals__), value.__closure__
            return _function, made, (own, needs), None, None, _fill
        if isinstance(value, functools._lru_cache_wrapper) and _is_users(value.__wrapped__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, types.CellType):
            own = {} if reach.is_empty(value) else {"cell_contents": value.cell_contents}
            return _cell, (), (own, ()), None, None, _fill
        if isinstance(value, type) and reach.is_users(value.__module__) and _is_importable(value):
            members = {name: self._sendable(each) for name, each in reach.members_of(value).items()}
            return _imported, (value.__module__, value.__qualname__), (members, value.__bases__), None, None, _refit
        if isinstance(value, _Space):
            if module := _module_of(value.variables):
                return vars, (module,)
            return dict, ({key: value.variables.get(key) for key in ("__name__", "__package__", "__file__")},)
        if isinstance(value, _Bindings):
            return _bind, ([self._binding(*place) for place in value.places],)
        return super().reducer_override(value)

    def _space(self, variables: dict[str, Any]) -> _Space:
        return self._spaces.setdefault(id(variables), _Space(variables))

    def _binding(self, variables: dict[str, Any], name: str) -> tuple[_Space, str, object]:
        value = variables[name]
        return self._space(variables), name, self._sendable(value) if _module_of(variables) else value

    def _sendable(self, value: object) -> object:
        if id(value) not in self._sent:
            self._sent[id(value)] = value if _survives_pickling(value) else _Unsent(State(value).hash)
        return self._sent[id(value)]


def _is_users(function: Any) -> bool:
    """Also a library's wrapper of one, which has taken its module's name."""
    return reach.is_users(getattr(function, "__module__", None))


def _module_of(variables: dict[str, Any]) -> types.ModuleType | None:
    """The module with these globals, if another process can import it."""
    module = sys.modules.get(name := variables.get("__name__", ""))
    return module if name != "__main__" and getattr(module, "__dict__", None) is variables else None


def _is_importable(kind: type) -> bool:
    """And can be given other members there, which an enumeration can't."""
    with contextlib.suppress(AttributeError):
        is_loaded = kind.__module__ != "__main__" and kind.__module__ in sys.modules
        return is_loaded and _imported(kind.__module__, kind.__qualname__) is kind and not issubclass(kind, enum.Enum)
    return False


def _globals_named(names: list[str]) -> list[tuple[dict[str, Any], str]]:
    places = []
    for parts in (name.split(".") for name in names):
        depth = next((n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in sys.modules), 0)
        if depth and reach.is_users(module := ".".join(parts[:depth])) and parts[depth] in vars(sys.modules[module]):
            places.append((vars(sys.modules[module]), parts[depth]))
    return places


def _submodules(function: types.FunctionType) -> list[types.ModuleType]:
    """Those that it reaches as attributes of a package, which has them only once they are imported."""
    names = reach.names_in(function.__code__)
    values = [*map(function.__globals__.get, names), *reach.contents_of(function).values()]
    modules = [each for each in values if isinstance(each, types.ModuleType)]
    for module in modules:
        inner = (sys.modules.get(f"{module.__name__}.{name}") for name in names)
        modules += [each for each in inner if each is not None and each not in modules]
    return modules


def _survives_pickling(value: object) -> bool:
    """Only a plain pickle is read back, since one by value would rewrite the caller's classes."""
    if isinstance(value, types.FunctionType | type | types.ModuleType | staticmethod | classmethod | property):
        return True
    with contextlib.suppress(Exception):
        try:
            pickled = pickle.dumps(value)
        except Exception:
            cloudpickle.dumps(value)
        else:
            pickle.loads(pickled)
        return True
    return False


# What the other process calls.


def _imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _function(code: types.CodeType, variables: dict[str, Any], closure: Any) -> types.FunctionType:
    return types.FunctionType(code, variables, closure=closure)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _cell() -> types.CellType:
    return types.CellType()


def _fill(target: object, state: tuple[dict[str, Any], object]) -> None:
    for name, value in state[0].items():
        setattr(target, name, value)


def _refit(kind: type, state: tuple[dict[str, Any], object]) -> None:
    for name in reach.members_of(kind).keys() - state[0].keys():
        delattr(kind, name)
    for name, value in state[0].items():
        if not _is_left(value, vars(kind), name):
            setattr(kind, name, value)


def _bind(bindings: list[tuple[dict[str, Any], str, object]]) -> None:
    for variables, name, value in bindings:
        if not _is_left(value, variables, name):
            variables[name] = value


def _is_left(value: object, variables: Mapping[str, Any], name: str) -> bool:
    if isinstance(value, _Unsent) and State(variables.get(name)).hash != value.hash:
        raise ValueError(f"{name} can't be pickled, and its file gives it another value")
    return isinstance(value, _Unsent)
