"""`fedstack report`: from run folders to a table and figures."""

import argparse
import math

from simulator.config.compose import with_new_defaults
from simulator.errors import ConfigError, warn
from simulator.notes import WARNING
from simulator.reports import grouping, saving
from simulator.reports.comparison import Comparison, metrics_to_show, usual_target
from simulator.reports.reading import Run, find_runs
from simulator.reports.text import aligned
from simulator.runs.progress import say
from simulator.tasks.task import lower_is_better


def report(options: argparse.Namespace) -> None:
    if bool(options.select) != bool(options.over):
        raise ConfigError("--select and --over go together, as in --select val/accuracy --over local.lr")
    if options.target is not None and not math.isfinite(options.target):
        raise ConfigError(f"--target {options.target}: must be a finite number")

    def sign(metric: str) -> int:
        return -1 if lower_is_better(metric) or any(metric.endswith(name) for name in options.lower) else 1

    runs = [Run.read(path, with_new_defaults) for path in find_runs(options.folders)]
    warnings: list[str] = []
    groups = grouping.grouped(runs, warnings.append)
    grouping.check_comparable(groups, warnings.append)
    keys, metrics = grouping.differing(groups), metrics_to_show(groups, options.metric)
    endings = [_ending(run) for run in runs if not run.has_finished]
    method = "Mean ± sample standard deviation over the finished runs, of the saved model's scores."
    if options.select:
        groups = grouping.selected(groups, options.select, sign(options.select), options.over, warnings.append)
        metrics = list(dict.fromkeys([*metrics, options.select]))
        extreme = "highest" if sign(options.select) > 0 else "lowest"
        method += f" {', '.join(options.over)}: that of the {extreme} {options.select}."
    target = usual_target(groups, metrics[0], sign(metrics[0])) if options.target is None else options.target
    if target is not None and target > 1 and metrics[0].endswith("accuracy"):
        raise ConfigError(f"--target {target:g}: {metrics[0]} is a fraction, from 0 to 1")
    comparison = Comparison(groups, keys, metrics, target, sign(metrics[0]))
    method += f" The target is for {metrics[0]}." if target is not None and len(metrics) > 1 else ""

    say("\n".join([aligned(comparison.rows(), len(keys)), method, *endings]))
    for line in warnings:
        warn(f"{WARNING}{line}")
    if options.out:
        files = saving.files_of(comparison, method, [*(f"{WARNING}{line}" for line in warnings), *endings])
        saving.write(options.out, files)
        say(f"{', '.join(files)} are in {options.out}")


def _ending(run: Run) -> str:
    error = str(run.summary.get("error", "")).strip().splitlines()
    return f"{run.status} after round {run.rounds_done}: {run.path}" + "".join(f" ({line})" for line in error[-1:])
