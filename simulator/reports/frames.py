"""Reports from Python, as pandas tables."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulator.errors import ConfigError, require, warn
from simulator.notes import Notes
from simulator.reports.layout import Axes
from simulator.reports.names import METHOD, heading_of, name_of
from simulator.reports.options import ReportOptions
from simulator.reports.reading import BYTES, Run
from simulator.reports.report import groups_of, read_runs, write_report
from simulator.reports.selection import selected

if TYPE_CHECKING:
    import pandas

Folder = str | os.PathLike[str]


def load_runs(
    *folders: Folder | Iterable[Folder],
    where: str | Sequence[str] | Mapping[str, Any] = (),
    last: int | None = None,
    best: str | None = None,
    select: str | None = None,
    over: str | Sequence[str] = (),
    lower: str | Sequence[str] = (),
    by_round: bool = False,
) -> "pandas.DataFrame":
    """A row for each run under these folders, or with `by_round` for each of its rounds. Raises ConfigError.

    The columns are `run_dir`, `method`, `split`, `status`, every config key, `round` and every metric. A run that has
    not finished has no scores, so that it is in no mean; `by_round` gives what it has logged.
    The other arguments are those of `fedstack report`.
    """
    import pandas

    if by_round and (last or best) and not select:
        raise ConfigError("simulator.load_runs: by_round gives every round, so last and best have no effect")
    given = {"where": where, "last": last, "best": best, "select": select, "over": over, "lower": lower}
    options, notes = ReportOptions.from_dict(given), Notes()
    groups = groups_of(read_runs(_paths(folders)), options, notes)
    axes = Axes.of(groups, options)
    if select:
        groups = selected(groups, axes, options, notes).kept
    for line in notes.warnings:
        warn(line)
    runs = sorted((run for group in groups for run in group.runs), key=lambda run: run.path)
    split = ["partition", *(key for key in axes.columns if key.startswith("partition."))]
    facts = pandas.DataFrame([_facts(run, split) for run in runs])
    outcomes = [run.metrics if by_round else [_outcome(run)] for run in runs]
    scores = pandas.DataFrame([row for rows in outcomes for row in rows])
    repeated = facts.loc[facts.index.repeat([len(rows) for rows in outcomes])].reset_index(drop=True)
    return pandas.concat([repeated, scores.drop(columns=[BYTES, *facts.columns], errors="ignore")], axis=1)


def report(*folders: Folder | Iterable[Folder], out: Folder | None = None, **options: Any) -> "pandas.DataFrame":
    """`fedstack report`, with its options as arguments. Raises ConfigError.

    Returns the numbers of paper/table.csv, and with a `baseline` those of paper/paired.csv beside them.
    """
    import pandas

    tables = write_report(_paths(folders), ReportOptions.from_dict(options), _paths([out])[0] if out else None)
    means, *paired = (pandas.DataFrame(own[1:], columns=own[0]) for own in (each.records for each in tables.values()))
    return means.set_index(means.columns[0]).join([each.set_index(each.columns[0]) for each in paired])


def _paths(folders: Sequence[Folder | Iterable[Folder]]) -> list[Path]:
    paths: list[Any] = []
    for given in folders:
        paths += list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    are_paths = bool(paths) and all(isinstance(each, str | os.PathLike) for each in paths)
    require(are_paths, "folders", paths, "one or more paths, such as 'sweeps/mu'")
    return [Path(path).expanduser() for path in paths]


def _facts(run: Run, split: list[str]) -> dict[str, Any]:
    names = {METHOD: name_of(run.settings, METHOD, in_words=True), "split": heading_of(run.settings, split, {})}
    facts = {"run_dir": str(run.path), **names, "status": run.summary.get("status", "running")}
    # A tuple can be grouped by, which a list can't.
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in run.settings.items()}
    return facts | {key: value for key, value in settings.items() if key not in facts}


def _outcome(run: Run) -> dict[str, Any]:
    return {"round": run.rounds_done, "elapsed": run.summary.get("elapsed"), **(run.scores if run.has_finished else {})}
