"""Charts for pages and papers, by matplotlib."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from simulator.errors import printable
from simulator.reports.charts import STYLES, Chart, Series
from simulator.reports.panels import Panels
from simulator.reports.text import literal, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# TrueType, since many publishers refuse Type 3 fonts.
STYLE: dict[Any, Any] = {
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
}
# At the size that it is printed in, beside text of 9 or 10 points.
PAPER: dict[Any, Any] = {"font.size": 7, "axes.titlesize": 7.5, "axes.titlepad": 3, "axes.linewidth": 0.6}
PAPER |= {f"{axis}tick.major.{key}": value for axis in "xy" for key, value in {"size": 2, "pad": 1.5}.items()}
# In points: the least width of a panel, the room left of the panels, a line's height, and what fits a page.
PANEL, MARGIN, LINE, TALLEST = 62, 32, 9.5, 480
# Without a date, the same chart gives the same file.
METADATA = {"pdf": {"CreationDate": None}, "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"])}
MISSING = "Glyph .* missing"
MOST_PANELS, MOST_LINES = 24, 20  # Beyond these, the panels or the legend take a whole column.


def drawn(chart: Chart, kind: str) -> bytes:
    """As a `pdf`, a `png` or an `svg`, without the title, which belongs in a caption."""
    with _figure((8, 3.4) if chart.bar_width else (4.6, 3), {}) as figure:
        axes = figure.subplots()
        marks = _bars(axes, chart) if chart.bar_width else [_line(axes, series) for series in chart.series]
        axes.set(xlabel=literal(chart.x_label), ylabel=literal(chart.y_label))
        _ticks(axes, chart, "auto")
        labels = [literal(series.label) for series in chart.series]
        if any(labels) and (chart.bar_width or len(labels) <= STYLES):
            columns = max(1, min(len(labels), 60 // (6 + max(map(len, labels)))))
            axes.legend(marks, labels, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=columns, frameon=False)
        return _saved(figure, kind, bbox_inches="tight")


def drawn_matrix(scores: np.ndarray, name: str) -> bytes:
    """Of a stream's stages, as an `svg`: the score on each column's samples after each row's training."""
    with _figure((4.6, 3.4), {}) as figure:
        axes, (rows, columns) = figure.subplots(), scores.shape
        cells = axes.pcolormesh(np.arange(columns) + 1, np.arange(rows) + 1, scores, cmap="Blues", shading="nearest")
        figure.colorbar(cells, label=literal(name))
        for (row, column), score in np.ndenumerate(scores) if columns <= 10 else ():
            if not np.isnan(score):
                colour = "white" if np.asarray(cells.norm(score)) > 0.6 else "black"
                axes.text(column + 1, row + 1, f"{score:.2f}", ha="center", va="center", color=colour, fontsize=7)
        axes.set(xlabel="scored on stage", ylabel="after stage", ylim=(rows + 0.5, 0.5))
        axes.locator_params(integer=True)
        axes.grid(False)
        return _saved(figure, "svg", bbox_inches="tight")


def fits(panels: Panels) -> bool:
    return len(panels.charts) <= MOST_PANELS and len(panels.legend) <= MOST_LINES


def drawn_panels(panels: Panels, width: float, kind: str = "pdf") -> bytes:
    """It is `width` points wide, so that it is printed as it is drawn."""
    charts, legend = panels.charts, panels.legend
    down = math.ceil(len(charts) / max((width - MARGIN) // PANEL, 1))
    across = math.ceil(len(charts) / down)
    room = (width - MARGIN) / across
    titles = [_wrapped(chart.title, room - (0 if panels.shares_y else 6)) for chart in charts]
    labels = [_wrapped(series.label, width - 45) for series in legend]
    longest = max(_width(line) for label in labels for line in label.split("\n"))
    legend_rows = math.ceil(len(labels) / max(1, width // (29 + longest)))
    legend_columns = math.ceil(len(labels) / legend_rows)
    # The legend is filled column by column.
    starts = range(0, len(labels), legend_rows)
    legend_height = 5 + LINE * max(sum(map(_line_count, labels[start : start + legend_rows])) for start in starts)
    around = 14 + LINE * max(map(_line_count, titles))
    plot = min(max(0.62 * room, 72), 150, max((TALLEST - legend_height) / down - around, 25))
    height = down * (plot + around) + 2 * LINE
    with _figure((width / 72.27, (height + legend_height) / 72.27), PAPER) as figure:
        figure.set_layout_engine("constrained", w_pad=0.02, h_pad=0.02)
        grid = figure.subplots(down, across, sharey=panels.shares_y, squeeze=False).ravel()
        marks: dict[tuple[str, int], Any] = {}
        for axes, chart, title in zip(grid, charts, titles, strict=False):
            marks |= {(series.label, series.style): _line(axes, series) for series in chart.series}
            _ticks(axes, chart, max(2, int(room // 22)))
            axes.set_title(title)
        for axes in grid[len(charts) :]:
            axes.remove()
        figure.supylabel(
            _wrapped(charts[0].y_label, height - LINE), fontsize=7.5, ma="center", y=_middle(height, legend_height)
        )
        for axes in grid[max(len(charts) - across, 0) : len(charts)]:
            axes.set_xlabel(_wrapped(charts[0].x_label, room), labelpad=1.5)
        spacing = {
            "handlelength": 2.8,
            "handletextpad": 0.4,
            "columnspacing": 0.9,
            "labelspacing": 0.25,
            "borderpad": 0.25,
        }
        handles = [marks[series.label, series.style] for series in legend]
        figure.legend(handles, labels, loc="outside upper center", ncols=legend_columns, frameon=False, **spacing)
        return _saved(figure, kind)


def _middle(height: float, legend_height: float) -> float:
    """Of the panels, as a share of the figure's height."""
    return (height + LINE) / 2 / (height + legend_height)


@contextlib.contextmanager
def _figure(inches: tuple[float, float], style: dict[Any, Any]) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE | style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING)
        yield Figure(inches)


def _saved(figure: "Figure", kind: str, **how: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=150, metadata=METADATA.get(kind), **how)
    return file.getvalue()


def _line(axes: "Axes", series: Series) -> Any:
    x, y, look = series.x, series.y, dict[str, Any](linewidth=1.2)
    if series.is_patterned:
        # A few markers a line, each line's at other points, so that lines that coincide still show all theirs.
        step = math.ceil(len(x) / 4)
        look = {"linewidth": 0.9, "markevery": (int(step * (0.3 + 0.382 * series.style)) % step, step)}
        look |= {"markersize": 3, "markeredgewidth": 0.6, "markerfacecolor": "white" if series.style % 2 else None}
    if series.spread is not None:
        alpha = 0.09 if series.is_patterned else 0.15  # In grey, a few bands over each other would hide the lines.
        axes.fill_between(x, y - series.spread, y + series.spread, color=series.colour, alpha=alpha, linewidth=0)
    return axes.plot(x, y, color=series.colour, dashes=series.dashes, marker=series.marker, **look)[0]


def _bars(axes: "Axes", chart: Chart) -> list[Any]:
    """Each series is one object, since `axes.bar` would take seconds for the classes of many clients."""
    marks, top = [], np.zeros(len(chart.series[0].x))
    edges = (chart.series[0].x[:, None] + chart.bar_width * np.array([-0.45, 0.45, 0.5])).ravel()
    for series in chart.series:
        base, top = top, top + series.y
        is_bar = (series.y[:, None] * [1, 1, 0]).ravel() != 0
        marks.append(axes.fill_between(edges, base.repeat(3), top.repeat(3), is_bar, color=series.colour, linewidth=0))
    axes.set_ylim(bottom=0)
    return marks


def _ticks(axes: "Axes", chart: Chart, most: int | Literal["auto"]) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_axisbelow(True)
    axes.grid(axis="y", color="0.9")
    if chart.x_names:
        axes.set_xticks(range(len(chart.x_names)), map(literal, chart.x_names))
    elif chart.is_logarithmic:
        axes.set_xscale("log")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=True))


def _wrapped(text: str, width: float) -> str:
    return literal("\n".join(wrapped(printable(text), width, _width)))


def _width(line: str) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING)
        return text_to_path.get_text_width_height_descent(line, FontProperties(size=7.2), False)[0]


def _line_count(text: str) -> int:
    return text.count("\n") + 1
