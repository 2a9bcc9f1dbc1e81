"""From run folders and options to a report, or to each method's best setting."""

from collections.abc import Sequence
from pathlib import Path

from simulator.config.compose import with_new_defaults
from simulator.errors import ConfigError, warn
from simulator.notes import Notes
from simulator.reports import saving, scoring
from simulator.reports.axes import Axes
from simulator.reports.comparison import Comparison, metrics_to_show, usual_target
from simulator.reports.conditions import filtered
from simulator.reports.fairness import check_comparable
from simulator.reports.grouping import RunGroup, differing, grouped
from simulator.reports.options import ReportOptions
from simulator.reports.reading import Run, find_runs
from simulator.reports.selection import Winner, selected
from simulator.reports.text import aligned
from simulator.runs.progress import say


def read_runs(folders: Sequence[Path]) -> list[Run]:
    return [Run.read(path, with_new_defaults) for path in find_runs(folders)]


def groups_of(runs: Sequence[Run], options: ReportOptions, notes: Notes) -> list[RunGroup]:
    """The runs that pass the filters, scored as asked, in groups that differ only in their seeds."""
    return grouped(scoring.scored(filtered(runs, options.where), options, notes), notes.warn)


def choose_settings(folders: Sequence[Path], options: ReportOptions, notes: Notes) -> list[Winner]:
    """Each method's best setting for each column, by `options.select`. One with no finished run has none.

    `notes` gets the warnings, such as that a chosen value is on the edge of its grid. A report over the same runs, with
    more seeds for the winners, chooses the same.
    """
    if not options.select:
        raise ConfigError("choosing a setting needs `select`, a validation score such as val/accuracy")
    groups = groups_of(read_runs(folders), options, notes)
    return selected(groups, Axes.of(groups, options), options, notes).winners


def write_report(folders: Sequence[Path], options: ReportOptions, out: Path | None = None) -> None:
    """Print the tables and the warnings for the runs under these folders, and write the files to `out`."""
    notes, runs = Notes(), read_runs(folders)
    groups = groups_of(runs, options, notes)
    axes = Axes.of(groups, options)
    keys, metrics = differing(groups), metrics_to_show(groups, options.metric)
    endings = [_ending(run) for run in filtered(runs, options.where) if not run.has_finished]
    method = f"Mean ± sample standard deviation over the finished runs, {scoring.described(options)}."
    if options.select:
        selection = selected(groups, axes, options, notes)
        groups, metrics = selection.kept, list(dict.fromkeys([*metrics, options.select]))
        if selection.keys:
            method += f" {', '.join(selection.keys)}: that of the {scoring.extreme(options, options.select)}."
    check_comparable(groups, axes, notes.warn)
    sign = options.sign(metrics[0])
    target = usual_target(groups, metrics[0], sign) if options.target is None else options.target
    if target is not None and target > 1 and metrics[0].endswith("accuracy"):
        raise ConfigError(f"--target {target:g}: {metrics[0]} is a fraction, from 0 to 1")
    comparison = Comparison(groups, keys, metrics, target, sign)
    method += f" The target is for {metrics[0]}." if target is not None and len(metrics) > 1 else ""

    say("\n".join([aligned(comparison.rows(), len(keys)), method, *endings]))
    for line in notes.warnings:
        warn(line)
    if out:
        files = saving.files_of(comparison, method, [*notes.warnings, *endings])
        saving.write(out, files)
        say(f"{', '.join(files)} are in {out}")


def _ending(run: Run) -> str:
    error = str(run.summary.get("error", "")).strip().splitlines()
    return f"{run.status} after round {run.rounds_done}: {run.path}" + "".join(f" ({line})" for line in error[-1:])
