"""The calls into Hydra and OmegaConf: defaults lists, presets, the grammar of overrides, and interpolation."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import hydra.version
import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from simulator.config import catalog
from simulator.errors import ConfigError
from simulator.runs.yaml_files import checked_yaml
from simulator.runtime import signals

MOST_SECONDS = 5
to_yaml, missing_keys = OmegaConf.to_yaml, OmegaConf.missing_keys
_sharing_time: list[Any] = []
"""The config that was resolved last, which has the time in its cache."""


@contextlib.contextmanager
def initialised(preset: str | None, is_built_in: bool = False) -> Iterator[tuple[str, list[str]]]:
    """Gives the primary config's name, and the overrides that select a preset.

    Hydra may be in use already, by a launcher or by the program that calls us. It is left as it was.
    """
    name, overrides = "config", [f"+experiment='{preset}'"] if preset else []
    path = create_config_search_path(str(catalog.CONF))
    if not is_built_in and (folders := catalog.searched()[1:]):
        name = catalog.primary[0].stem if catalog.primary else name
        for folder in folders:
            path.prepend("user", f"file://{folder}", SearchPathQuery(provider="schema"))
    earlier = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            hydra.version.setbase("1.3")
            Hydra.create_main_hydra2("fedstack", path)
            with contextlib.nullcontext() if is_built_in else _bounded("its defaults lists and aliases"):
                if preset and name != "config":
                    overrides += _choices_of(overrides)  # Hydra would let the primary's win, and mix two methods.
                yield name, overrides
    finally:
        GlobalHydra.instance().hydra = earlier


@contextlib.contextmanager
def _bounded(what: str) -> Iterator[None]:
    """Hydra sets no bound to how far a config expands."""
    try:
        with signals.watchdog(MOST_SECONDS, 0):
            yield
    except Exception as error:
        if not signals.has_hung():
            raise
        raise ConfigError(f"the config is still expanding after {MOST_SECONDS} s. Do {what} multiply?") from error


def _choices_of(overrides: list[str]) -> list[str]:
    """The options that a preset chooses, as they would be typed."""
    usual, own = (hydra.compose("config", each, True).hydra.runtime.choices for each in ([], overrides))
    return [f"{group}={own[group]}" for group in usual if own.get(group) not in (None, usual[group])]


def compose(preset: str | None, is_built_in: bool) -> Any:
    with initialised(preset, is_built_in) as (name, overrides):
        return OmegaConf.to_container(hydra.compose(name, overrides))


def quoted(text: str) -> str:
    """As a value in an override."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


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


@contextlib.contextmanager
def at_one_time() -> Iterator[None]:
    """In this block `${now:...}` stands still, so that the jobs of a sweep agree on it."""
    _sharing_time.append(OmegaConf.create())
    try:
        yield
    finally:
        _sharing_time.pop()


def resolved(values: dict[str, Any]) -> Any:
    if "${" not in repr(values):
        return values  # Resolving takes most of the time, which adds up in a large sweep.
    try:
        config = OmegaConf.create(values)
        for earlier in _sharing_time:
            OmegaConf.copy_cache(earlier, config)
        _sharing_time[:] = [config for _ in _sharing_time]
        with _bounded("its interpolations"):
            return OmegaConf.to_container(config, resolve=True)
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
