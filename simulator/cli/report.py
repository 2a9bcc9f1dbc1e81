"""`fedstack report`: its flags."""

import argparse
from pathlib import Path
from typing import Any

from simulator.runtime.autoload import defer_plugins

EXAMPLES = """examples:
  fedstack report sweeps/all --out figures
  fedstack report sweeps/all --select val/accuracy --last 5 --baseline fedavg --decimals 2
  fedstack report sweeps/all --where partition=dirichlet --rows aggregator --columns attack
"""


def report(arguments: list[str]) -> int:
    values = vars(_parser().parse_intermixed_args(arguments))
    folders, out = values.pop("folders"), values.pop("out")
    defer_plugins()
    # Imported late, so that --help doesn't wait for torch.
    from simulator.reports.options import ReportOptions
    from simulator.reports.report import write_report

    write_report(folders, ReportOptions.from_dict(values | {"headings": dict(values["headings"] or [])}), out)
    return 0


def _parser() -> argparse.ArgumentParser:
    def path(word: str) -> Path:
        return Path(word).expanduser()

    parser = argparse.ArgumentParser(
        "fedstack report",
        usage="fedstack report DIR... [--out DIR] [OPTIONS]",
        description="Compare runs, grouped by the settings that differ, in tables and figures for a paper.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    names: dict[str, Any] = {"action": "append", "metavar": "NAME,..."}
    keys: dict[str, Any] = {"action": "append", "metavar": "KEY,..."}
    add = parser.add_argument
    add("folders", nargs="+", type=path, metavar="DIR", help="a run, or a folder with runs under it")
    add("--out", type=path, metavar="DIR", help="where to write a page, tables and figures")
    add("--where", action="append", metavar="KEY=VALUE,...", help="keep only these runs; also with != < <= > >=")

    add = parser.add_argument_group("scores").add_argument
    add("--metric", **names, help="what to show; by default the headline scores")
    add("--lower", **names, help="your own metrics for which lower is better")
    add("--last", type=int, metavar="K", help="score a run by the mean of its last K evaluations")
    add("--best", metavar="NAME", help="score a run at its best round by this validation score")
    add("--select", metavar="NAME", help="keep each method's best setting by this validation score")
    add("--over", **keys, help="the settings to choose, such as local.lr; by default those of training")
    add("--target", type=float, help="count the rounds until the first metric reaches this")
    add("--baseline", metavar="METHOD", help="compare the others with it, seed by seed")

    add = parser.add_argument_group("the paper's table and figures").add_argument
    add("--rows", **keys, help="by default the method")
    add("--columns", **keys, help="by default the data, split, attack and stragglers, where they differ")
    add("--order", action="extend", nargs="+", metavar="NAME", help="rows and columns that come first, in this order")
    add("--headings", action="append", nargs=2, metavar=("NAME", "TEXT"), help="your words for a row, column or key")
    add("--average", action=argparse.BooleanOptionalAction, help="add the mean of the columns to each row")
    add("--percent", action=argparse.BooleanOptionalAction, help="by default for accuracy and its like")
    add("--decimals", type=int, metavar="N", help="by default 1 for per cent, and otherwise 3")
    add("--width", type=float, metavar="POINTS", help="of the paper's column; by default 229")
    return parser
