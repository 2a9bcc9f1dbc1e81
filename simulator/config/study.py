"""A study: methods, each with its own grid, on axes that all of them share."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from simulator.config import overrides
from simulator.config.config import GROUPS
from simulator.config.overrides import MOST_JOBS, Override
from simulator.errors import ConfigError, nearest

Axis = list[list[Override]]
"""Its values. Each sets one key, or several together."""


def keys_of(axes: list[Axis]) -> list[str]:
    return list(dict.fromkeys(each.key for axis in axes for value in axis for each in value))


def _without(key: str, axes: list[Axis]) -> list[Axis]:
    return [axis for axis in axes if keys_of([axis]) != [key]]


@dataclass(frozen=True)
class Method:
    label: str
    settings: list[Override]
    grid: list[Axis]


@dataclass(frozen=True)
class StudyJob:
    label: str
    point: list[Override]
    """Its values on the axes and the grid."""
    overrides: list[Override]


@dataclass(frozen=True)
class Study:
    name: str
    """As the user has given it, for messages."""
    settings: list[Override]
    axes: list[Axis]
    methods: list[Method]
    tune: str | None
    """The validation score by which a grid's winner is chosen on the first seed."""
    report: dict[str, Any]
    launcher: list[str]
    """The settings for Hydra's launcher, as they would be typed."""
    published: dict[str, Any]
    """Figures to print beside the study's own."""

    def with_only(self, labels: list[str]) -> "Study":
        known = [method.label for method in self.methods]
        if (unknown := next((label for label in labels if label not in known), None)) is not None:
            raise ConfigError(f"methods={unknown}: is no method of {self.name}. {nearest(unknown, known)}")
        return replace(self, methods=[method for method in self.methods if method.label in labels])

    def with_typed(self, word: str) -> "Study":
        """Typed values replace an axis or a grid of their key. Otherwise one is a setting, and several are an axis.

        A choice's key that only some methods name, such as `algorithm.mu`, is left to those: the others may lack it.
        """
        axis = [[each] for each in overrides.alternatives(word, sweep=True)]
        key = axis[0][0].key
        grids = [each for method in self.methods for each in method.grid]
        if any(key in (keys := keys_of([each])) and len(keys) > 1 for each in (*self.axes, *grids)):
            raise ConfigError(f"{word}: {self.name} varies it together with other keys; change it there")
        owners = [method for method in self.methods if key in keys_of([[method.settings], *method.grid])]
        is_own = bool(owners) and "." in key and key.partition(".")[0] in GROUPS
        is_grid = key in keys_of(grids) or (is_own and len(axis) > 1)
        is_axis = not is_grid and (len(axis) > 1 or key in keys_of(self.axes))

        def changed(method: Method) -> Method:
            settings = [each for each in method.settings if each.key != key] + ([] if is_grid or is_axis else axis[0])
            return replace(method, settings=settings, grid=_without(key, method.grid) + [axis] * is_grid)

        methods = [changed(method) if method in owners or not is_own else method for method in self.methods]
        return replace(self, axes=_without(key, self.axes) + [axis] * is_axis, methods=methods)

    def jobs(self) -> dict[str, StudyJob]:
        """Every combination, by its folder. That names all its values, so that a study may grow without moving it."""
        count = sum(math.prod(map(len, [*self.axes, *method.grid])) for method in self.methods)
        if count > MOST_JOBS:
            raise ConfigError(f"{self.name}: has {count:,} combinations, and may have {MOST_JOBS:,}")
        jobs: dict[str, StudyJob] = {}
        for method in self.methods:
            label = Override("", "label", method.label.replace("${", "\\${"), method.label)
            for values in itertools.product(*self.axes, *method.grid):
                point = [each for value in values for each in value]
                words = ",".join(sorted(f"{each.key}={each.text}" for each in point))
                name = f"{folder_of(method.label)}/{overrides.folder_name(words)}"
                if name in jobs:
                    raise ConfigError(f"{self.name}: has two jobs named {name}; is a value listed twice?")
                jobs[name] = StudyJob(method.label, point, [*self.settings, *method.settings, *point, label])
        return jobs


def folder_of(label: str) -> str:
    return overrides.folder_name(f"_{label[1:]}" if label.startswith(".") else label)
