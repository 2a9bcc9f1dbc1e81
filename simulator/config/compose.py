"""From settings to a config's values: Hydra composes the groups and the preset, and typed values go on top."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simulator.choices import Custom
from simulator.config import catalog, schema
from simulator.config.config import GROUPS
from simulator.config.overrides import Setting
from simulator.errors import ConfigError, nearest

Values = dict[str, Any]


def compose(settings: list[Setting], base: Values | None = None) -> Values:
    """A saved config as `base` takes the place of the preset that it was made from. Another preset replaces it."""
    selections = {s.key: _option(s) for s in settings if _selects(s)}
    preset, open_partition = selections.pop("experiment", None), False
    if base is None or preset not in (None, base["experiment"]):
        base = _preset(preset) | {"experiment": preset}
        if base["partition"] == _built_in(None)["partition"] and "partition" not in selections:
            open_partition = not any(setting.key == "partition.clients" for setting in settings)
    values = copy.deepcopy(base)
    for group, name in selections.items():
        _choose(values, group, name)
    if selections.get("task", "auto") == "auto":
        _imply_task(values)
    for group, options in GROUPS.items():
        rivals = options[values[group]["name"]].rivals
        if any(setting.key == f"{group}.{key}" and setting.value is not None for setting in settings for key in rivals):
            values[group] |= dict.fromkeys(rivals)
    for setting in settings:
        if not _selects(setting):
            _apply(values, setting)
    if open_partition and (GROUPS["data"][values["data"]["name"]].has_clients or values["data"].get("client")):
        _choose(values, "partition", "natural")
    if "${" not in repr(values):
        return values  # Resolving takes most of the time, which adds up in a large sweep.
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return resolved


def upgraded(saved: Values) -> Values:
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
    return values


@functools.cache
def _built_in(preset: str | None) -> Any:
    return _hydra(preset, [])


def _hydra(preset: str | None, folders: list[Path]) -> Any:
    overrides = [f"+experiment='{preset}'"] * bool(preset) + [f"hydra.searchpath=['file://{each}']" for each in folders]
    with warnings.catch_warnings(), hydra.initialize_config_dir(str(catalog.CONF), version_base="1.3"):
        warnings.simplefilter("ignore")
        return OmegaConf.to_container(hydra.compose("config", overrides))


def _preset(preset: str | None) -> Values:
    if preset is None or (file := catalog.file_of("experiment", preset)).is_relative_to(catalog.CONF):
        return dict(_built_in(preset))
    with _reading(file):
        values = _hydra(preset, catalog.folders[1:])
    if values["experiment"] is not None:
        raise ConfigError(f"{file}: its first line must be `# @package _global_`")
    for group in GROUPS:
        if not isinstance(values[group], dict):
            raise ConfigError(f"{file}: choose {group} in its defaults list, as `- override /{group}: {values[group]}`")
        values[group] = _completed(group, values[group], file)
    return dict(values)


def _defaults(group: str, name: str) -> Any:
    file = catalog.file_of(group, name)
    with _reading(file):
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
    return values if file.is_relative_to(catalog.CONF) else _completed(group, values, file)


def _completed(group: str, values: Any, file: Path) -> Values:
    """A section from a user's file, with the defaults of the built-in choice that it names."""
    name = values.get("name", "custom" if "_target_" in values else None) if isinstance(values, dict) else None
    if name not in GROUPS[group]:
        raise ConfigError(f"{file}: {group} needs a `name`. {nearest(str(name), GROUPS[group])}")
    return dict(_defaults(group, str(name)) | values)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise ConfigError(f"{file}: {' '.join(str(error).split())[:300]}") from None


def _selects(setting: Setting) -> bool:
    return setting.key == "experiment" or (setting.key in GROUPS and not isinstance(setting.value, dict))


def _option(setting: Setting) -> str:
    options = catalog.options(setting.key)
    if setting.value not in options:
        raise ConfigError(f"{setting.key}={setting.text}: unknown {setting.key}. {nearest(setting.text, options)}")
    return str(setting.value)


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


def _apply(values: Values, setting: Setting) -> None:
    *parents, last = setting.key.split(".")
    group = (*parents, last)[0]
    is_open = bool(parents) and group in GROUPS and issubclass(GROUPS[group][values[group]["name"]], Custom)
    if parents == [group] and group in GROUPS and last == "name":
        advice = "a custom class can't take an argument called name" if is_open else f"write {group}={setting.text}"
        raise ConfigError(f"{setting.key}: can't be set; {advice}")
    may_add = (is_open and setting.prefix.startswith("+")) or (group == "callbacks" and bool(parents))
    section: Any = values
    for parent in parents:
        if may_add and isinstance(section, dict):
            section.setdefault(parent, {})
        section = section.get(parent) if isinstance(section, dict) else None
    if not isinstance(section, dict) or (last not in section and not may_add):
        if is_open and not setting.prefix:
            raise ConfigError(f"{setting.key}: unknown key. To pass an argument, write +{setting.key}={setting.text}")
        raise schema.unknown_key(setting.key, values)
    if setting.prefix == "~":
        del section[last]
    elif isinstance(setting.value, dict) and isinstance(section.get(last), dict):
        for key, value in setting.value.items():
            _apply(values, Setting(setting.prefix if section[last] else "+", f"{setting.key}.{key}", value, str(value)))
    elif not parents and isinstance(section[last], dict):
        raise ConfigError(f"{last}={setting.text}: is a section, whose keys are {', '.join(section[last])}")
    else:
        section[last] = setting.value
