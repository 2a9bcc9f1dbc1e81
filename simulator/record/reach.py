"""Which code is the user's, and which variables and attributes it can reach by name."""

import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_VALUES = (int, float, str, type(None), list, tuple, dict, set)


@functools.cache
def is_users(module: str | None) -> bool:
    if module is None or module.partition(".")[0] in ("__main__", "simulator", "torch", *sys.stdlib_module_names):
        return module == "__main__"
    file = str(getattr(sys.modules.get(module), "__file__", ""))
    return not file.startswith(_INSTALLED) and {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@functools.cache
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Of the globals, attributes and imports that it and its inner functions use."""
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in names_in(each)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def globals_of(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each that it names, with its namespace: the function's own, or that of a module of the user's which it names."""
    names, spaces = names_in(function.__code__), [function.__globals__]
    for space in spaces:
        found = [name for name in names if name in space and not name.startswith("__")]
        yield from ((space, name) for name in found)
        for value in [*(space[name] for name in found), *map(sys.modules.get, names)]:
            is_module = isinstance(value, types.ModuleType) and is_users(value.__name__)
            if is_module and all(vars(value) is not each for each in spaces):
                spaces.append(vars(value))


def members_of(kind: type) -> dict[str, Any]:
    """A class's own methods and attributes, less what Python and libraries keep in it."""
    return {
        name: value
        for name, value in vars(kind).items()
        if not isinstance(value, types.MemberDescriptorType)
        and (name[0] != "_" or isinstance(value, _METHODS) or (name[1:2] != "_" and isinstance(value, _VALUES)))
    }


def contents_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that it closes over."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if not is_empty(cell)}


def is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()
