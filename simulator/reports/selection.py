"""Which round's scores stand for a run, and which setting for a method. Both are chosen on validation data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simulator.errors import ConfigError, nearest
from simulator.notes import Notes, counted, some
from simulator.reports.grouping import RunGroup, differing, distinguishing, within
from simulator.reports.layout import Axes
from simulator.reports.names import METHOD, shown
from simulator.reports.options import ReportOptions
from simulator.reports.reading import Run, number, scores_in
from simulator.reports.versions import KEYS
from simulator.runs import folder
from simulator.runs.early_stop import ALLOWED
from simulator.runs.progress import SPLITS

# What a method is, which is chosen only if `over` names it.
IDENTITY: tuple[str, ...] = ("label", "algorithm", "algorithm._target_", "model", "model._target_", "privacy", *KEYS)
IDENTITY += ("aggregator", "aggregator._target_", "selection", "selection._target_")
# Nor is what it is up against. The best would always be no noise, no compression and the most rounds.
CIRCUMSTANCES: tuple[str, ...] = ("system", "compression", "task", "rounds", "clients_per_round", "init_weights")
CIRCUMSTANCES += ("privacy.epsilon", "privacy.delta", "privacy.noise_multiplier")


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
            rows = [_best_round(run, rows, options.best, options)] if options.best else rows[-(options.last or 1) :]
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


def _best_round(run: Run, rows: list[dict[str, Any]], metric: str, options: ReportOptions) -> dict[str, Any]:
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


@dataclass(frozen=True)
class Winner:
    """The best setting of one method in one column."""

    group: RunGroup
    settings: dict[str, Any]
    """Its values of the keys in which its rivals differ."""
    score: float
    """The mean of the validation score over its finished runs."""

    @property
    def folders(self) -> list[Path]:
        return [run.path for run in self.group.runs]


@dataclass(frozen=True)
class Tuning:
    winners: list[Winner]
    kept: list[RunGroup]
    """The winners' groups, and all those of a method that has no finished run."""
    keys: list[str]
    """Those that were chosen."""


def selected(groups: list[RunGroup], axes: Axes, options: ReportOptions, notes: Notes) -> Tuning:
    """Of the groups that differ only in the keys to choose, the one with the best mean of `options.select`."""
    metric, keys = str(options.select), differing(groups)
    _check(groups, metric, options.over)
    if options.over:
        fixed = [key for key in keys if not within(key, options.over)]
    else:
        named = (*IDENTITY, *axes.rows, *axes.columns, *axes.scenario)
        fixed = [key for key in keys if key in named or within(key, CIRCUMSTANCES)]
    contests: dict[tuple[str, ...], list[RunGroup]] = {}
    for group in groups:
        contests.setdefault(group.values_of(fixed), []).append(group)
    places = [key for key in distinguishing(groups, fixed, [METHOD]) if key != METHOD]
    winners, kept, edges = [], [], dict[str, list[str]]()
    for rivals in contests.values():
        # The seeds that survive a setting would flatter it.
        whole = [group for group in rivals if len(group.finished) == len(group.runs)]
        if not whole:
            notes.warn(f"{rivals[0].label(fixed) or 'the method'} has no setting whose runs all finished")
        if not (scored := whole or [group for group in rivals if group.finished]):
            kept += rivals
            continue
        best = _best(scored, metric, options.sign(metric))
        grid = [key for key in keys if key in best.settings and len({group.cell(key) for group in rivals}) > 1]
        winners.append(Winner(best, {key: best.settings[key] for key in grid}, statistics.fmean(best.values(metric))))
        kept.append(best)
        for edge in filter(None, (_edge(best, rivals, key) for key in grid)):
            edges.setdefault(f"{best.name(METHOD)}: {edge}", []).append(best.label(places).replace(", ", " "))
    for edge, where in edges.items():
        notes.warn(f"{edge}, so a better one may lie beyond" + (f" (for {some(where)})" if any(where) else ""))
    chosen = options.over or dict.fromkeys(key for winner in winners for key in winner.settings)
    return Tuning(winners, kept, list(chosen))


def _check(groups: Sequence[RunGroup], metric: str, over: Sequence[str]) -> None:
    known = {key for group in groups for key in group.settings}
    for key in over:
        if key not in known:
            raise ConfigError(f"--over {key}: is no setting to choose. {nearest(key, known, differing(groups))}")
    if lacking := next((run for group in groups for run in group.finished if metric not in run.scores), None):
        hint = nearest(metric, [name for name in lacking.scores if name.startswith(ALLOWED[:2])])
        raise ConfigError(f"--select {metric}: {lacking.path} has no such score. {hint or 'Set data.val_fraction'}")


def _best(rivals: list[RunGroup], metric: str, sign: int) -> RunGroup:
    """Settings are compared on the seeds that they share, so that one that was run on more loses nothing by it.

    If the best has more seeds than others, those drop out, and the rest are compared again.
    """
    shared = set.intersection(*({run.seeds for run in group.finished} for group in rivals))

    def score(group: RunGroup) -> float:
        return sign * statistics.fmean(
            run.scores[metric] for run in group.finished if run.seeds in shared or not shared
        )

    best = max(rivals, key=score)
    rest = [group for group in rivals if len(group.finished) >= len(best.finished)]
    return _best(rest, metric, sign) if shared and len(rest) < len(rivals) else best


def _edge(best: RunGroup, rivals: Sequence[RunGroup], key: str) -> str:
    """Words for a chosen number that is the least or the greatest that was tried, even if without success."""
    value, tried = best.settings[key], {number(group.settings.get(key)) for group in rivals}
    grid = sorted(each for each in tried if each is not None)
    is_floor = value == 0 or (
        value == 1 and isinstance(value, int)
    )  # Nothing lies below a learning rate of 0, or a count of 1.
    if number(value) is None or len(grid) < 2 or not (value == grid[-1] or (value == grid[0] and not is_floor)):
        return ""
    return f"the chosen {key}={shown(value)} is on the edge of its grid ({shown(grid[0])} to {shown(grid[-1])})"
