"""The calls into Hydra and OmegaConf: defaults lists, presets, the grammar of overrides, and interpolation."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simulator.config import catalog
from simulator.errors import ConfigError

to_yaml, missing_keys = OmegaConf.to_yaml, OmegaConf.missing_keys


def compose(preset: str | None, folders: list[Path]) -> Any:
    overrides = [f"hydra.searchpath=['file://{each}']" for each in folders]
    with warnings.catch_warnings(), hydra.initialize_config_dir(str(catalog.CONF), version_base="1.3"):
        warnings.simplefilter("ignore")
        return OmegaConf.to_container(
            hydra.compose("config", [f"+experiment='{preset}'", *overrides] if preset else overrides)
        )


def load(file: Path) -> Any:
    with reading(file):
        return OmegaConf.to_container(OmegaConf.load(file))


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise ConfigError(f"{file}: {' '.join(str(error).split())[:300]}") from None


def resolved(values: dict[str, Any]) -> Any:
    if "${" not in repr(values):
        return values  # Resolving takes most of the time, which adds up in a large sweep.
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


def swept_texts(parsed: Any, options: list[str]) -> list[str]:
    """The values of a parsed sweep, as they would be typed. A glob chooses among `options`."""
    return glob.filter(options) if isinstance(glob := parsed.value(), Glob) else list(parsed.sweep_string_iterator())
