"""From run folders and options to a report, or to each method's best setting."""

from collections.abc import Sequence
from pathlib import Path

from simulator.errors import ConfigError, warn
from simulator.notes import Notes
from simulator.reports import files
from simulator.reports.comparison import Comparison, check_comparable, metrics_to_show, usual_target
from simulator.reports.grouping import RunGroup, differing, grouped
from simulator.reports.layout import Axes, Grid
from simulator.reports.names import METHOD, name_of
from simulator.reports.options import ReportOptions, filtered
from simulator.reports.panels import Panels
from simulator.reports.pivot import Scale, means_table, paired_table
from simulator.reports.reading import Run, find_runs
from simulator.reports.selection import Winner, described, extreme, scored, selected
from simulator.reports.tables import PaperTable
from simulator.reports.text import aligned
from simulator.runs import folder
from simulator.runs.progress import say


def read_runs(folders: Sequence[Path]) -> list[Run]:
    return [Run.read(path) for path in find_runs(folders)]


def groups_of(runs: Sequence[Run], options: ReportOptions, notes: Notes) -> list[RunGroup]:
    """The runs that pass the filters, scored as asked, in groups that differ only in their seeds."""
    return grouped(scored(filtered(runs, options.where), options, notes), notes.warn)


def choose_settings(folders: Sequence[Path], options: ReportOptions, notes: Notes) -> list[Winner]:
    """Each method's best setting for each column, by `options.select`. One with no finished run has none.

    `notes` gets the warnings, such as that a chosen value is on the edge of its grid. A report over the same runs, with
    more seeds for the winners, chooses the same.
    """
    if not options.select:
        raise ConfigError("choosing a setting needs `select`, a validation score such as val/accuracy")
    groups = groups_of(read_runs(folders), options, notes)
    return selected(groups, Axes.of(groups, options), options, notes).winners


def write_report(folders: Sequence[Path], options: ReportOptions, out: Path | None = None) -> dict[str, PaperTable]:
    """Print the tables and the warnings for the runs under these folders, and write the files to `out`.

    Returns the paper's tables by their files' names.
    """
    notes, runs = Notes(), read_runs(folders)
    groups = groups_of(runs, options, notes)
    axes = Axes.of(groups, options)
    keys, metrics, chosen = differing(groups), metrics_to_show(groups, options.metric), []
    method = f"Mean ± sample standard deviation over the finished runs, {described(options)}."
    if options.select:
        selection = selected(groups, axes, options, notes)
        groups, chosen = selection.kept, selection.keys
        method += f" {', '.join(chosen)}: that of the {extreme(options, options.select)}." if chosen else ""
    check_comparable(groups, axes, notes.warn)
    comparison = _comparison(groups, keys, metrics, options)
    if comparison.target is not None and len(comparison.metrics) > 1:
        method += f" The target is for {metrics[0]}."

    layout = Grid.of(groups, axes, options, notes)
    scales = {metric: Scale.of(metric, groups, options) for metric in comparison.metrics}
    shown = [scales[metric] for metric in (metrics if options.metric else metrics[:1])]
    tables = {"table": means_table(layout, shown, chosen, options)}
    if options.baseline:
        tables["paired"] = paired_table(layout, shown, options, notes)
    endings = [_ending(run) for run in filtered(runs, options.where) if not run.has_finished]
    say("\n".join([aligned(comparison.rows(), len(keys)), method, *endings]))
    if len(layout.columns) > 1 or options.shapes_the_table:
        say("".join(f"\n{table.as_text()}\n" for table in tables.values()).removesuffix("\n"))

    written: dict[str, bytes | str] = {}
    if out:
        figures = _figures(layout, scales, comparison.costs, runs)
        for_paper = {name: each for (metric, name), each in figures.items() if scales[metric] in shown}
        written = files.overview_files(comparison) | files.paper_files(tables, for_paper, options.width, notes)
        parts = list(tables.values()), list(figures.values()), [*notes.warnings, *endings]
        written = {folder.REPORT: files.report_page(comparison, method, *parts)} | written
    for line in notes.warnings:
        warn(line)
    if out:
        files.write(out, written)
        say(files.listing(written, out))
    return tables


def _comparison(groups: list[RunGroup], keys: list[str], metrics: list[str], options: ReportOptions) -> Comparison:
    sign = options.sign(metrics[0])
    target = usual_target(groups, metrics[0], sign) if options.target is None else options.target
    if target is not None and target > 1 and metrics[0].endswith("accuracy"):
        raise ConfigError(f"--target {target:g}: {metrics[0]} is a fraction, from 0 to 1")
    return Comparison(groups, keys, list(dict.fromkeys(filter(None, [*metrics, options.select]))), target, sign)


def _figures(
    layout: Grid, scales: dict[str, Scale], costs: Sequence[str], runs: Sequence[Run]
) -> dict[tuple[str, str], Panels]:
    """Those that have anything to show, by their metric and their file's name."""
    methods = sorted({name_of(run.settings, METHOD) for run in runs if run.settings}, key=str.casefold)
    return {
        (metric, files.figure_name(metric, cost)): panels
        for metric, scale in scales.items()
        for cost in costs
        if (panels := Panels.of(layout, scale, cost, methods)).charts
    }


def _ending(run: Run) -> str:
    error = str(run.summary.get("error", "")).strip().splitlines()
    return f"{run.status} after round {run.rounds_done}: {run.path}" + "".join(f" ({line})" for line in error[-1:])
