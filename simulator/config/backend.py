"""The calls into Hydra and OmegaConf: defaults lists, presets, the grammar of overrides, and interpolation."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, RangeSweep
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simulator.config import catalog
from simulator.config.includes import check_includes, check_interpolations
from simulator.errors import ConfigError
from simulator.runs.yaml_limits import checked_yaml

to_yaml, missing_keys = OmegaConf.to_yaml, OmegaConf.missing_keys


@contextlib.contextmanager
def _initialised(preset: str | None, folders: list[Path]) -> Iterator[list[str]]:
    """Gives the overrides that select a preset."""
    overrides = [f"hydra.searchpath=['file://{each}']" for each in folders]
    with warnings.catch_warnings(), hydra.initialize_config_dir(str(catalog.CONF), version_base="1.3"):
        warnings.simplefilter("ignore")
        yield [f"+experiment='{preset}'", *overrides] if preset else overrides


def compose(preset: str | None, folders: list[Path]) -> Any:
    if preset and folders:
        check_includes(preset)
    with _initialised(preset, folders) as overrides:
        return OmegaConf.to_container(hydra.compose("config", overrides))


def load(file: Path) -> Any:
    with reading(file):
        if not file.is_relative_to(catalog.CONF):
            checked_yaml(file)
        return OmegaConf.to_container(OmegaConf.load(file))


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise ConfigError(f"{file}: {' '.join(str(error).split())[:300]}") from None
    except RecursionError:
        raise ConfigError(f"{file}: includes itself, or is nested too deeply") from None


def resolved(values: dict[str, Any]) -> Any:
    if "${" not in repr(values):
        return values  # Resolving takes most of the time, which adds up in a large sweep.
    check_interpolations(values)
    try:
        return OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def parse(key: str, text: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException as error:
        raise ConfigError(
            f"{key}={text}: can't be read ({str(error).splitlines()[0]}). Quote text like this: \"{key}='...'\""
        ) from None


def is_longer(parsed: Any, most: int) -> bool:
    """Whether a sweep is a range of more values than that. It is not listed, as shuffling it would."""
    sweep = parsed.value()
    return isinstance(sweep, RangeSweep) and len(list(itertools.islice(sweep.range(), most + 1))) > most


def swept_texts(parsed: Any, options: list[str]) -> list[str]:
    """The values of a parsed sweep, as they would be typed. A glob chooses among `options`."""
    return glob.filter(options) if isinstance(glob := parsed.value(), Glob) else list(parsed.sweep_string_iterator())


def sets_partition(preset: str) -> bool:
    """Whether a preset, or one that it includes, chooses a partition or a number of clients."""
    with _initialised(preset, catalog.folders[1:]) as overrides:
        defaults = GlobalHydra.instance().config_loader().compute_defaults_list("config", overrides, RunMode.RUN)
    names = [str(each.config_path).removesuffix(".yaml") for each in defaults.defaults]
    files = [folder / f"{name}.yaml" for name in names if name.startswith("experiment/") for folder in catalog.folders]
    for values in (load(file) for file in files if file.is_file()):
        chosen = [
            re.split("[ /]", key)[-1] for each in values.get("defaults", ()) if isinstance(each, dict) for key in each
        ]
        if "partition" in chosen or {"name", "clients"} & set(values.get("partition") or ()):
            return True
    return False
