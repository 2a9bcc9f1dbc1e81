"""A report's files, which are a page, tables and figures, and writing them without losing any of the user's."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from simulator.errors import ConfigError
from simulator.notes import Notes, counted
from simulator.reports import page
from simulator.reports.comparison import UNITS, Comparison
from simulator.reports.figures import MOST_LINES, MOST_PANELS, drawn, drawn_panels, fits
from simulator.reports.latex import fitted_tabular, plain_tabular
from simulator.reports.panels import Panels
from simulator.reports.tables import PaperTable
from simulator.runs.files import as_csv, replace_file, writing

# The hashes of a report's files, by which a later report knows that the user hasn't changed them.
WRITTEN = ".fedstack-report.json"
PAPER = "paper"
"""The one folder that a report makes inside its own."""


def figure_name(metric: str, against: str) -> str:
    return re.sub(r"\W", "_", f"{metric}_by_{UNITS[against]}")


def overview_files(comparison: Comparison) -> dict[str, bytes | str]:
    """Those that show every setting that differs, by its key."""
    files: dict[str, bytes | str] = {"table.csv": as_csv(comparison.records())}
    files["table.tex"] = plain_tabular(comparison.rows(), len(comparison.keys))
    for metric in comparison.metrics:
        for against in UNITS:
            if (chart := comparison.chart(metric, against)).series:
                files[f"{figure_name(metric, against)}.pdf"] = drawn(chart, "pdf")
    return files


def paper_files(
    tables: Mapping[str, PaperTable], figures: Mapping[str, Panels], width: float, notes: Notes
) -> dict[str, bytes | str]:
    """The tables and the figures are given by their files' names, without an ending."""
    files: dict[str, bytes | str] = {}
    for name, table in tables.items():
        files[f"{name}.tex"], files[f"{name}.md"] = fitted_tabular(table, width), table.as_markdown()
        files[f"{name}.csv"] = as_csv(table.records)
    for name, panels in ((name, each.finished()) for name, each in figures.items()):
        if not fits(panels):
            notes.warn(
                f"a figure in {PAPER}/ has at most {MOST_PANELS} panels and {MOST_LINES} lines, so these have only "
                "their CSV files. Narrow the report with --select or --where"
            )
        elif panels.charts:
            files[f"{name}.pdf"] = drawn_panels(panels, width)
        if panels.charts:
            files[f"{name}.csv"] = as_csv(panels.records())
    return {f"{PAPER}/{name}": content for name, content in files.items()}


def listing(names: Iterable[str], out: Path) -> str:
    """A line for each folder. A figure's numbers go without saying."""
    paths, lines = list(map(Path, names)), []
    for place in dict.fromkeys(path.parent for path in paths):
        own = [path for path in paths if path.parent == place]
        figures = [path.stem for path in own if path.suffix == ".pdf"]
        others = ", ".join(path.name for path in own if path.stem not in figures)
        lines.append(f"{others} and {counted(len(figures), 'figure')} are in {out / place}")
    return "\n".join(lines)


def report_page(
    comparison: Comparison,
    method: str,
    tables: Sequence[PaperTable],
    figures: Sequence[Panels],
    warnings: Sequence[str],
) -> bytes:
    runs = [run for group in comparison.groups for run in group.runs]
    listed = [[str(run.path), run.status, run.settings.get("note") or "", str(run.rounds_done)] for run in runs]
    listed.insert(0, ["folder", "status", "note", "rounds"])
    if not any(run.settings.get("note") for run in runs):
        listed = [[folder, status, rounds] for folder, status, _, rounds in listed]
    return page.page(
        f"A comparison of {counted(len(runs), 'run')}",
        page.warnings(warnings),
        *map(page.paper_table, tables),
        page.figures(figures),
        page.element("p", "A band is one standard deviation to each side, and a curve ends with its shortest run."),
        page.element("h2", "Settings"),
        page.table(comparison.rows(), len(comparison.keys)),
        page.element("p", method),
        page.element("h2", "Runs"),
        page.table(listed, len(listed[0]) - 1),
    )


def write(out: Path, given: Mapping[str, bytes | str]) -> None:
    """Replace an earlier report, and nothing else."""
    files = {
        name: own.encode(errors="backslashreplace") if isinstance(own, str) else own for name, own in given.items()
    }
    earlier: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads((out / WRITTEN).read_bytes()))
    try:
        present = {
            file.relative_to(out).as_posix(): file for pattern in ("*", f"{PAPER}/*") for file in out.glob(pattern)
        }
        ours = [file for name, file in present.items() if name in earlier and _hash(file.read_bytes()) == earlier[name]]
        if taken := next((out / name for name in files if name in present and out / name not in ours), None):
            raise ConfigError(
                f"{taken}: is not as an earlier report left it, and is never overwritten. Name another --out"
            )
        (out / PAPER).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--out {out}: can't write {error.filename}: {error.strerror}") from None
    for file in ours:
        with writing(file):
            file.unlink()
    replace_file(out / WRITTEN, json.dumps({name: _hash(content) for name, content in files.items()}))
    for name, content in files.items():
        replace_file(out / name, content)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
