"""Refusing a mistyped key or choice. It needs only the files in conf/, so the answer comes before torch has loaded."""

import difflib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from simulator.config import catalog
from simulator.errors import ConfigError, nearest


def check(words: list[str]) -> None:
    """Refuse what no built-in choice knows. Whatever a saved run or a user's class might accept is left for later."""
    if not all("=" in word for word in words) or any(word.lstrip("+").startswith("resume=") for word in words):
        return
    groups, open_sections = catalog.groups(), {"callbacks", "hydra"}
    settings = [(word.partition("=")[0], word.partition("=")[2]) for word in words]
    for key, text in settings:
        if (group := key.lstrip("+")) not in groups:
            continue
        if "custom" in text or not re.fullmatch(r"\w+", text):
            open_sections.add(group)
        elif text not in catalog.options(group):
            raise unknown_choice(group, text)
    for key, _ in settings:
        if not re.fullmatch(r"[\w.]+", key) or key.partition(".")[0] in open_sections or key in groups:
            continue
        # A key that has moved to the task gets other advice.
        if not any(_overlap(known, key) or known == f"task.{key.partition('.')[2]}" for known in known_keys()):
            raise misspelt(key)


def unknown_choice(group: str, text: str) -> ConfigError:
    return ConfigError(f"{group}={text}: unknown {group}. {nearest(text, catalog.options(group))}")


def misspelt(key: str) -> ConfigError:
    """The refusal of a key that no choice has."""
    keys = {known for known in known_keys() if not known.endswith(".name")} | set(catalog.groups())
    if same_ending := sorted(known for known in keys if known.split(".")[-1] == key.split(".")[-1].lower()):
        depth = min(known.count(".") for known in same_ending)
        likely = [known for known in same_ending if known.count(".") == depth]
        likely.sort(key=lambda known: not known.startswith("local."))
        likely = difflib.get_close_matches(key, likely, 1, 0.9) or likely
        return ConfigError(f"{key}: unknown key. Did you mean {' or '.join(likely)}?")
    siblings = {known for known in keys if known.startswith(f"{key.partition('.')[0]}.")} if "." in key else set()
    top = {known.partition(".")[0] for known in keys}
    return ConfigError(f"{key}: unknown key. {nearest(key, siblings or keys, otherwise=siblings or top)}")


@functools.cache
def known_keys() -> frozenset[str]:
    """The keys of all built-in choices."""
    keys = set(_keys(_read(catalog.CONF / "config.yaml"), ""))
    for group in set(catalog.groups()) - {"experiment"}:
        keys.update(key for file in (catalog.CONF / group).glob("*.yaml") for key in _keys(_read(file), f"{group}."))
    return frozenset(keys - {"defaults"})


def _read(file: Path) -> Any:
    return yaml.safe_load(file.read_bytes())


def _keys(section: dict[str, Any], prefix: str) -> Iterator[str]:
    for key, value in section.items():
        yield from _keys(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [prefix + key]


def _overlap(one: str, other: str) -> bool:
    """Whether one key is the other, or a section that holds it."""
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")
