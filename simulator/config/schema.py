"""From composed values to the typed config: unknown keys, missing values and wrong types are refused here."""

import functools
import json
import math
import types
import typing
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal

from simulator.choices import Custom, settings_of
from simulator.config.config import GROUPS, Config
from simulator.config.spelling import misspelt
from simulator.errors import ConfigError, nearest

MISSING = "???"
_type_hints = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


def build(values: dict[str, Any]) -> Config:
    return _instance(Config, values, "")


@functools.cache
def is_text(key: str) -> bool:
    """Whether a key holds a path or a name, which is taken as typed."""
    return key != "experiment" and any(
        known == key and str in (hint, *typing.get_args(hint)) for known, hint, _ in every_key()
    )


@functools.cache
def is_names(key: str) -> bool:
    """Whether a key holds a list of such names."""
    return any(known == key and tuple[str, ...] in (hint, *typing.get_args(hint)) for known, hint, _ in every_key())


def unknown_key(key: str, values: dict[str, Any]) -> ConfigError:
    """The refusal of a key that the config with these values lacks."""
    group = key.partition(".")[0]
    if (moved := f"task.{key.partition('.')[2]}") != key and moved[5:] in values.get("task", ()):
        return ConfigError(f"{key}: unknown key. Did you mean {moved}?")
    if owners := [choice for known, _, choice in every_key() if known == key and choice]:
        chosen = values[group]["name"] if group in values else values["name"]
        return ConfigError(f"{key}: not a setting of {group}={chosen}, but of {' or '.join(owners[:3])}")
    return misspelt(key)


def _hints(kind: Any) -> dict[str, Any]:
    hints = _type_hints(kind)
    return {field.name: hints[field.name] for field in settings_of(kind) if field.name != "arguments"}


def every_key() -> Iterator[tuple[str, Any, str | None]]:
    """Each key, its type, and the choice that has it, if it depends on one."""

    def below(key: str, hint: Any, choice: str | None) -> Iterator[tuple[str, Any, str | None]]:
        if not is_dataclass(hint):
            yield key, hint, choice
        for inner, of in _hints(hint).items() if is_dataclass(hint) else ():
            yield from below(f"{key}.{inner}", of, choice)

    for key, hint in _hints(Config).items():
        for name, kind in GROUPS.get(key, {"": hint}).items():
            yield from below(key, kind, f"{key}={name}" if name else None)


def _instance(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    hints = _hints(kind)
    others = {key: value for key, value in values.items() if key not in hints}
    if others and not issubclass(kind, Custom):
        raise unknown_key(f"{prefix}{next(iter(others))}", values)
    arguments = {key: _value(hint, values.get(key, MISSING), prefix + key) for key, hint in hints.items()}
    return kind(**arguments, arguments=others) if issubclass(kind, Custom) else kind(**arguments)


def _value(hint: Any, value: Any, key: str) -> Any:
    if value == MISSING:
        raise ConfigError(f"{key}: needs a value, as in {key}=...")
    if is_dataclass(hint):
        if not isinstance(value, dict):
            raise ConfigError(f"{key}={_shown(value)}: is a section, whose keys are {', '.join(_hints(hint))}")
        if key in GROUPS:
            name = str(value.get("name"))
            if name not in GROUPS[key]:
                raise ConfigError(f"{key}={name}: unknown {key}. {nearest(name, GROUPS[key])}")
            hint = GROUPS[key][name]
        return _instance(hint, value, f"{key}.")
    try:
        return _converted(hint, value)
    except ValueError as limits:
        options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else ()
        others = [described(each) for each in options if typing.get_origin(each) is not Annotated]
        raise ConfigError(f"{key}={_shown(value)}: must be {' or '.join([*others, str(limits)])}") from None
    except TypeError:
        words = list(_words(hint))
        typed = next((item for item in (value if isinstance(value, list) else [value]) if item not in words), None)
        advice = f". {nearest(typed, words, otherwise=())}" if words and isinstance(typed, str) else ""
        raise ConfigError(f"{key}={_shown(value)}: must be {described(hint)}{advice}".rstrip(". ")) from None


def _converted(hint: Any, value: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in options:
            try:
                return _converted(option, value)
            except TypeError:
                continue
    elif origin is Annotated:
        if not options[1].holds(number := _converted(options[0], value)):
            raise ValueError(str(options[1]))
        return number
    elif origin is Literal:
        if any(value == option and type(value) is type(option) for option in options):
            return value
    elif origin is tuple:
        if isinstance(value, list):
            return tuple(_converted(options[0], item) for item in value)
    elif origin is dict:
        if isinstance(value, dict):
            return value
    elif hint is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif type(value) is hint and value != "" and (hint is not int or abs(value) < 2**63):
        return value
    raise TypeError


def _words(hint: Any) -> Iterator[str]:
    for option in typing.get_args(hint):
        yield from [option] if isinstance(option, str) else _words(option)


def described(hint: Any) -> str:
    options = typing.get_args(hint)
    if typing.get_origin(hint) is tuple:
        return f"a list in brackets (each item {described(options[0])})"
    if typing.get_origin(hint) is Annotated:
        return described(options[0])
    if typing.get_origin(hint) is dict:
        return "a section"
    if options:
        return " or ".join(map(described, options))
    names = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text", type(None): "null"}
    return str(names.get(hint, hint))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
