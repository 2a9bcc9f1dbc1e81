"""Users' words in a table, a spreadsheet or a figure, where they must stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
LATEX |= {"±": r"$\pm$"} | {mark: "\\" + mark for mark in "&%$#_{}"}


def aligned(rows: list[list[str]], labels: int = 1) -> str:
    """Columns for a terminal. The first `labels` are flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([(cell.ljust if k < labels else cell.rjust)(widths[k]) for k, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def for_spreadsheets(text: str) -> str:
    """A cell that a spreadsheet won't take for a formula."""
    is_number = re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", text)
    return f"'{text}" if re.match(r"\s*[-+=@]|[\t\r]", text) and not is_number else text


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    cells = ([for_spreadsheets(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def as_latex(rows: Sequence[Sequence[str]], labels: int) -> str:
    """A tabular for the booktabs package. The first row is the header. The first `labels` columns are flush left."""
    header, *body = (" & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\" for row in rows)
    columns = "l" * labels + "r" * (len(rows[0]) - labels)
    lines = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, ""])


def literal(text: str) -> str:
    """A label that matplotlib won't take for maths."""
    return text.replace("$", r"\$")
