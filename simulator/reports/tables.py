"""A table for a paper, apart from the language that it is written in."""

from dataclasses import dataclass
from typing import NamedTuple

from simulator.reports.text import aligned, for_markdown

DAGGER = "†"


class Cell(NamedTuple):
    text: str
    is_bold: bool = False
    is_marked: bool = False
    """For the footnote."""
    interval: str = ""
    """Or another remark on the number."""

    def __str__(self) -> str:
        return f"{self.text}{DAGGER if self.is_marked else ''} {self.interval}".rstrip()


@dataclass(frozen=True)
class PaperTable:
    corner: str
    rows: list[str]
    columns: list[tuple[str, ...]]
    """The levels of each one's heading, from the metric down. Neighbours share those that are equal."""
    cells: list[list[Cell]]
    caption: str
    footnote: str
    records: list[list[object]]
    """The same for a CSV file, with one number in a cell and all its digits."""

    @property
    def title(self) -> str:
        """The metric, if that is the same over all the columns and they have headings of their own."""
        tops = {column[0] for column in self.columns}
        return tops.pop() if len(tops) == 1 and all(len(column) > 1 for column in self.columns) else ""

    @property
    def header(self) -> list[str]:
        """In one line, under the title."""
        return [self.corner, *(", ".join(column[1:] if self.title else column) for column in self.columns)]

    @property
    def notes(self) -> list[str]:
        caption = f"{self.title}. {self.caption}" if self.title else self.caption
        return [caption, self.footnote] if self.footnote else [caption]

    def as_text(self) -> str:
        """A terminal has no bold, so a star stands for it."""
        body = [
            [heading, *(f"{'* ' if cell.is_bold else ''}{cell}" for cell in cells)]
            for heading, cells in zip(self.rows, self.cells, strict=True)
        ]
        return "\n".join([aligned([self.header, *body]), *(note.replace("Bold: ", "* ") for note in self.notes)])

    def as_markdown(self) -> str:
        lines = [list(map(for_markdown, self.header)), [":--", *["--:"] * len(self.columns)]]
        for heading, cells in zip(self.rows, self.cells, strict=True):
            lines.append([for_markdown(heading), *(f"**{cell}**" if cell.is_bold else str(cell) for cell in cells)])
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return table + "".join(f"\n{for_markdown(note)}\n" for note in self.notes)
