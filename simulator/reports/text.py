"""Users' words in a table or a figure, where they must stay text."""

import re

from simulator.errors import printable


def aligned(rows: list[list[str]], labels: int = 1) -> str:
    """Columns for a terminal. The first `labels` are flush left, and the rest flush right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([(cell.ljust if k < labels else cell.rjust)(widths[k]) for k, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def for_markdown(text: str) -> str:
    """Signs that a renderer would take for markup, maths or the end of a cell are escaped."""
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", printable(text))


def literal(text: str) -> str:
    """A label that matplotlib won't take for maths."""
    return printable(text, "\n").replace("$", r"\$")
