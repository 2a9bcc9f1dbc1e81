"""A run's own report.html."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from simulator.components.canaries import LOWER_BOUND
from simulator.reports import page
from simulator.reports.charts import Chart, Series, mean_curve
from simulator.reports.counts import Counts
from simulator.reports.names import METHOD, name_of, shown
from simulator.reports.reading import Run, number
from simulator.runs import folder
from simulator.runs.files import replace_file
from simulator.runs.progress import headlines
from simulator.runs.summary import warnings_of

SPLITS = ("train", "val", "test", "personal", "unseen")
STAGE = re.compile(r"stage(\d+)/(.*)")
PHASES = ("train", "aggregate", "server", "evaluate", "checkpoint")


def write_page(path: Path, counts: Counts) -> None:
    run = Run.read(path)
    settings, summary = run.settings, run.summary
    facts = f"{run.status.capitalize()} after {run.rounds_done:,} of {settings['rounds']:,} rounds"
    facts += f", in {summary.get('elapsed', 0):,.1f} s. Ranks: {summary['world_size']}, on the {summary['device']}."
    facts += f" Engine: {summary['engine']}."
    if "best" in summary:
        facts += f" The scores are those of the saved model, from round {summary['best']['round']}."
    scores = [
        key
        for key in run.scores
        if key.partition("/")[2] in (*_headlines(run), "loss", "epsilon") and not STAGE.match(key)
    ]
    scores += [key for key in run.scores if key.startswith("stream/") or key == LOWER_BOUND]
    html = page.page(
        f"{name_of(settings, METHOD)} on {name_of(settings, 'data')}: {path.resolve().name}",
        page.element("p", facts),
        page.element("p", settings["note"]) if settings.get("note") else "",
        page.warnings([*filter(None, [summary.get("error")]), *warnings_of(path)]),
        page.table([scores, [f"{run.scores[key]:.4f}" for key in scores]], 0),
        page.charts([*_curves(run), counts.chart(), *_spread(run), _time(run), _bytes(run)]),
        _stages(run),
        page.element("h2", "Config"),
        page.element("pre", "\n".join(f"{key}={shown(value)}" for key, value in settings.items())),
    )
    replace_file(path / folder.REPORT, html, synced=False)


def _headlines(run: Run) -> tuple[str, ...]:
    return headlines(run.scores, run.settings["task"])


def _lines(run: Run, metrics: list[str]) -> list[Series]:
    return [line for style, name in enumerate(metrics) for line in mean_curve(name, [run], name, "round", style)]


def _curves(run: Run) -> Iterator[Chart]:
    for score in (*_headlines(run), "loss"):
        yield Chart(f"Learning curves: {score}", "round", score, _lines(run, [f"{split}/{score}" for split in SPLITS]))
    yield Chart("Privacy spent", "round", "epsilon", _lines(run, ["privacy/epsilon"]))


def _spread(run: Run) -> Iterator[Chart]:
    """clients.csv is that of the last time that the run finished."""
    for score in _headlines(run) if run.has_finished else ():
        if f"personal/{score}" in run.scores and len(values := run.by_client(f"personal/{score}")):
            clients, edges = np.histogram(values, 20, (0, 1) if 0 <= values.min() <= values.max() <= 1 else None)
            bars = Series("", (edges[1:] + edges[:-1]) / 2, clients)
            title = f"Spread over {len(values):,} clients, each on its own test data"
            yield Chart(title, f"personal/{score}", "clients", [bars], edges[1] - edges[0])


def _stages(run: Run) -> str:
    """Each round that ends a stream's stage has a row of scores."""
    rows = [{int(found[1]): row[key] for key in row if (found := STAGE.match(key))} for row in run.metrics]
    if not (rows := [row for row in rows if row]):
        return ""
    stages = range(1, max(map(max, rows)) + 1)
    name = next(found[2] for row in run.metrics for key in row if (found := STAGE.match(key)))
    return page.matrix("Each stage's score", np.array([[row.get(k, np.nan) for k in stages] for row in rows]), name)


def _time(run: Run) -> Chart:
    seconds: dict[str, float] = defaultdict(float)
    for row in run.metrics:
        for phase in PHASES:
            seconds[phase] += number(row.get(f"time/{phase}")) or 0
    seconds["other"] = max(run.summary.get("elapsed", 0) - sum(seconds.values()), 0)
    bars = Series("", np.arange(len(seconds)), np.array(list(seconds.values())))
    return Chart("Where rank 0's time went", "", "seconds", [bars] if run.metrics else [], 1, list(seconds))


def _bytes(run: Run) -> Chart:
    """One line is dotted, since the two often coincide."""
    lines = [line for line in _lines(run, ["bytes/up", "bytes/down"]) if line.y.any()]
    return Chart(
        "Bytes sent so far", "round", "megabytes", [replace(s, y=s.y / 1e6, is_dotted=s.style > 0) for s in lines]
    )
