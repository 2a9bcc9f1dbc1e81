"""Users' words in a table or a figure, where they must stay text."""

from collections.abc import Sequence

from simulator.errors import printable

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
LATEX |= {"±": r"$\pm$"} | {mark: "\\" + mark for mark in "&%$#_{}"}


def aligned(rows: list[list[str]], labels: int = 1) -> str:
    """Columns for a terminal. The first `labels` are flush left, and the rest flush right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([(cell.ljust if k < labels else cell.rjust)(widths[k]) for k, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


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
