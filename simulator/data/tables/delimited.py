"""A CSV file: its delimiter, the line that names its columns, and its rows, which Arrow reads.

Arrow knows no line numbers, and after a quote that is left open it would take whole rows for one cell. So it gets
only rows that are known to be whole: any row that is not plain is first written anew.
"""

import csv
import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import numpy as np

from simulator.data.files.decoding import encoding_of, opened_text, plain_name
from simulator.data.tables.table import CELLS_A_CHUNK, Chunk, Table, no_column
from simulator.errors import ConfigError

DELIMITERS, SPACES = ",;\t|", " "
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
HasHeader = Literal["auto"] | bool
MOST_BYTES, LONGEST_LINE, HEADER_WITHIN = 2**40, 2**24, 100
Lines = Iterator[tuple[int, str]]
"""Each with its number."""


class Header(NamedTuple):
    above: int
    """How many lines stand above it."""
    delimiter: str
    names: list[str]


def rows_of(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == SPACES:
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def find_header(lines: list[str], label: str, key: str, path: Path, has_header: HasHeader) -> Header:
    """Among a file's first lines. `label` is a column's name, and `key` the setting that asks for it."""
    if not any(line.strip(f"{DELIMITERS} \n") for line in lines):
        raise ConfigError(f"{path}: is empty")
    if has_header is False:
        delimiter, rows = _even_rows(lines)
        width = statistics.mode(map(len, rows)) if rows else 1
        if label.strip() not in (names := [str(number + 1) for number in range(width)]):
            raise ConfigError(f"{key}={label}: with data.header=false, the columns of {path} are 1 to {width}")
        return Header(0, delimiter, names)
    found, header = _naming(lines, label, DELIMITERS)
    if sum(map(bool, header.names)) < 2 or not found:
        # Only where the usual delimiters fail, since names may hold spaces.
        spaced_found, spaced = _naming(lines, label, SPACES)
        marks = set(lines[spaced.above]) & set(DELIMITERS)
        if (spaced_found and marks <= {"\t"}) or not (found or marks):
            found, header = spaced_found, spaced
    if has_header == "auto":
        below = [row for row in _first_rows(lines[header.above :], header.delimiter)[1:] if row != header.names]
        if _looks_like_data(header.names, below, label if found else None):
            raise ConfigError(
                f"{path}, line {header.above + 1}: looks like data, not like a header. If the file has none, say "
                f"data.header=false, and name its columns by number, as in {key}={len(header.names)}. "
                "If this is the header, say data.header=true"
            )
    if not found:
        raise no_column(key, label, str(path), header.names)
    names = header.names
    return header._replace(names=names[: max(number for number, name in enumerate(names, 1) if name or number == 1)])


def _naming(lines: list[str], label: str, delimiters: str) -> tuple[bool, Header]:
    """The fullest row that names the label, or else the fullest of all; and whether it does."""
    best, rank = Header(0, delimiters[0], []), (False, 0)
    plain = plain_name(label)
    for above, delimiter in itertools.product(range(len(lines)), delimiters):
        try:
            names = [name.strip() for name in next(rows_of(lines[above:], delimiter))]
        except csv.Error:
            continue
        if (own := (plain in map(plain_name, names), sum(map(bool, names)))) > rank:
            best, rank = Header(above, delimiter, names), own
    return rank[0], best


def _first_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """Those that are not blank, up to the first that is broken."""
    rows: list[list[str]] = []
    try:
        for cells in rows_of(lines, delimiter):
            if "".join(cells).strip():
                rows.append([cell.strip() for cell in cells])
    except csv.Error:
        pass
    return rows


def _even_rows(lines: list[str]) -> tuple[str, list[list[str]]]:
    """The delimiter that divides the most rows. Of equals, it is the one that cells are least likely to hold."""
    options = [(delimiter, _first_rows(lines, delimiter)) for delimiter in "\t;|," + SPACES]
    return max(options, key=lambda option: sum(len(row) > 1 for row in option[1]))


def _looks_like_data(names: list[str], rows: list[list[str]], label: str | None) -> bool:
    """Numbers can be names too, such as years, wavelengths or genes' ids, so they alone don't make a row data."""
    from simulator.data.tables.numbers import INFINITE, MISSING

    below = [set(cells) for cells in itertools.zip_longest(*rows, fillvalue="")] + [set()] * len(names)
    numbers = {
        k: float(name.replace(",", "."))
        for k, name in enumerate(names)
        if NUMBER.fullmatch(name) and any(map(NUMBER.fullmatch, below[k]))
    }
    recurring = {k for k, name in enumerate(names) if name and k not in numbers and name in below[k]}
    names_numbers = any(
        name.lower() not in (*MISSING, *INFINITE) and k not in numbers and cells and all(map(NUMBER.fullmatch, cells))
        for k, (name, cells) in enumerate(zip(names, below, strict=False))
    )
    if names_numbers or 2 * (len(numbers) + len(recurring)) <= len(names):
        return False
    values = list(numbers.values())
    in_order = values in (sorted(set(values)), sorted(set(values), reverse=True))
    own = next((k for k, name in enumerate(names) if label and plain_name(name) == plain_name(label)), None)
    if own is None or own in numbers:
        return bool(recurring) or not in_order
    return own in recurring or (not in_order and (min(values) < 0 or len(set(values)) < len(values)))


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
            lines = itertools.islice(self._lines(file), self.skipped, None)
            while some := dict(itertools.islice(lines, CELLS_A_CHUNK // self.width + 1)):
                if rows := self._whole_rows(some, lines):
                    cells = pyarrow.csv.read_csv(pa.py_buffer("".join(rows.values()).encode()), *how)
                    yield Chunk(np.array(list(rows)), [each.combine_chunks() for each in cells.columns])

    def _lines(self, file: TextIO) -> Lines:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) >= LONGEST_LINE:
                raise self._fault(number, f"is longer than the limit of {LONGEST_LINE:,} characters")
            # Old programs end a file with Ctrl-Z, and macOS may write an accent apart from its letter.
            yield number, unicodedata.normalize("NFC", line.removesuffix("\x1a"))

    def _whole_rows(self, rows: dict[int, str], later: Lines) -> dict[int, str]:
        """Lines by their numbers become rows that aren't blank, with a cell for each column. One may go on `later`."""
        end = max(rows) + 1
        for number in filter(rows.__contains__, np.array(list(rows))[~self._are_plain(list(rows.values()))].tolist()):
            rest = itertools.chain(map(rows.pop, range(number + 1, end)), (line for _, line in later))
            cells = self._cells(number, itertools.chain([rows[number]], rest))
            rows[number] = self.delimiter.join(['"' + cell.replace('"', '""') + '"' for cell in cells]) + "\n"
        return {number: row for number, row in rows.items() if row != "\n"}

    def _are_plain(self, lines: list[str]) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        mark, names = re.escape(self.delimiter), [name.strip()[:100] for name in self.header if name.strip()][:3]
        gap, aligned = rf'[\s\v\pZ"{mark}]*', r"| |.*(?:  |\t| \n?$)" * (self.delimiter == SPACES)
        doubtful = f"^(?:{gap}(?:$|{gap.join(map(re.escape, names)) or '$'}){aligned})"
        cell, text = f'(?:(?:"[^"]*")+|[^"{mark}]*)', pa.array(lines, pa.large_string())
        is_sound = pc.match_substring_regex(text, rf"^{cell}(?:{mark}{cell})*\n?$")
        marks = [line.count(self.delimiter) for line in pc.replace_substring_regex(text, '"[^"]*"', "").to_pylist()]
        is_full = np.array(marks) == self.width - 1
        return is_full & np.asarray(pc.and_not(is_sound, pc.match_substring_regex(text, doubtful)))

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
