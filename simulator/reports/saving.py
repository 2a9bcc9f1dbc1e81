"""A comparison as files: a page, tables and figures."""

import contextlib
import hashlib
import json
import re
from pathlib import Path

from simulator.errors import ConfigError
from simulator.notes import counted
from simulator.reports import page
from simulator.reports.comparison import UNITS, Comparison
from simulator.reports.figures import drawn
from simulator.reports.text import as_latex
from simulator.runs import folder
from simulator.runs.files import as_csv, replace_file, writing

# The hashes of a report's files, by which a later report knows that the user hasn't changed them.
WRITTEN = ".fedstack-report.json"


def files_of(comparison: Comparison, method: str, warnings: list[str]) -> dict[str, bytes]:
    charts = {
        re.sub(r"\W", "_", f"{metric}_by_{unit}") + ".pdf": chart
        for metric in comparison.metrics
        for against, unit in UNITS.items()
        if (chart := comparison.chart(metric, against)).series
    }
    labels, runs = len(comparison.keys), [run for group in comparison.groups for run in group.runs]
    listed = [[str(run.path), run.status, str(run.rounds_done)] for run in runs]
    html = page.page(
        f"A comparison of {counted(len(runs), 'run')}",
        page.warnings(warnings),
        page.table(comparison.rows(), labels),
        page.element("p", f"{method} A band is one deviation to each side, and a curve ends with its shortest run."),
        page.charts(charts.values()),
        page.element("h2", "Runs"),
        page.table([["folder", "status", "rounds"], *listed], 2),
    )
    texts = {"table.csv": as_csv(comparison.records()), "table.tex": as_latex(comparison.rows(), labels)}
    files = {folder.REPORT: html} | {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return files | {name: drawn(chart, "pdf") for name, chart in charts.items()}


def write(out: Path, files: dict[str, bytes]) -> None:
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
