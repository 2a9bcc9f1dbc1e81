"""A web page that is one file: no script, and nothing to fetch. Whatever is given as text stays text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape

import numpy as np

from simulator.reports.charts import Chart
from simulator.reports.figures import drawn, drawn_matrix, drawn_panels, fits
from simulator.reports.panels import Panels
from simulator.reports.tables import PaperTable

PANELS_WIDTH = 520  # In points, before the page stretches them.
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
h1, p, li, figcaption { overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
.charts { gap: 1em 2.5em; margin-top: 1.5em }
figure { margin: 0 } figcaption, .best { font-weight: 600 } svg { width: 100%; height: auto }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
th { border-bottom-color: #222; white-space: normal; vertical-align: bottom } .label { text-align: left }
.warning { background: #fff4e0; border-left: 4px solid #ee7733; padding: .4em .8em; white-space: pre-wrap }
pre { columns: 20em; font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere }
pre { background: #f6f6f6; padding: 1em }
"""


def page(title: str, *sections: str) -> bytes:
    """`sections` are HTML, from the functions below."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{STYLE}</style></head>\n<body>"
        + "\n".join([element("h1", title), *sections])
        + "</body></html>\n"
    ).encode(errors="backslashreplace")


def element(tag: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def warnings(lines: Iterable[str]) -> str:
    return "".join(element("p", line, "warning") for line in lines)


def table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """The first row is the header. The first `labels` columns are flush left."""
    lines = (
        "".join(
            element("td" if number else "th", cell, "label" if place < labels else "") for place, cell in enumerate(row)
        )
        for number, row in enumerate(rows)
    )
    return _scrolling(lines)


def paper_table(given: PaperTable) -> str:
    header = "".join(element("th", text, "" if place else "label") for place, text in enumerate(given.header))
    rows = (
        element("td", heading, "label") + "".join(element("td", str(c), "best" if c.is_bold else "") for c in cells)
        for heading, cells in zip(given.rows, given.cells, strict=True)
    )
    return _scrolling([header, *rows]) + "".join(element("p", note) for note in given.notes)


def _scrolling(rows: Iterable[str]) -> str:
    return f'<div class="scrolls"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def figures(all_panels: Sequence[Panels]) -> str:
    """Those of several panels take the page's width. The others stand side by side."""
    parts = [charts(replace(each.charts[0], title=each.title) for each in all_panels if not each.charts[0].title)]
    for each in (each for each in all_panels if each.charts[0].title):
        drawing = _inline(drawn_panels(each, PANELS_WIDTH, "svg")) if fits(each) else charts(each.charts)
        parts += [element("h2", each.title), drawing]
    return "".join(parts)


def charts(all_charts: Iterable[Chart]) -> str:
    """Those that have anything to show."""
    shown = (element("figcaption", chart.title) + _inline(drawn(chart, "svg")) for chart in all_charts if chart.series)
    return f'<div class="charts">{"".join(f"<figure>{each}</figure>" for each in shown)}</div>'


def matrix(title: str, scores: np.ndarray, name: str) -> str:
    figure = element("figcaption", title) + _inline(drawn_matrix(scores, name))
    return f'<div class="charts"><figure>{figure}</figure></div>'


def _inline(svg: bytes) -> str:
    return svg[svg.index(b"<svg") :].decode()
