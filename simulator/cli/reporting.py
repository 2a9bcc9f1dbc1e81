"""`fedstack report`: from run folders to a table and figures."""

import argparse
import contextlib
import hashlib
import json
import math
import re
from pathlib import Path

from simulator.cli.compose import upgraded
from simulator.errors import ConfigError, warn
from simulator.reports import grouping, page
from simulator.reports.comparison import UNITS, Comparison, metrics_to_show, usual_target
from simulator.reports.figures import drawn
from simulator.reports.results import Run, find_runs
from simulator.reports.text import aligned, as_csv, as_latex
from simulator.runs import folder
from simulator.runs.files import replace_file, writing
from simulator.runs.progress import say

# The hashes of a report's files, by which a later report knows that the user hasn't changed them.
WRITTEN = ".fedstack-report.json"


def report(options: argparse.Namespace) -> None:
    if bool(options.select) != bool(options.over):
        raise ConfigError("--select and --over go together, as in --select val/accuracy --over local.lr")
    if options.target is not None and not math.isfinite(options.target):
        raise ConfigError(f"--target {options.target}: must be a finite number")
    runs = [Run.read(path, upgraded) for path in find_runs(options.folders)]
    warnings: list[str] = []
    groups = grouping.grouped(runs, warnings.append)
    grouping.check_comparable(groups, warnings.append)
    keys, metrics = grouping.differing(groups), metrics_to_show(groups, options.metric)
    endings = [_ending(run) for run in runs if not run.has_finished]
    method = "Mean ± sample standard deviation over the finished runs, of the saved model's scores."
    if options.select:
        groups = grouping.selected(groups, options.select, options.over, warnings.append)
        metrics = list(dict.fromkeys([*metrics, options.select]))
        method += f" {', '.join(options.over)}: the best by {options.select}."
    target = usual_target(groups, metrics[0]) if options.target is None else options.target
    comparison = Comparison(groups, keys, metrics, target)
    method += f" The target is for {metrics[0]}." * (target is not None and len(metrics) > 1)

    say("\n".join([aligned(comparison.rows(), len(keys)), method, *endings]))
    for line in warnings:
        warn(f"warning: {line}")
    if options.out:
        files = _files(comparison, method, [*(f"warning: {line}" for line in warnings), *endings])
        _write(options.out, files)
        say(f"{', '.join(files)} are in {options.out}")


def _ending(run: Run) -> str:
    error = str(run.summary.get("error", "")).strip().splitlines()
    return f"{run.status} after round {run.rounds_done}: {run.path}" + "".join(f" ({line})" for line in error[-1:])


def _files(comparison: Comparison, method: str, warnings: list[str]) -> dict[str, bytes]:
    charts = {
        re.sub(r"\W", "_", f"{metric}_by_{unit}") + ".pdf": chart
        for metric in comparison.metrics
        for against, unit in UNITS.items()
        if (chart := comparison.chart(metric, against)).series
    }
    labels, runs = len(comparison.keys), [run for group in comparison.groups for run in group.runs]
    listed = [[str(run.path), run.status, str(run.rounds_done)] for run in runs]
    html = page.page(
        f"A comparison of {len(runs)} run{'s' * (len(runs) > 1)}",
        page.warnings(warnings),
        page.table(comparison.rows(), labels),
        page.element("p", f"{method} A band is one such deviation to each side."),
        page.charts(charts.values()),
        page.element("h2", "Runs"),
        page.table([["folder", "status", "rounds"], *listed], 2),
    )
    texts = {"table.csv": as_csv(comparison.records()), "table.tex": as_latex(comparison.rows(), labels)}
    files = {folder.REPORT: html} | {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return files | {name: drawn(chart, "pdf") for name, chart in charts.items()}


def _write(out: Path, files: dict[str, bytes]) -> None:
    """Replace an earlier report, and nothing else."""
    earlier: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads((out / WRITTEN).read_bytes()))
    try:
        out.mkdir(parents=True, exist_ok=True)
        ours = [
            file for file in out.iterdir() if file.name in earlier and _hash(file.read_bytes()) == earlier[file.name]
        ]
    except OSError as error:
        raise ConfigError(f"--out {out}: can't write there: {error.strerror}") from None
    if taken := next((out / name for name in files if (out / name).exists() and out / name not in ours), None):
        raise ConfigError(f"{taken}: is not as an earlier report left it, and is never overwritten. Name another --out")
    for file in ours:
        with writing(file):
            file.unlink()
    replace_file(out / WRITTEN, json.dumps({name: _hash(content) for name, content in files.items()}))
    for name, content in files.items():
        replace_file(out / name, content)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
