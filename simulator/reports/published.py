"""A study's own figures beside published ones."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from simulator.errors import ConfigError
from simulator.notes import Notes
from simulator.reports.comparison import metrics_to_show, moments
from simulator.reports.grouping import RunGroup, differing
from simulator.reports.options import ReportOptions, conditions_in
from simulator.reports.pivot import Scale
from simulator.reports.reading import Run
from simulator.reports.report import groups_of, read_runs
from simulator.reports.text import aligned

HEADINGS = ["method", "setting", "published", "ours", "difference", "seeds", "minutes a run"]


@dataclass(frozen=True)
class Published:
    source: str
    figures: Mapping[tuple[str, str], float]
    """By a method's label and the conditions on its runs, in the units of the report's table."""
    peak: bool
    """Whether they are those of each run's best round on the test data. Only this comparison ever takes that."""
    rounds: bool = False
    """Whether they count the rounds to each run's `early_stop.target`, for the best setting of a grid."""

    def __post_init__(self) -> None:
        for _, text in self.figures:
            if (condition := _parts(text)[1]) and not conditions_in(condition):
                raise ConfigError(f"published: {condition}: must be a condition such as partition=iid")

    def beside(self, folders: Sequence[Path], options: ReportOptions) -> str:
        runs, rows = read_runs(folders), [HEADINGS]
        everyone = groups_of(runs, options, Notes())
        usual = Scale.of(metrics_to_show(everyone, options.metric)[0], everyone, options)
        usual = Scale(usual.metric, "Rounds to the target", 1, 0) if self.rounds else usual
        for (label, text), figure in self.figures.items():
            metric, condition = _parts(text)
            scale = Scale.of(metric, everyone, options) if metric else usual
            own = _meeting([run for run in runs if run.settings.get("label") == label], condition)
            groups = groups_of(own, replace(options, where=()), Notes()) if own else []
            found = [(group, values) for group in groups if (values := self._values(group, scale, options))]
            is_one_of_several = len(groups if self.rounds else found) > 1
            if self.rounds and found:
                found = [min(found, key=lambda each: statistics.fmean(each[1]))]
            for group, values in found:
                setting = f"{text} {group.label(differing(groups))}".strip() if is_one_of_several else text
                ours = " ± ".join(scale.written(each) for each in moments(values) if each is not None)
                minutes = statistics.fmean(run.summary.get("elapsed", 0) for run in group.finished) / 60
                difference = scale.written(statistics.fmean(values) - figure, "+")
                rows.append([label, setting, f"{figure:g}", ours, difference, str(len(values)), f"{minutes:.1f}"])
            if not found:
                rows.append([label, text, f"{figure:g}", "never" if self.rounds and groups else "not run", "", "0", ""])
        when = ", at each run's best round on the test data, as published" if self.peak else ""
        when += ", for the setting that took the fewest" * self.rounds
        return f"{aligned(rows, 2)}\n{usual.title}{when}. Published: {self.source}."

    def _values(self, group: RunGroup, scale: Scale, options: ReportOptions) -> list[float]:
        if self.rounds:  # The seeds that get there would flatter a setting.
            reached = [run.rounds_done for run in group.finished if _has_reached(run, options)]
            return list(map(float, reached)) if len(reached) == len(group.runs) else []
        if not self.peak:
            return list(scale.values(group).values())
        best = max if options.sign(scale.metric) > 0 else min
        curves = [[row[scale.metric] for row in run.metrics if scale.metric in row] for run in group.finished]
        return [scale.factor * best(curve) for curve in curves if curve]


def _has_reached(run: Run, options: ReportOptions) -> bool:
    metric, target = run.settings["early_stop.metric"], run.settings.get("early_stop.target")
    return target is not None and metric in run.summary and options.sign(metric) * (run.summary[metric] - target) >= 0


def _parts(text: str) -> tuple[str, str]:
    """The score that a figure is of, if the text begins with one, and the conditions on its runs."""
    first, _, rest = text.partition(" ")
    return (first, rest) if re.fullmatch(r"\w+/\w+", first) else ("", text)


def _meeting(runs: Sequence[Run], condition: str) -> list[Run]:
    return [run for run in runs if all(each.holds(run) for each in conditions_in(condition))]
