"""Charts for web pages. Every run ends with a page, which matplotlib would draw more slowly than a short run trains."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

import numpy as np

from simulator.reports.charts import Chart, Series

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 290, 62, 504, 10, 246
Scale = Callable[[np.ndarray], np.ndarray]


def figure(chart: Chart, limits: Sequence[float] = (), has_legend: bool = True) -> str:
    """The chart with its title, as HTML. Its y axis reaches at least to the `limits`."""
    xs = np.concatenate([series.x for series in chart.series]).astype(float)
    if chart.bar_width:
        ys = np.append(np.sum([series.y for series in chart.series], 0), 0)
        xs = np.append(xs - chart.bar_width * 0.6, xs + chart.bar_width * 0.6)
    else:
        ys = np.concatenate([limits, *(series.extent for series in chart.series)])
    across, x_ticks = _axis(xs, LEFT, RIGHT, chart.is_logarithmic, False)
    up, y_ticks = _axis(ys, BOTTOM, TOP, False, True)
    if all((series.x % 1 == 0).all() for series in chart.series):
        x_ticks = {x: text for x, text in x_ticks.items() if x % 1 == 0}
    parts = []
    for y, text in y_ticks.items():
        at = up(np.array(y))
        parts.append(f'<path class="grid" d="M{LEFT} {at:.1f}H{RIGHT}"/>' + _text(LEFT - 6, at + 4, text, "end"))
    for x, text in (dict(enumerate(chart.x_names)) or x_ticks).items():
        at = across(np.array(x))
        parts.append(f'<path class="grid" d="M{at:.1f} {BOTTOM}v4"/>' + _text(at, BOTTOM + 17, text))
    parts += (_bars if chart.bar_width else _lines)(chart, across, up)
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 8, chart.x_label))
    parts.append(f'<g transform="rotate(-90)">{_text(-(TOP + BOTTOM) / 2, 12, chart.y_label)}</g>')
    return (
        f"<figure><figcaption>{escape(chart.title)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(chart.title)}">{"".join(parts)}</svg>'
        f"{legend(chart.series, bool(chart.bar_width)) if has_legend else ''}</figure>"
    )


def legend(all_series: Sequence[Series], of_bars: bool = False) -> str:
    entries = "".join(
        f'<span><svg width="28" height="10"><path d="M0 5h28" stroke="{series.colour}" '
        f'stroke-width="{10 if of_bars else 2}" stroke-dasharray="{_dashes(series.dashes)}"/></svg> '
        f"{escape(series.label)}</span>"
        for series in all_series
        if series.label
    )
    return f'<p class="legend">{entries}</p>'


def _axis(values: np.ndarray, start: int, end: int, logarithmic: bool, rounded: bool) -> tuple[Scale, dict[float, str]]:
    """From values to pixels, and the ticks' labels. A `rounded` axis ends on ticks."""
    shape: Scale = np.log10 if logarithmic else np.asarray
    low, high = float(shape(values.min())), float(shape(values.max()))
    if high - low <= 1e-9 * abs(high):
        margin = abs(high) / 10 or 1
        low, high = low - margin * bool(low), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = max(next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= 6), logarithmic)
    if rounded:
        low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    places = [place * step for place in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    ticks = [float(f"{10.0**place if logarithmic else place:.12g}") for place in places]
    return lambda v: start + (shape(v) - low) / (high - low) * (end - start), {tick: f"{tick:,g}" for tick in ticks}


def _lines(chart: Chart, across: Scale, up: Scale) -> Iterator[str]:
    def points(x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across(x).tolist(), up(y).tolist(), strict=True))

    for series in chart.series:
        x, y, title = series.x, series.y, f"<title>{escape(series.label)}: {series.y[-1]:.4g}</title>"
        if series.spread is not None:
            outline = f"{points(x, y + series.spread)} {points(x[::-1], (y - series.spread)[::-1])}"
            yield f'<polygon points="{outline}" fill="{series.colour}" opacity="0.15"/>'
        yield (
            f'<polyline points="{points(x, y)}" fill="none" stroke="{series.colour}" stroke-width="1.6" '
            f'stroke-linejoin="round" stroke-dasharray="{_dashes(series.dashes)}">{title}</polyline>'
            f'<circle cx="{across(x[-1]):.1f}" cy="{up(y[-1]):.1f}" r="2.5" fill="{series.colour}">{title}</circle>'
        )


def _bars(chart: Chart, across: Scale, up: Scale) -> Iterator[str]:
    x = chart.series[0].x
    lefts, rights = (across(x + side * chart.bar_width).tolist() for side in (-0.45, 0.45))
    base = np.zeros(len(x))
    for series in chart.series:
        boxes = zip(lefts, rights, up(base).tolist(), up(base + series.y).tolist(), strict=True)
        outline = "".join(f"M{a:.1f} {low:.1f}H{b:.1f}V{high:.1f}H{a:.1f}z" for a, b, low, high in boxes if low != high)
        yield f'<path d="{outline}" fill="{series.colour}"><title>{escape(series.label)}</title></path>'
        base = base + series.y


def _text(x: float | np.ndarray, y: float | np.ndarray, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _dashes(dashes: tuple[float, ...]) -> str:
    return " ".join(str(1.5 * dash) for dash in dashes) or "none"
