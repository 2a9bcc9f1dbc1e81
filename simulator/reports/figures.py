"""Charts as files for a paper, by matplotlib."""

import io
import warnings
from typing import Any

import numpy as np

from simulator.reports.charts import Chart
from simulator.reports.text import literal

# TrueType, since many publishers refuse Type 3 fonts.
STYLE: dict[Any, Any] = {
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.usetex": False,
}


def drawn(chart: Chart, kind: str) -> bytes:
    """As a `pdf` or a `png`, without the title, which belongs in a caption."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, file = Figure((8, 3.4) if chart.bar_width else (4.6, 3)), io.BytesIO()
        axes, marks = figure.subplots(), []
        for number, series in enumerate(chart.series):
            x, y, colour = series.x, series.y, series.colour
            if chart.bar_width:
                base = np.sum([0 * y, *(lower.y for lower in chart.series[:number])], 0)
                marks.append(axes.bar(x, y, 0.9 * chart.bar_width, base, color=colour)[0])
                continue
            marks += axes.plot(
                x, y, color=colour, dashes=series.dashes, linewidth=1.2, marker="o" if len(x) == 1 else ""
            )
            if series.spread is not None:
                axes.fill_between(x, y - series.spread, y + series.spread, color=colour, alpha=0.15, linewidth=0)
        axes.set(xlabel=literal(chart.x_label), ylabel=literal(chart.y_label), axisbelow=True)
        axes.grid(axis="y", color="0.9")
        if chart.x_names:
            axes.set_xticks(range(len(chart.x_names)), map(literal, chart.x_names))
        elif chart.is_logarithmic:
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        labels = [literal(series.label) for series in chart.series]
        if any(labels):
            columns = max(1, min(len(labels), 60 // (6 + max(map(len, labels)))))
            axes.legend(marks, labels, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=columns, frameon=False)
        metadata = {"CreationDate": None} if kind == "pdf" else {}
        figure.savefig(file, format=kind, dpi=150, bbox_inches="tight", metadata=metadata)
    return file.getvalue()
