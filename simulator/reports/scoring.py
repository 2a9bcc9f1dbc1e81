"""A run's scores from other rounds than that of its saved model."""

import statistics
from dataclasses import replace
from typing import Any

from simulator.errors import ConfigError, nearest
from simulator.notes import Notes, counted
from simulator.reports.options import ReportOptions
from simulator.reports.reading import Run, number, scores_in
from simulator.runs import folder
from simulator.runs.early_stop import ALLOWED
from simulator.runs.progress import SPLITS


def scored(runs: list[Run], options: ReportOptions, notes: Notes) -> list[Run]:
    """The same runs, whose `scores` are as `options.last` or `options.best` asks."""
    if not (options.last or options.best):
        return runs
    rescored, short = [], []
    for run in runs:
        if run.has_finished and run.settings:
            if run.has_lost_metrics:
                raise ConfigError(
                    f"--{'last' if options.last else 'best'}: {run.path / folder.METRICS} is whole only up to round "
                    f"{run.unbroken_rounds} of {run.rounds_done}. Leave that run out with --where"
                )
            rows = _evaluations(run)
            short += [run.path] if len(rows) < (options.last or 0) else []
            rows = [_best(run, rows, options.best, options)] if options.best else rows[-(options.last or 1) :]
            run = replace(run, other_scores=_means(rows))
        rescored.append(run)
    if short:
        notes.warn(
            f"--last {options.last}: fewer evaluations are averaged for {counted(len(short), 'run')}, such as "
            f"{short[0]}, which had no more"
        )
    return rescored


def described(options: ReportOptions) -> str:
    """The end of a sentence that begins with the mean."""
    if options.best:
        return f"of the scores at each run's round with the {extreme(options, options.best)}"
    if options.last:
        return (
            "of the last round's scores"
            if options.last == 1
            else f"of each run's mean over its last {options.last} evaluations"
        )
    return "of the saved model's scores"


def extreme(options: ReportOptions, metric: str) -> str:
    return f"{'highest' if options.sign(metric) > 0 else 'lowest'} {metric}"


def _evaluations(run: Run) -> list[dict[str, Any]]:
    """The rounds that were scored. A run of no rounds has only its summary."""
    prefixes = tuple(f"{split}/" for split in SPLITS)
    return [row for row in run.metrics if any(key.startswith(prefixes) for key in row)] or run.metrics or [run.summary]


def _best(run: Run, rows: list[dict[str, Any]], metric: str, options: ReportOptions) -> dict[str, Any]:
    """The earliest of the best."""
    if not (having := [row for row in rows if number(row.get(metric)) is not None]):
        hint = nearest(metric, [name for name in rows[-1] if name.startswith(ALLOWED[:2])])
        raise ConfigError(f"--best {metric}: {run.path} has no such score. {hint or 'Set data.val_fraction'}")
    sign = options.sign(metric)
    return max(having, key=lambda row: sign * row[metric])


def _means(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Of the scores that all these rounds have."""
    scores = [scores_in(row) for row in rows]
    shared = [key for key in scores[-1] if all(key in each for each in scores)]
    return {key: statistics.fmean(each[key] for each in scores) for key in shared}
