"""The paper's figures: a panel for each column of its table, and a line for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from simulator.reports.charts import AXES, Chart, Series, mean_curve
from simulator.reports.comparison import UNITS, endings
from simulator.reports.layout import Grid
from simulator.reports.names import METHOD
from simulator.reports.pivot import Scale


@dataclass(frozen=True)
class Panels:
    title: str
    charts: list[Chart]
    """With the same labels on their axes."""
    shares_y: bool

    @classmethod
    def of(cls, layout: Grid, scale: Scale, against: str, methods: Sequence[str]) -> "Panels":
        """`methods` are all those that were found, so that a filter changes no method's style."""
        is_transposed, lines = layout.axes.is_transposed, layout.compared
        names = [{group.name(METHOD) for group in line.groups} for line in lines]
        is_by_method = sum(map(len, names)) == len(set().union(*names)) == len(lines)
        styles = [methods.index(min(own)) if is_by_method else place for place, own in enumerate(names)]
        charts = []
        for panel, column in enumerate(layout.rows if is_transposed else layout.columns):
            series = []
            for place, (line, style) in enumerate(zip(lines, styles, strict=True)):
                if group := layout.cells.get((panel, place) if is_transposed else (place, panel)):
                    label = line.heading if group.finished else f"{line.heading} ({endings(group)})"
                    runs = group.finished or group.runs
                    series += mean_curve(label, runs, scale.metric, against, style, not group.finished)
            x_label = AXES[against][0].capitalize()
            charts.append(Chart(column.heading, x_label, scale.title, [_scaled(s, scale.factor) for s in series]))
        sources = {
            (run.settings["data"], run.settings.get("data.path")) for g in layout.cells.values() for run in g.runs
        }
        return cls(f"{scale.title} against {UNITS[against]}", [c for c in charts if c.series], len(sources) == 1)

    @property
    def legend(self) -> list[Series]:
        """One of each line, in the order of the fullest panel."""
        found: dict[tuple[str, int], Series] = {}
        for chart in sorted(self.charts, key=lambda chart: -len(chart.series)):
            for series in chart.series:
                found.setdefault((series.label, series.style), series)
        return list(found.values())

    def finished(self) -> "Panels":
        """Without the lines of runs that haven't finished."""
        charts = [replace(chart, series=[s for s in chart.series if not s.is_dotted]) for chart in self.charts]
        return replace(self, charts=[chart for chart in charts if chart.series])

    def records(self) -> list[list[object]]:
        """Every point that is drawn."""
        rows: list[list[object]] = [["panel", "line", self.charts[0].x_label.lower(), "mean", "std"]]
        for chart in self.charts:
            for series in chart.series:
                spread = [None] * len(series.x) if series.spread is None else series.spread.tolist()
                points = zip(series.x.tolist(), series.y.tolist(), spread, strict=True)
                rows += [[chart.title, series.label, int(x) if x.is_integer() else x, y, std] for x, y, std in points]
        return rows


def _scaled(series: Series, factor: float) -> Series:
    spread = None if series.spread is None else series.spread * factor
    return replace(series, y=series.y * factor, spread=spread, is_patterned=True)
