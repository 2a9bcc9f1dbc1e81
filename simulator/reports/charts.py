"""What a chart shows, apart from how it is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simulator.federation.stats import CLOCK
from simulator.reports.reading import BYTES, Run

# The first ones are from Paul Tol's schemes for colour-blind readers.
COLOURS = ["#0077bb", "#ee7733", "#009988", "#cc3311", "#33bbee", "#ee3377", "#999933", "#332288", "#882255", "#888888"]
COLOURS += [
    "#88ccee",
    "#ddcc77",
    "#44aa99",
    "#cc6677",
    "#117733",
    "#aa4499",
    "#bbcc33",
    "#ffaabb",
    "#663333",
    "#222222",
]
AXES = {"round": ("round", 1.0), CLOCK: ("simulated seconds", 1.0), BYTES: ("megabytes, up and down", 1e-6)}
"""What a metric is drawn against: the axis's label, and the factor to its unit."""
MOST_POINTS = 500
DASHES = [(), (5, 2), (5, 2, 1, 2)]
STYLES = len(COLOURS) * len(DASHES)
"""With more lines than this, some look alike, and a legend can't tell which is which."""
# For lines that must be told apart in grey. The counts have no common factor, so a pair recurs only after 42 lines.
PATTERNS = [(), (4, 1.5), (1, 1.2), (5, 1.3, 1, 1.3), (8, 2), (3, 1.2, 1, 1.2, 1, 1.2)]
MARKERS = "os^Dv*X"


@dataclass(frozen=True)
class Series:
    label: str
    x: np.ndarray
    y: np.ndarray
    spread: np.ndarray | None = None
    """A band reaches this far to each side."""
    style: int = 0
    is_dotted: bool = False
    """For a side issue, such as runs that haven't finished."""
    is_patterned: bool = False
    """Whether it has dashes and a marker of its own, and not only a colour."""

    @property
    def marker(self) -> str:
        return MARKERS[self.style % len(MARKERS)] if self.is_patterned else "o" if len(self.x) == 1 else ""

    @property
    def colour(self) -> str:
        return COLOURS[self.style % len(COLOURS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        if self.is_patterned and not self.is_dotted:
            return PATTERNS[self.style % len(PATTERNS)]
        return (1, 2) if self.is_dotted else DASHES[self.style // len(COLOURS) % len(DASHES)]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    bar_width: float = 0.0
    """If not 0, the series are bars on the same x, stacked. Otherwise they are lines."""
    x_names: Sequence[str] = ()
    """For x = 0, 1, 2 and so on, in place of numbers."""

    @property
    def is_logarithmic(self) -> bool:
        """Whether x is, since some lines would otherwise be squeezed against the axis."""
        ends = [series.x[-1] for series in self.series if not series.is_dotted]
        return bool(ends and min(series.x[0] for series in self.series) > 0 and max(ends) > 20 * min(ends))


def mean_curve(
    label: str, runs: Sequence[Run], metric: str, against: str, style: int, is_dotted: bool = False
) -> list[Series]:
    """The mean over runs at the rounds that all of them have, with the standard deviation. Empty if there is none."""
    curves = [curve for run in runs if (curve := run.curve(metric, against))]
    if not (rounds := sorted(set.intersection(*map(set, curves))) if curves else []):
        return []
    kept = np.unique(np.linspace(0, len(rounds) - 1, min(len(rounds), MOST_POINTS)).round().astype(int))
    x, y = np.array([[curve[rounds[place]] for place in kept] for curve in curves], float).transpose(2, 0, 1)
    spread = y.std(0, ddof=1) if len(curves) > 1 else None
    return [Series(label, x.mean(0) * AXES[against][1], y.mean(0), spread, style, is_dotted)] if x.any() else []
