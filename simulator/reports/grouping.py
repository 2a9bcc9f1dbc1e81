"""Runs that differ only in their seeds, as groups; and choosing among groups on validation data."""

import itertools
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from simulator.config.keys import IGNORED_IN_REPORTS
from simulator.errors import ConfigError, nearest, require
from simulator.reports.reading import Run, number, shown
from simulator.runs import folder
from simulator.runs.early_stop import ALLOWED

Warn = Callable[[str], None]

SEEDS = ("seed", "partition.seed", "data.seed")
# These usually follow from other settings, and then need no column.
FOLLOWING = ("system.partial_work", "schedule.rounds", "task")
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

    def label(self, keys: Sequence[str]) -> str:
        cells = ((key, self.cell(key)) for key in keys)
        return ", ".join(cell if key == "algorithm" else f"{key}={cell}" for key, cell in cells if cell)


def short_labels(groups: Sequence[RunGroup], keys: Sequence[str]) -> list[str]:
    """For a legend. Where many settings differ, as between presets, only enough to tell the groups apart."""
    kept = list(keys)
    for key in sorted(keys, key=lambda key: (key == "algorithm", "." not in key)):
        others = [other for other in kept if other != key]
        if len(kept) > LABEL_KEYS and len({group.label(others) for group in groups}) == len(groups):
            kept = others
    return [group.label(kept) for group in groups]


def grouped(runs: Sequence[Run], warn: Warn) -> list[RunGroup]:
    """Two runs with the same settings and seeds are no independent evidence, so only one of them counts."""
    groups: dict[str, RunGroup] = {}
    seen: dict[tuple[str, str], Run] = {}
    spellings: dict[str, str] = {}  # The same data may have been named in several ways.
    edited = _edited_code(runs, warn)
    for run in sorted(runs, key=lambda run: not run.has_finished):
        fault = folder.config_fault(run.path)
        if not run.settings:
            warn(f"{run.path} has no readable config, and is left out" + (f": {fault}" if fault else ""))
            continue
        if fault:
            warn(f"{fault}, so the checkpoint's config is used")
        if run.has_lost_metrics:
            warn(
                f"{run.path / folder.METRICS} is whole only up to round {run.unbroken_rounds} of {run.rounds_done}, "
                "so its curves are incomplete, and a target that it had not reached by then is unknown"
            )
        settings = _bearing(run.settings)
        if versions := [run.code[name] for name in edited if name in run.code]:
            settings["code"] = ",".join(versions)
        if settings.get("data.path") and "source_hash" in run.summary:
            settings["data.path"] = spellings.setdefault(str(run.summary["source_hash"]), settings["data.path"])
        identity = shown(sorted(settings.items()))
        if (first := seen.setdefault((identity, shown([run.settings.get(key) for key in SEEDS])), run)) is not run:
            warn(f"{run.path} ({run.status}) repeats the settings and seeds of {first.path}, and is left out")
        else:
            groups.setdefault(identity, RunGroup(settings, [])).runs.append(run)
    if not groups:
        fault = next(filter(None, (folder.config_fault(run.path) for run in runs)), None)
        raise ConfigError("no run has a readable config" + (f": {fault}" if fault else ""))
    keys = differing(list(groups.values()))
    return sorted(groups.values(), key=lambda group: [_in_order(group.settings.get(key)) for key in keys])


def _edited_code(runs: Sequence[Run], warn: Warn) -> list[str]:
    """The user's classes and functions of which the runs had several versions."""
    users: dict[str, dict[str, Run]] = {}
    for run in runs:
        for name, version in run.code.items():
            users.setdefault(name, {}).setdefault(version, run)
    edited = {name: list(each.values()) for name, each in users.items() if len(each) > 1}
    for name, (one, other, *_) in edited.items():
        warn(f"the code of {name} differs between {one.path} and {other.path}, so each version has rows of its own")
    return list(edited)


def _bearing(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on the result."""
    idle = {*SEEDS, *IGNORED_IN_REPORTS} - ({"eval.every"} if settings["early_stop.metric"] else set())
    if settings["schedule"] != "cosine" and not settings.get("privacy.epsilon"):
        idle.add("schedule.rounds")
    return {key: value for key, value in settings.items() if not _within(key, idle)}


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
    return sorted(keys, key=lambda key: _within(key, ["algorithm"])) or ["algorithm"]


def selected(groups: list[RunGroup], metric: str, sign: int, over: Sequence[str], warn: Warn) -> list[RunGroup]:
    """Of the groups that differ only in the keys `over`, the one with the highest mean of `sign` times `metric`."""
    require(metric.startswith(ALLOWED), "--select", metric, "one such as val/accuracy, and never a score on test data")
    known = {key for group in groups for key in group.settings}
    for key in over:
        require(key not in SEEDS, "--over", key, "a setting; seeds are averaged, and never chosen")
        if key not in known:
            raise ConfigError(f"--over {key}: is no setting to choose. {nearest(key, known, differing(groups))}")
    others = [key for key in differing(groups) if not _within(key, over)]
    contests: dict[str, list[RunGroup]] = {}
    for group in groups:
        contests.setdefault(group.label(others), []).append(group)
        if lacking := next((run for run in group.finished if metric not in run.scores), None):
            hint = nearest(metric, [name for name in lacking.scores if name.startswith(ALLOWED[:2])])
            raise ConfigError(f"--select {metric}: {lacking.path} has no such score. {hint or 'Set data.val_fraction'}")
    chosen = []
    for label, rivals in contests.items():
        # The seeds that survive a setting would flatter it.
        whole = [group for group in rivals if len(group.finished) == len(group.runs)]
        if not whole:
            warn(f"{label or 'the method'} has no setting whose runs all finished")
        if scored := whole or [group for group in rivals if group.finished]:
            rivals = [max(scored, key=lambda group: sign * statistics.fmean(group.values(metric)))]
        chosen += rivals
    return chosen


def check_comparable(groups: Sequence[RunGroup], warn: Warn) -> None:
    labelled = list(zip(short_labels(groups, differing(groups)), groups, strict=True))
    for label, group in labelled:
        sources = {(shown(run.settings["data.seed"]), str(run.summary.get("source_hash"))) for run in group.finished}
        if len(sources) > len(dict(sources)):
            warn(f"the runs of {label} read different data, so their mean means little")
    if len({run.settings["eval.every"] for group in groups for run in group.finished} - {0}) > 1:
        warn("the runs differ in eval.every, and one that is scored less often seems to reach a target later")
    for what, describe in {"splits of the data": _splits, "straggler rules": _straggler_rule}.items():
        described = [(label, text) for label, group in labelled if (text := describe(group))]
        for (one, first), (other, second) in itertools.pairwise(described):
            if first != second:
                warn(f"the runs used different {what}: {first} for {one}, but {second} for {other}")
                break


def _splits(group: RunGroup) -> str:
    return "+".join(sorted({str(run.summary["split_hash"])[:6] for run in group.runs if "split_hash" in run.summary}))


def _straggler_rule(group: RunGroup) -> str:
    if group.cell("algorithm") == "centralized":
        return ""
    keys = [key for key in ("system.stragglers", "system.deadline") if group.settings.get(key)]
    keys += ["system.partial_work"] if keys else []
    keys += [key for key in ("system.client_dropout", "system.over_selection") if group.settings.get(key)]
    return " ".join(f"{key}={group.cell(key)}" for key in keys) or "none"


def _within(key: str, sections: Collection[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _in_order(value: Any) -> tuple[int, float, str]:
    return (0, 0, "") if value is None else (1, value, "") if number(value) is not None else (2, 0, shown(value))
