"""Following the defaults lists of a user's preset ahead of Hydra, which sees neither a loop nor a flood."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

import yaml

from simulator.config import catalog
from simulator.errors import ConfigError
from simulator.runs.yaml_limits import checked_yaml

MOST_INCLUDES = 200


def check_includes(preset: str) -> None:
    """Also checks the aliases of each file that it reaches."""
    count = 0

    def visit(name: str, trail: list[Path]) -> None:
        nonlocal count
        files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in catalog.folders)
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

    visit(f"experiment/{preset}", [])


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
