"""Users' words in a table or a figure, where they must stay text."""

import re
from collections.abc import Callable

from simulator.errors import printable


def aligned(rows: list[list[str]], labels: int = 1) -> str:
    """Columns for a terminal. The first `labels` are flush left, and the rest flush right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([(cell.ljust if k < labels else cell.rjust)(widths[k]) for k, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def wrapped(text: str, width: float, measure: Callable[[str], float]) -> list[str]:
    """Lines of at most this width, but for a word that is only a little wider, which is not cut."""
    lines = [""]
    for word in text.split():
        for place, piece in enumerate(word if measure(word) > 1.15 * width else [word]):
            longer = lines[-1] + (" " if lines[-1] and not place else "") + piece
            lines[-1:] = [longer] if not lines[-1] or measure(longer) <= width else [lines[-1], piece]
    return lines


def for_markdown(text: str) -> str:
    """Signs that a renderer would take for markup, maths or the end of a cell are escaped."""
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", printable(text))


def literal(text: str) -> str:
    """A label that matplotlib won't take for maths."""
    return printable(text, "\n").replace("$", r"\$")
