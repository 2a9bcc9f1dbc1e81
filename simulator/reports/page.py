"""A web page that is one file: no script, and nothing to fetch. Whatever is given as text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

from simulator.reports import svg
from simulator.reports.charts import Chart

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
h1, p, li, figcaption { overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
.charts { gap: 1em 2.5em; margin-top: 1.5em }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: #444 } .grid { stroke: #ddd }
.legend { font-size: 13px; margin: 0 } .legend span { display: inline-block; margin-right: 1em }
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
    return f'<div class="scrolls"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def charts(all_charts: Iterable[Chart]) -> str:
    """Those that have anything to show."""
    return f'<div class="charts">{"".join(svg.figure(chart) for chart in all_charts if chart.series)}</div>'
