"""Users' words in a table, a spreadsheet or a figure, where they must stay text."""

import re


def aligned(rows: list[list[str]], labels: int = 1) -> str:
    """Columns for a terminal. The first `labels` are flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([(cell.ljust if k < labels else cell.rjust)(widths[k]) for k, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def for_spreadsheets(text: str) -> str:
    """A cell that a spreadsheet won't take for a formula."""
    is_number = re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", text)
    return f"'{text}" if re.match(r"\s*[-+=@]|[\t\r]", text) and not is_number else text


def literal(text: str) -> str:
    """A label that matplotlib won't take for maths."""
    return text.replace("$", r"\$")
