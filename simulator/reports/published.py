"""A study's own figures beside published ones."""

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

    def __post_init__(self) -> None:
        for _, condition in self.figures:
            if condition and not conditions_in(condition):
                raise ConfigError(f"published: {condition}: must be a condition such as partition=iid")

    def beside(self, folders: Sequence[Path], options: ReportOptions) -> str:
        runs = read_runs(folders)
        everyone = groups_of(runs, options, Notes())
        scale, rows = Scale.of(metrics_to_show(everyone, options.metric)[0], everyone, options), [HEADINGS]
        for (label, condition), figure in self.figures.items():
            own = _meeting([run for run in runs if run.settings.get("label") == label], condition)
            groups = groups_of(own, replace(options, where=()), Notes()) if own else []
            found = [(group, values) for group in groups if (values := self._values(group, scale, options))]
            for group, values in found:
                setting = f"{condition} {group.label(differing(groups))}".strip() if len(found) > 1 else condition
                ours = " ± ".join(scale.written(each) for each in moments(values) if each is not None)
                minutes = statistics.fmean(run.summary.get("elapsed", 0) for run in group.finished) / 60
                difference = scale.written(statistics.fmean(values) - figure, "+")
                rows.append([label, setting, f"{figure:g}", ours, difference, str(len(values)), f"{minutes:.1f}"])
            if not found:
                rows.append([label, condition, f"{figure:g}", "not run", "", "0", ""])
        when = ", at each run's best round on the test data, as published" if self.peak else ""
        return f"{aligned(rows, 2)}\n{scale.title}{when}. Published: {self.source}."

    def _values(self, group: RunGroup, scale: Scale, options: ReportOptions) -> list[float]:
        if not self.peak:
            return list(scale.values(group).values())
        best = max if options.sign(scale.metric) > 0 else min
        curves = [[row[scale.metric] for row in run.metrics if scale.metric in row] for run in group.finished]
        return [scale.factor * best(curve) for curve in curves if curve]


def _meeting(runs: Sequence[Run], condition: str) -> list[Run]:
    return [run for run in runs if all(each.holds(run) for each in conditions_in(condition))]
