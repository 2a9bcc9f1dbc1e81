"""From settings to a config's values: Hydra composes the groups and the preset, and typed values go on top."""

import copy
import functools
from pathlib import Path
from typing import Any

from simulator.choices import Custom
from simulator.config import backend, catalog, schema
from simulator.config.config import GROUPS
from simulator.config.environment import resolved_but_secrets
from simulator.config.overrides import Override, not_ours
from simulator.config.spelling import unknown_choice
from simulator.errors import ConfigError, nearest
from simulator.runs.migrate import has_seeded_noise

Values = dict[str, Any]


def compose(overrides: list[Override], base: Values | None = None) -> Values:
    """A saved config as `base` takes the place of the preset that it was made from. Another preset replaces it."""
    selections = {s.key: _option(s) for s in overrides if _selects(s)}
    preset = selections.pop("experiment", None)
    if base is None or preset not in (None, base["experiment"]):
        base = _preset(preset) | {"experiment": preset}
    values = copy.deepcopy(base)
    for group, name in selections.items():
        _choose(values, group, name)
    if values["algorithm"]["name"] != base["algorithm"]["name"]:
        values["label"] = None  # It named the other method.
    if selections.get("task", "auto") == "auto":
        _imply_task(values)
    for group, options in GROUPS.items():
        rivals = options[values[group]["name"]].rivals
        if any(
            override.key == f"{group}.{key}" and override.value is not None for override in overrides for key in rivals
        ):
            values[group] |= dict.fromkeys(rivals)
    for override in overrides:
        if not _selects(override):
            _apply(values, override)
    if values["model"]["name"] != base["model"]["name"] and base["local"] == _built_in(None)["local"]:
        _suit_local(values, {override.key for override in overrides})
    return dict(resolved_but_secrets(values))


def with_new_defaults(saved: Values) -> Values:
    """A saved config, with today's default for each key that has been added since."""
    values = copy.deepcopy(_built_in(None))
    for key, value in saved.items():
        if key in GROUPS:
            name = value.get("name") if isinstance(value, dict) else value
            if not isinstance(value, dict) or name not in GROUPS[key]:
                raise ConfigError(f"the saved config has {key}={name}, which this version of fedstack doesn't know")
            values[key] = _defaults(key, value["name"])
        if isinstance(values.get(key), dict) and not isinstance(value, dict):
            raise ConfigError(f"the saved config is damaged: {key} must be a section, not {value}")
        both_sections = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if both_sections else value
    if has_seeded_noise(saved):
        values["data"]["public"] = True
    return values


@functools.cache
def _built_in(preset: str | None) -> Any:
    return backend.compose(preset, True)


def _preset(preset: str | None) -> Values:
    is_users = preset is not None and not catalog.is_built_in("experiment", preset)
    if not (files := [*catalog.primary, *([catalog.file_of("experiment", preset)] if preset and is_users else [])]):
        return dict(_built_in(preset))
    with backend.reading(files[0]):
        values = backend.compose(preset, False)
    if isinstance(values.get("experiment"), dict):
        raise ConfigError(f"{files[-1]}: its first line must be `# @package _global_`")
    for file in catalog.primary:
        if isinstance(own := backend.load(file).get("hydra"), dict) and (others := sorted(own.keys() - {"launcher"})):
            raise not_ours(f"{file}: hydra.{others[0]}")
        values = _built_in(None) | {key: _filled(_built_in(None).get(key), own) for key, own in values.items()}
    for group in GROUPS:
        if not isinstance(values[group], dict):
            advice = f"`- override /{group}: {values[group]}`"
            if catalog.primary:
                advice = f"`- config` and then {advice}"
            raise ConfigError(f"{files[0]}: choose {group} in its defaults list, as {advice}")
        values[group] = _completed(group, values[group], files[0])
    return dict(values)


def _filled(defaults: Any, values: Any) -> Any:
    """A primary config need not include the built-in one. A section that makes its own choice is left as it is."""
    if not (isinstance(defaults, dict) and isinstance(values, dict)) or values.keys() & {"name", "_target_"}:
        return values
    return defaults | {key: _filled(defaults.get(key), value) for key, value in values.items()}


def _defaults(group: str, name: str) -> Any:
    file = catalog.file_of(group, name)
    if file.is_relative_to(catalog.CONF):
        return copy.deepcopy(_shipped(file))
    return _completed(group, backend.load(file), file)


@functools.cache
def _shipped(file: Path) -> Any:
    return backend.load(file)


def _completed(group: str, values: Any, file: Path) -> Values:
    """A section from a user's file, with the defaults of the built-in choice that it names."""
    name = values.get("name", "custom" if "_target_" in values else None) if isinstance(values, dict) else None
    if name not in GROUPS[group]:
        raise ConfigError(f"{file}: {group} needs a `name`. {nearest(str(name), GROUPS[group])}")
    # A section that only names another partition has been merged over `auto`, which leaves the number open.
    values = {key: value for key, value in values.items() if (key, value) != ("clients", None) or group != "partition"}
    return dict(_defaults(group, str(name)) | values)


def _selects(override: Override) -> bool:
    return override.key == "experiment" or (override.key in GROUPS and not isinstance(override.value, dict))


def _option(override: Override) -> str:
    if override.value not in catalog.options(override.key):
        raise unknown_choice(override.key, override.text)
    return str(override.value)


def _choose(values: Values, group: str, name: str) -> None:
    """A preset's values belong to its own choice. Another choice keeps only those that mean the same for all."""
    old = values[group]
    if old["name"] != name:
        untouched, new = _defaults(group, old["name"]), _defaults(group, name)
        kept = [
            key for key in GROUPS[group][new["name"]].shared if key in old and key in new and old[key] != untouched[key]
        ]
        values[group] = new | {key: old[key] for key in kept}


def _imply_task(values: Values) -> None:
    """An algorithm that has one task brings it, and otherwise the data may. Its keys can then be set."""
    algorithm, data = (GROUPS[group][values[group]["name"]] for group in ("algorithm", "data"))
    if task := getattr(algorithm, "task", None) or (values["task"]["name"] == "auto" and data.task):
        _choose(values, "task", task)


def _suit_local(values: Values, typed: set[str]) -> None:
    """A model may bring its own defaults for local training. Its learning rate goes with its optimiser."""
    usual = GROUPS["model"][values["model"]["name"]].usual_local(values["model"])
    if values["local"]["optimizer"] == "sgd" and typed & {"local.optimizer", "local.momentum"}:
        typed |= {"local.optimizer", "local.lr"}
    values["local"] |= {key: value for key, value in usual.items() if not typed & {"local", f"local.{key}"}}


def _apply(values: Values, override: Override) -> None:
    *parents, last = override.key.split(".")
    group = (*parents, last)[0]
    is_open = bool(parents) and group in GROUPS and issubclass(GROUPS[group][values[group]["name"]], Custom)
    if parents == [group] and group in GROUPS and last == "name":
        advice = "a custom class can't take an argument called name" if is_open else f"write {group}={override.text}"
        raise ConfigError(f"{override.key}: can't be set; {advice}")
    may_add = (is_open and override.prefix.startswith("+")) or (group == "callbacks" and bool(parents))
    section: Any = values
    for parent in parents:
        if may_add and isinstance(section, dict):
            section.setdefault(parent, {})
        section = section.get(parent) if isinstance(section, dict) else None
    if not isinstance(section, dict) or (last not in section and not may_add):
        if is_open and not override.prefix:
            raise ConfigError(
                f"{override.key}: unknown key. To pass an argument, write +{override.key}={override.text}"
            )
        raise schema.unknown_key(override.key, values)
    if override.prefix == "~":
        del section[last]
    elif isinstance(override.value, dict) and isinstance(section.get(last), dict):
        for key, value in override.value.items():
            _apply(
                values, Override(override.prefix if section[last] else "+", f"{override.key}.{key}", value, str(value))
            )
    elif not parents and isinstance(section[last], dict):
        raise ConfigError(f"{last}={override.text}: is a section, whose keys are {', '.join(section[last])}")
    else:
        section[last] = override.value
