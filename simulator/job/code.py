"""Hashes of the user's code that a config names. Stored runs have them, so the way they are made must not change.

Comments, docstrings and layout don't count, nor do a file's other classes and functions unless the named one uses them.
Imported modules count whole, unless they are installed packages.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from simulator.choices import LIVE, locate
from simulator.runtime.pinned import pinned

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# With these, code can reach a definition without naming it.
DYNAMIC = {"globals", "eval", "exec", "vars", "__name__"}
OURS = Path(__file__).resolve().parents[1]

_sources: dict[Path, tuple[object, bytes]] = {}
"""Each loaded module's spec and source. A sweep goes on with the code that it loaded, even if the file is edited."""


def code_hashes(names: list[str]) -> dict[str, str]:
    """By dotted name. The code must have been loaded."""
    texts: dict[str, list[str]] = {}
    for name in names:
        if not name.startswith(LIVE):
            texts[name] = _named(name)
        elif name != f"{LIVE}data":  # Data has a hash of its content.
            texts |= _live(locate(name, name))
    return {name: hashlib.sha256("\0".join(own).encode()).hexdigest()[:8] for name, own in texts.items() if own}


def _named(name: str) -> list[str]:
    """The code behind `module.attribute`, and that of the user's modules which it imports."""
    parts = name.split(".")
    depth = next((n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in sys.modules), 0)
    waiting, texts = [".".join(parts[:depth])] if depth else [], dict[str, str]()
    while waiting:
        module, is_first = waiting.pop(), not texts
        file = None if module in texts else _file_of(module)
        if file is None or file.is_relative_to(OURS) or (_is_installed(file) and not is_first):
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            tree = _parsed(_source(module, file))
            tree.body = _used(tree.body, parts[depth]) if is_first else tree.body
            texts[module] = ast.unparse(tree)
            waiting += _imports(tree, module if file.stem == "__init__" else module.rpartition(".")[0])
    return [texts[module] for module in sorted(texts)]


def _live(value: Any) -> dict[str, list[str]]:
    """An object's functions alone: the script around them holds the seed and the other overrides too."""
    value = value.func if isinstance(value, functools.partial) else value
    owners = [value]
    if not inspect.isroutine(value):
        layers = value.modules() if isinstance(value, nn.Module) else [value]
        kinds = (each if isinstance(each, type) else type(each) for each in layers)
        owners = list(dict.fromkeys(base for kind in kinds for base in kind.__mro__))
    texts: dict[str, list[str]] = {}
    for owner in owners:
        for function in vars(owner).values() if isinstance(owner, type) else [owner]:
            with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError):
                file = Path(inspect.getfile(function := inspect.unwrap(function))).resolve()
                if inspect.isfunction(function) and function.__name__ != "<lambda>" and _is_users(file):
                    text = ast.unparse(_parsed(textwrap.dedent(inspect.getsource(function))))
                    texts.setdefault(f"{owner.__module__}.{owner.__qualname__}", []).append(text)
    return texts


def _used(body: list[ast.stmt], name: str) -> list[ast.stmt]:
    """A module's statements, less the definitions and imports that neither `name` nor the others need."""
    body = [each for each in body if not (isinstance(each, ast.If) and "__main__" in ast.unparse(each.test))]
    bound = {statement: _bound(statement) for statement in body}
    needed, kept = {name}, set[ast.stmt]()
    while more := [each for each in body if each not in kept and (not bound[each] or bound[each] & needed)]:
        kept.update(more)
        needed |= {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    return body if needed & DYNAMIC else [each for each in body if each in kept]


def _bound(statement: ast.stmt) -> set[str]:
    """The names that it defines, if it does no more than that. A decorator may enter a definition in a registry."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in statement.names} - {"*"}
    return {statement.name} if isinstance(statement, DEFINITIONS) and not statement.decorator_list else set()


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Every name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (name for each in node.names for name in (each.name, each.name.partition(".")[0]))
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{each.name}" for each in node.names))


def _file_of(module: str) -> Path | None:
    """Found without importing anything, since a function may import it only later."""
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    files = [Path(spec.origin)] if spec and spec.origin and not rest else []
    for folder in (spec.submodule_search_locations or ()) if spec and rest else ():
        files += [Path(folder, *rest, "__init__.py"), Path(folder, *rest).with_suffix(".py")]
    return next((file.resolve() for file in files if file.suffix == ".py" and file.is_file()), None)


def _is_installed(file: Path) -> bool:
    in_library = file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _is_users(file: Path) -> bool:
    return not file.is_relative_to(OURS) and not _is_installed(file)


def _source(module: str, file: Path) -> bytes:
    if (known := pinned().get(module)) and known[0] == file:
        return known[1]
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None or file not in _sources or _sources[file][0] is not spec:
        _sources[file] = spec, file.read_bytes()
    pinned()[module] = file, _sources[file][1]
    return _sources[file][1]


def _parsed(source: str | bytes) -> ast.Module:
    """Without docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)):
            node.body = [s for s in node.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return tree
