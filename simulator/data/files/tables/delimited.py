"""The rows of a CSV file, which Arrow reads.

Arrow knows no line numbers, and after a quote that is left open it would take whole rows for one cell. So it gets
only rows that are known to be whole: any row that is not plain is first written anew.
"""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from simulator.data.files.decoding import encoding_of, opened_text
from simulator.data.files.tables.header import DELIMITERS, SPACES, HasHeader, find_header, rows_of
from simulator.data.files.tables.table import CELLS_A_CHUNK, Chunk, Table
from simulator.errors import ConfigError

MOST_BYTES, LONGEST_LINE, HEADER_WITHIN = 2**40, 2**24, 100
Lines = Iterator[tuple[int, str]]
"""Each with its number."""


def open_delimited(path: Path, label: str, key: str, has_header: HasHeader) -> Table:
    file = _File(path, label, key, has_header)
    return Table(file.names, file.chunks, str(path), "line", None, file.delimiter, file.notes)


class _File:
    def __init__(self, path: Path, label: str, key: str, has_header: HasHeader) -> None:
        self.path, self.encoding = path, encoding_of(path, MOST_BYTES)
        with opened_text(path, self.encoding) as file:
            first = [line for _, line in itertools.islice(self._lines(file), HEADER_WITHIN)]
        above, self.delimiter, self.names = find_header(first, label, key, path, has_header)
        reader, self.width = rows_of(first[above:], self.delimiter), len(self.names)
        self.header: list[str] = [] if has_header is False else next(reader)[: self.width]
        self.skipped = above + reader.line_num
        note = f"the header of {path} is on line {above + 1}; what stands above it is not read"
        self.notes = (note,) * any(line.strip(f"{DELIMITERS} \n") for line in first[:above])

    def chunks(self, wanted: list[int]) -> Iterator[Chunk]:
        import pyarrow as pa
        import pyarrow.csv

        names, chosen = list(map(str, range(self.width))), list(map(str, wanted))
        how = (
            pyarrow.csv.ReadOptions(use_threads=False, block_size=2**30, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(chosen, pa.string()), include_columns=chosen),
        )
        with opened_text(self.path, self.encoding) as file:
            rows = self._rows(itertools.islice(self._lines(file), self.skipped, None))
            while some := list(itertools.islice(rows, CELLS_A_CHUNK // self.width + 1)):
                cells = pyarrow.csv.read_csv(pa.py_buffer("".join([row for _, row in some]).encode()), *how)
                yield Chunk(np.array([number for number, _ in some]), [each.combine_chunks() for each in cells.columns])

    def _lines(self, file: TextIO) -> Lines:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) >= LONGEST_LINE:
                raise self._fault(number, f"is longer than the limit of {LONGEST_LINE:,} characters")
            # Old programs end a file with Ctrl-Z, and macOS may write an accent apart from its letter.
            yield number, unicodedata.normalize("NFC", line.removesuffix("\x1a"))

    def _rows(self, lines: Lines) -> Lines:
        """Those that are not blank, each with a cell for every column."""
        mark, names = re.escape(self.delimiter), [name.strip()[:100] for name in self.header if name.strip()][:3]
        gap, aligned = rf'[\s"{mark}]*', r"| |.*(?:  |\t| $)" * (self.delimiter == SPACES)
        is_doubtful = re.compile(f"{gap}(?:$|{gap.join(map(re.escape, names)) or '$'}){aligned}").match
        is_well_quoted = re.compile(f'[^"]*(?:(?<![^{mark}])"[^"{mark}]*"(?![^{mark}\n])[^"]*)*').fullmatch
        for number, line in lines:
            is_full = line.count(self.delimiter) == self.width - 1
            if is_full and not is_doubtful(line) and ('"' not in line or is_well_quoted(line)):
                yield number, line
            elif cells := self._cells(number, itertools.chain([line], (text for _, text in lines))):
                yield number, self.delimiter.join(['"' + cell.replace('"', '""') + '"' for cell in cells]) + "\n"

    def _cells(self, number: int, lines: Iterator[str]) -> list[str]:
        """Of the row that begins here; none if it is blank."""
        try:
            cells: list[str] = next(rows_of(lines, self.delimiter))
        except csv.Error as error:
            raise self._fault(number, f"{error}. Is a quote left open, or not doubled?") from None
        if not "".join(cells).strip():
            return []
        if len(cells) < self.width or "".join(cells[self.width :]).strip():
            others = "the header has" if self.header else "most rows have"
            raise self._fault(number, f"has {len(cells)} cells, and {others} {self.width}")
        if cells[: self.width] == self.header:
            raise self._fault(number, "repeats the header")
        return cells[: self.width]

    def _fault(self, number: int, cause: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {number}: {cause}")
