"""Reading overrides and sweeps in Hydra's grammar, with paths and names taken as typed."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

from simulator.config import backend, catalog, schema
from simulator.config.keys import NEVER_SWEPT
from simulator.errors import ConfigError
from simulator.runs.files import fitting_name

MOST_JOBS = 10_000
QUOTED = "'[^']*'|\"[^\"]*\""
NAMES = rf"\[(?:{QUOTED}|[^\[\]])*\]"


@dataclass(frozen=True)
class Override:
    prefix: str
    """Hydra's: + or ++ to add a key, ~ to remove one."""
    key: str
    value: Any
    text: str
    """The value as it would be typed."""


def read(arguments: list[str], sweep: bool) -> list[tuple[str, list[Override]]]:
    """Each job's name, made of its swept values, and its settings."""
    axes = [alternatives(argument, sweep) for argument in arguments]
    # The last value of a key wins, so an earlier one must not multiply the jobs.
    axes = [
        axis[:1] if any(later[0].key == axis[0].key for later in axes[place + 1 :]) else axis
        for place, axis in enumerate(axes)
    ]
    if (count := math.prod(map(len, axes))) > MOST_JOBS:
        raise ConfigError(f"the sweep has {count:,} jobs, and may have {MOST_JOBS:,}")
    jobs = {}
    for overrides in itertools.product(*axes):
        swept = [f"{s.key}={s.text}" for s, axis in zip(overrides, axes, strict=True) if len(axis) > 1]
        name = folder_name(",".join(swept))
        if name in jobs:
            raise ConfigError(f"the sweep has two jobs named {name}")
        jobs[name] = list(overrides)
    return list(jobs.items())


def folder_name(text: str) -> str:
    return fitting_name(re.sub(r"[^\w.,=+\[\]-]", "_", text) or "job")


def not_ours(key: str) -> ConfigError:
    """The refusal of one of Hydra's own settings."""
    if "launcher" in key:
        return ConfigError(f"{key}: a launcher runs the jobs of a sweep or a study; add -m")
    if "sweeper" in key:
        return ConfigError(f"{key}: Hydra's sweepers have no effect here; use -m, a study, or Optuna from Python")
    return ConfigError(f"{key}: Hydra's own settings have no effect here; run_dir says where results go")


def alternatives(argument: str, sweep: bool) -> list[Override]:
    """One override for each value of a typed word."""
    match = re.fullmatch(r"(\+\+|\+|~|)(hydra/[\w/]+|[\w.]+)(?:=(.*))?", argument, re.DOTALL)
    if match is None or (match[3] is None and match[1] != "~"):
        raise ConfigError(f"{argument}: expected KEY=VALUE; see --help")
    prefix, key, text = match.groups()
    if re.split("[./]", key)[0] == "hydra":
        raise not_ours(key)
    if prefix == "~":
        return [Override(prefix, key, None, "")]
    if schema.is_names(key) and re.fullmatch(rf"{NAMES}(,{NAMES})*" if sweep else NAMES, text):
        return [Override(prefix, key, _names(each), each) for each in re.findall(NAMES, text)]
    if schema.is_text(key) and not text.startswith(("'", '"')):
        texts = text.split(",") if sweep and key not in NEVER_SWEPT else [text]
        return [Override(prefix, key, None if each == "null" else each, each) for each in texts]

    override = backend.parse(key, text)
    if not override.is_sweep_override():
        return [Override(prefix, key, override.value(), text)]
    if not sweep:
        brackets = f"{key}=[{text}]"
        advice = (
            f"write {brackets}" if key == "device_list" else f"add -m to sweep over them, or write a list: {brackets}"
        )
        raise ConfigError(f"{argument}: these are several values; {advice}")
    if override.is_interval_sweep():
        raise ConfigError(f"{argument}: list the values to sweep over, or use range()")
    if backend.is_longer(override, MOST_JOBS):
        raise ConfigError(f"{argument}: a sweep may have at most {MOST_JOBS:,} jobs")
    texts = backend.swept_texts(override, catalog.options(key))
    if not texts:
        raise ConfigError(f"{argument}: there is no value to sweep over")
    return [Override(prefix, key, backend.parse(key, each).value(), each) for each in texts]


def _names(brackets: str) -> list[str]:
    names = [name.strip() for name in re.findall(rf"(?:{QUOTED}|[^,])+", brackets[1:-1])]
    return [name[1:-1] if re.fullmatch(QUOTED, name) else name for name in names if name]
