"""Groups of runs side by side, with every setting that differs: the table, and the charts."""

import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from simulator.errors import ConfigError, nearest
from simulator.federation.stats import CLOCK
from simulator.notes import WARNING
from simulator.reports.charts import AXES, Chart, mean_curve
from simulator.reports.grouping import PARTIAL, RunGroup, Warn, differing, short_labels
from simulator.reports.layout import Axes
from simulator.reports.names import METHOD
from simulator.reports.reading import BYTES, Run, number
from simulator.reports.versions import DATA
from simulator.runs import folder
from simulator.runs.progress import headlines
from simulator.runs.summary import warnings_of

UNITS = {"round": "rounds", CLOCK: "simulated seconds", BYTES: "megabytes"}
USUAL_TARGET = 0.95  # Of the best final mean.


class Column(NamedTuple):
    name: str
    values: list[list[float]]
    """For each group, over those of its finished runs that have one."""
    decimals: int
    otherwise: list[str]
    """For each group, what stands where there is no value."""


@dataclass(frozen=True)
class Comparison:
    groups: list[RunGroup]
    keys: list[str]
    """The settings to show."""
    metrics: list[str]
    target: float | None
    """For the first metric."""
    sign: int
    """1 if that metric should rise, and -1 if it should fall."""

    @property
    def costs(self) -> list[str]:
        """What progress is worth measuring in."""
        return [cost for cost in UNITS if cost == "round" or self._differs_by_round(cost)]

    def rows(self) -> list[list[str]]:
        """For people, under a header."""
        columns = self._columns(self.costs)
        rows = [[*self.keys, "runs", *(column.name for column in columns)]]
        for place, group in enumerate(self.groups):
            cells = [_cell(c.values[place], len(group.finished), c.decimals) or c.otherwise[place] for c in columns]
            rows.append([*(group.name(key) or "-" for key in self.keys), _runs(group), *cells])
        return rows

    def records(self) -> list[list[object]]:
        """For programs and spreadsheets, with one number in a cell and all its digits."""
        columns = self._columns(list(UNITS))
        names = [f"{column.name} {part}" for column in columns for part in ("mean", "std", "count")]
        # A choice stays `custom` in its own column, which programs read.
        custom = [key for key in self.keys if any(group.cell(key) == "custom" for group in self.groups)]
        rows: list[list[object]] = [[*self.keys, "finished", "not finished", *names, *(f"{k} name" for k in custom)]]
        for place, group in enumerate(self.groups):
            numbers = [
                each for column in columns for each in (*moments(column.values[place]), len(column.values[place]))
            ]
            rows.append([*map(group.cell, self.keys), len(group.finished), endings(group), *numbers])
            rows[-1] += map(group.name, custom)
        return rows

    def chart(self, metric: str, against: str) -> Chart:
        lines = []
        for style, (group, name) in enumerate(zip(self.groups, short_labels(self.groups, self.keys), strict=True)):
            label = name if group.finished else f"{name} ({endings(group)})"
            lines += mean_curve(label, group.finished or group.runs, metric, against, style, not group.finished)
        return Chart(f"{metric} against {UNITS[against]}", AXES[against][0], metric, lines)

    def _columns(self, costs: Sequence[str]) -> list[Column]:
        groups, dashes = self.groups, ["-"] * len(self.groups)
        columns = [Column(metric, [group.values(metric) for group in groups], 3, dashes) for metric in self.metrics]
        return columns + [column for cost, column in self._costs_to_target.items() if cost in costs]

    @functools.cached_property
    def _costs_to_target(self) -> dict[str, Column]:
        groups, columns = self.groups, {}
        for cost in UNITS if self.target is not None else ():
            reached = [[each for run in group.finished for each in self._cost(run, cost)] for group in groups]
            tried = [any(self._course(run, cost) for run in group.finished) for group in groups]
            lost = [any(run.has_lost_metrics for run in group.finished) for group in groups]
            words = ["unknown" if is_cut else "never" if has else "-" for is_cut, has in zip(lost, tried, strict=True)]
            if any(tried):
                columns[cost] = Column(f"{UNITS[cost]} to {self.target:g}", reached, 1, words)
        return columns

    def _differs_by_round(self, cost: str) -> bool:
        """Whether a round costs the groups so differently that counting rounds would mislead."""
        ends = [[run.metrics[-1] for run in group.finished if run.metrics] for group in self.groups]
        means = [statistics.fmean((number(row.get(cost)) or 0) / row["round"] for row in rows) for rows in ends if rows]
        return max(means, default=0) > 1.1 * min(means, default=0)

    def _course(self, run: Run, cost: str) -> list[tuple[float, float]]:
        """A run that was scored only at its end doesn't tell when it got there, nor do the rounds after a lost one."""
        known = run.unbroken_rounds
        curve = {number: point for number, point in run.curve(self.metrics[0], cost).items() if number <= known}
        return list(curve.values()) if len(curve) > 1 or 1 in curve else []

    def _cost(self, run: Run, cost: str) -> list[float]:
        """At the first evaluation that reached the target, if one did."""
        sign, target = self.sign, self.target or 0
        return [x * AXES[cost][1] for x, y in self._course(run, cost) if sign * (y - target) >= 0][:1]


def metrics_to_show(groups: Sequence[RunGroup], asked: Sequence[str]) -> list[str]:
    """By default the headline scores, with the personal one first if any method has personal models."""
    runs = [run for group in groups for run in group.runs]
    known = {key for run in runs for row in (run.scores, *run.metrics) for key in row if "/" in key}
    for metric in asked:
        if metric not in known:
            raise ConfigError(
                f"--metric {metric}: no run has it. {nearest(metric if '/' in metric else f'test/{metric}', known)}"
            )
    is_personal = any((run.path / folder.PERSONAL).is_dir() or run.settings["eval.finetune.epochs"] for run in runs)
    splits = ["personal", "test"] if is_personal else ["test"]
    scores = dict.fromkeys(name for run in runs for name in headlines(run.scores, run.settings.get("task", "")))
    for names in (
        asked,
        *([f"{s}/{score}" for score in scores for s in each] for each in (splits, ["unseen"], ["val"])),
    ):
        if found := [name for name in dict.fromkeys(names) if name in known]:
            return found
    return ["train/loss"]


def usual_target(groups: Sequence[RunGroup], metric: str, sign: int) -> float | None:
    """A round number a little short of the best final mean."""
    if not (means := [statistics.fmean(values) for group in groups if (values := group.values(metric))]):
        return None
    best = max(sign * mean for mean in means)
    if not (near := best - (1 - USUAL_TARGET) * abs(best)):
        return None
    unit = 10.0 ** (math.floor(math.log10(abs(near))) - 1)
    return float(f"{sign * math.floor(near / unit + 1e-9) * unit:.3g}")


def moments(values: list[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def _cell(values: list[float], runs: int, decimals: int) -> str:
    if not values:
        return ""
    known = [each for each in moments(values) if each is not None]
    # Three to four digits, but fractions all get the same decimals.
    digits = math.floor(math.log10(abs(known[0] or 1))) + 1
    places = min(decimals, max(4 - digits, 0)) if digits > 0 else max(3, 2 - digits)
    form = f".{places}f" if -4 < digits < 8 else ".3g"
    text = " ± ".join(format(each, form) for each in known)
    return f"{text} ({len(values)} of {runs})" if len(values) < runs else text


def endings_of(group: RunGroup) -> Counter[str]:
    return Counter(run.status for run in group.runs if not run.has_finished)


def endings(group: RunGroup) -> str:
    return ", ".join(f"{count} {status}" for status, count in endings_of(group).items())


def _runs(group: RunGroup) -> str:
    return str(len(group.finished)) + (f" (+{endings(group)})" if endings(group) else "")


def check_comparable(groups: Sequence[RunGroup], axes: Axes, warn: Warn) -> None:
    labelled = list(zip(short_labels(groups, differing(groups)), groups, strict=True))
    if len({run.settings["eval.every"] for group in groups for run in group.finished} - {0}) > 1:
        warn("the runs differ in eval.every, and one that is scored less often seems to reach a target later")
    _repeat_idle_settings(labelled, differing(groups), warn)
    # What was swept is meant to differ. Methods that each had a split of their own were not swept over it.
    pairs = {(group.name(METHOD), axes.contest(group)) for group in groups}
    is_swept = len(pairs) > len(dict(pairs))
    contests: dict[tuple[str, ...], list[tuple[str, RunGroup]]] = {}
    for label, group in labelled:
        contests.setdefault(axes.contest(group) if is_swept else (group.cell(DATA),), []).append((label, group))
    for rivals in contests.values():
        # A rule that was typed is meant. Release 0.1 chose one by the method.
        if rules := _difference(rivals, _chosen_rule):
            warn(f"the runs used different straggler rules: {rules}")
    for what, describe in {"splits of the data": _splits, "straggler rules": _straggler_rule}.items():
        if found := next(filter(None, (_difference(rivals, describe) for rivals in contests.values())), None):
            warn(f"the runs used different {what}: {found}")


def _repeat_idle_settings(labelled: Sequence[tuple[str, RunGroup]], keys: Sequence[str], warn: Warn) -> None:
    """A row would otherwise seem to show the effect of a setting that had none."""
    for label, group in labelled:
        for line in (line.removeprefix(WARNING) for run in group.runs for line in warnings_of(run.path)):
            subject, found, _ = line.partition(" no effect, since ")
            if found and any(word.partition("=")[0] in keys for word in subject.split()):
                warn(f"in {label}, {line}")


def _difference(rivals: Sequence[tuple[str, RunGroup]], describe: Callable[[RunGroup], str]) -> str:
    described = [(label, text) for label, group in rivals if (text := describe(group))]
    for (one, first), (other, second) in itertools.pairwise(described):
        if first != second:
            return f"{first} for {one}, but {second} for {other}"
    return ""


def _splits(group: RunGroup) -> str:
    return "+".join(sorted({str(run.summary["split_hash"])[:6] for run in group.runs if "split_hash" in run.summary}))


def _chosen_rule(group: RunGroup) -> str:
    was_open = any(PARTIAL in run.summary.get("start", {}).get("automatic", ()) for run in group.runs)
    return f"{PARTIAL}={group.cell(PARTIAL)}" if was_open and PARTIAL in group.settings else ""


def _straggler_rule(group: RunGroup) -> str:
    if group.cell("algorithm") == "centralized":
        return ""
    keys = [key for key in ("system.stragglers", "system.deadline") if group.settings.get(key)]
    keys += [key for key in ("system.client_dropout", "system.over_selection") if group.settings.get(key)]
    return " ".join(f"{key}={group.cell(key)}" for key in keys) or "none"
