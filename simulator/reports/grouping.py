"""Runs that differ only in their seeds, as groups."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from simulator.config.keys import IGNORED_IN_REPORTS
from simulator.errors import ConfigError
from simulator.reports.names import METHOD, name_of, shown
from simulator.reports.reading import SEEDS, Run, number
from simulator.reports.versions import KEYS, WEIGHTS, described_alike, first_weights_of, versions_of
from simulator.runs import folder

Warn = Callable[[str], None]

PARTIAL = "system.partial_work"
# These usually follow from other settings, and then need no column.
FOLLOWING = ("schedule.rounds", "task")
NAMING = (METHOD, "label", "algorithm")
LABEL_KEYS = 3


@dataclass(frozen=True)
class RunGroup:
    settings: dict[str, Any]
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.has_finished]

    def values(self, metric: str) -> list[float]:
        return [run.scores[metric] for run in self.finished if metric in run.scores]

    def cell(self, key: str) -> str:
        return shown(self.settings[key]) if key in self.settings else ""

    def name(self, key: str) -> str:
        """As `cell`, but for people."""
        return name_of(self.settings, key)

    def values_of(self, keys: Sequence[str]) -> tuple[str, ...]:
        """Equal for two groups if they have the same settings of these keys."""
        return tuple(f"{self.cell(key)} {self.name(key)}" for key in keys)

    def label(self, keys: Sequence[str]) -> str:
        names = ((key, self.name(key)) for key in keys)
        return ", ".join(name if key in NAMING else f"{key}={name}" for key, name in names if name)


def short_labels(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[str]:
    """For a legend. Where many settings differ, as between presets, only enough to tell the groups apart."""
    kept = list(keys)
    for key in sorted(keys, key=lambda key: (key == "label", key == "algorithm", "." not in key)):
        others = [other for other in kept if other != key]
        if len(kept) > LABEL_KEYS and len({group.label(others) for group in groups}) == len(groups):
            kept = others
    return [group.label(kept) for group in groups]


def grouped(runs: Sequence[Run], warn: Warn) -> list[RunGroup]:
    """Two runs with the same settings and seeds are no independent evidence, so only one of them counts."""
    alike: dict[str, RunGroup] = {}
    spellings: dict[str, str] = {}  # The same data may have been named in several ways.
    for run in (run for run in runs if not run.settings):
        warn(f"{run.path} has no readable config, and is left out" + (f": {run.fault}" if run.fault else ""))
    readable = described_alike(sorted((run for run in runs if run.settings), key=lambda run: not run.has_finished))
    if not readable:
        fault = next(filter(None, (run.fault for run in runs)), None)
        raise ConfigError("no run has a readable config" + (f": {fault}" if fault else ""))
    for run, versions in zip(readable, versions_of(readable, warn), strict=True):
        if run.fault:
            warn(f"{run.fault}, so the checkpoint's config is used")
        if run.has_lost_metrics:
            warn(
                f"{run.path / folder.METRICS} is whole only up to round {run.unbroken_rounds} of {run.rounds_done}, "
                "so its curves are incomplete, and a target that it had not reached by then is unknown"
            )
        settings = _bearing(run.settings) | versions
        if settings.get("data.path") and "source_hash" in run.summary:
            settings["data.path"] = spellings.setdefault(str(run.summary["source_hash"]), settings["data.path"])
        alike.setdefault(shown(sorted(settings.items())), RunGroup(settings, [])).runs.append(run)
    groups = [group for each in alike.values() for group in _without_repeats(each, warn)]
    for key in KEYS:  # A setting that only some have would get no column.
        if any(key in group.settings for group in groups):
            groups = [RunGroup(group.settings | {key: group.settings.get(key, "-")}, group.runs) for group in groups]
    keys = differing(groups)
    return sorted(groups, key=lambda group: [in_order(group.settings.get(key)) for key in keys])


def _without_repeats(alike: RunGroup, warn: Warn) -> list[RunGroup]:
    """One group, unless its runs were given modules with different weights."""
    groups: dict[str, RunGroup] = {}
    seen: dict[tuple[str, str], Run] = {}
    for run, start in zip(alike.runs, first_weights_of(alike.runs) or [""] * len(alike.runs), strict=True):
        if (first := seen.setdefault((start, shown([run.settings.get(key) for key in SEEDS])), run)) is not run:
            warn(f"{run.path} ({run.status}) repeats the settings and seeds of {first.path}, and is left out")
        else:
            groups.setdefault(start, RunGroup(alike.settings | ({WEIGHTS: start} if start else {}), [])).runs.append(
                run
            )
    return list(groups.values())


def _bearing(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on the result."""
    idle = {*SEEDS, *IGNORED_IN_REPORTS} - {"label", *(["eval.every"] if settings["early_stop.metric"] else [])}
    is_planned = settings.get("privacy.epsilon") or settings.get("privacy") == "ftrl"
    if settings["schedule"] != "cosine" and not is_planned and settings.get("stream", "none") == "none":
        idle.add("schedule.rounds")
    if not (settings["system.stragglers"] or settings["system.deadline"]):
        idle.add(PARTIAL)
    return {key: value for key, value in settings.items() if not within(key, idle)}


def differing(groups: Sequence[RunGroup]) -> list[str]:
    """The keys that tell the groups apart. A key that only some choices have counts if it differs among those."""

    def varies(key: str) -> bool:
        pairs = {(group.cell(key.partition(".")[0]), group.cell(key)) for group in groups}
        return len({cell for _, cell in pairs if cell}) > 1 or len(pairs) > len(dict(pairs))

    def rows(keys: list[str]) -> int:
        return len({group.label(keys) for group in groups})

    keys = [key for key in dict.fromkeys(key for group in groups for key in group.settings) if varies(key)]
    for key in FOLLOWING:
        if rows(others := [other for other in keys if other != key]) == rows(keys):
            keys = others
    # The method comes last, so that the rows to be compared stand together.
    return sorted(keys, key=lambda key: within(key, NAMING)) or ["algorithm"]


def distinguishing(groups: Sequence[RunGroup], keys: Sequence[str], given: Sequence[str] = ()) -> list[str]:
    """`given`, and as few of `keys` as tell the groups apart as well as all of them do. Earlier keys are preferred."""

    def kinds(keys: list[str]) -> int:
        return len({group.values_of(keys) for group in groups})

    kept = list(dict.fromkeys([*given, *keys]))
    wanted = kinds(kept)
    for key in reversed(kept[len(given) :]):
        # A choice stays while one of its keys does, since `alpha = 0.1` alone would not say of what.
        others = [other for other in kept if other != key]
        if not any(other.startswith(f"{key}.") for other in others) and kinds(others) == wanted:
            kept = others
    return kept


def within(key: str, sections: Collection[str]) -> bool:
    while key and key not in sections:
        key = key.rpartition(".")[0]
    return bool(key)


def in_order(value: Any) -> tuple[int, float, str]:
    return (0, 0, "") if value is None else (1, value, "") if number(value) is not None else (2, 0, shown(value))
