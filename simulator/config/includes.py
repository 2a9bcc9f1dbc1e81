"""Following a user's defaults lists and interpolations ahead of Hydra, which sets them no bound."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from simulator.config import catalog
from simulator.errors import ConfigError
from simulator.runs.yaml_limits import MOST_REPEATED, checked_yaml

MOST_INCLUDES = 200
REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:\s]+)\s*}")
"""An interpolation that names another key."""
Key = tuple[str, ...]


def check_includes(names: list[str]) -> None:
    """Also checks the aliases of each file that it reaches."""
    count = 0

    def visit(name: str, trail: list[Path]) -> None:
        nonlocal count
        files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in catalog.searched())
        file = next((each.resolve() for each in files if each.is_file()), None)
        if file is None or file.is_relative_to(catalog.CONF):
            return  # Hydra names what is missing.
        if file in trail:
            loop = " > ".join(each.stem for each in [*trail[trail.index(file) :], file])
            raise ConfigError(f"{file}: includes itself through its defaults list ({loop})")
        if (count := count + 1) > MOST_INCLUDES:
            raise ConfigError(f"{trail[0]}: its defaults lists include more than {MOST_INCLUDES} files")
        for included in _included(checked_yaml(file)):
            visit(posixpath.join(posixpath.dirname(name), included).lstrip("/"), [*trail, file])

    for name in names:
        visit(name, [])


def check_interpolations(values: dict[str, Any]) -> None:
    """They can multiply as aliases do. OmegaConf itself names one that recurs or leads nowhere."""
    nodes, repeated = dict(nodes_of(values)), 0

    def follow(key: Key, trail: list[Key]) -> None:
        nonlocal repeated
        value = nodes.get(key)
        if (repeated := repeated + 1) > MOST_REPEATED:
            raise ConfigError(f"{'.'.join(trail[0])}: the interpolations repeat more than {MOST_REPEATED:,} values")
        targets = [(*key, name) for name, _ in _items(value)]
        targets += [referred_to(found, key) for found in REFERENCE.finditer(value)] if isinstance(value, str) else []
        for target in (each for each in targets if each not in trail):
            follow(target, [*trail, target])

    for key in (key for key, value in nodes.items() if isinstance(value, str) and "${" in value):
        try:
            follow(key, [key])
        except RecursionError:
            raise ConfigError(f"{'.'.join(key)}: its interpolations are nested too deeply") from None


def referred_to(reference: re.Match[str], key: Key) -> Key:
    """By a `REFERENCE` in the value of `key`."""
    dots, path = reference.groups()
    return (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))


def nodes_of(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    yield key, value
    for name, inner in _items(value):
        yield from nodes_of(inner, (*key, name))


def _items(value: Any) -> list[tuple[str, Any]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    return [(str(name), inner) for name, inner in pairs]


def _included(content: bytes) -> Iterator[str]:
    """The files of a defaults list, relative to its own group unless they begin with a slash."""
    values = yaml.load(content, yaml.BaseLoader)  # Every value stays text, whatever its tag.
    entries = values.get("defaults") if isinstance(values, dict) else None
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, str):
            yield entry.partition("@")[0]
        for key, options in entry.items() if isinstance(entry, dict) else ():
            group = key.rpartition(" ")[2].partition("@")[0]
            yield from (f"{group}/{option}" for option in (options if isinstance(options, list) else [options]))
