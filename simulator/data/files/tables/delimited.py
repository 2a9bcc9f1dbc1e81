"""The rows of a CSV file. Arrow reads each plain stretch; Python's slower reader takes the rest, and finds faults."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from simulator.data.files.decoding import encoding_of, opened_text
from simulator.data.files.tables.header import DELIMITERS, SPACES, HasHeader, find_header, rows_of
from simulator.data.files.tables.table import CELLS_A_CHUNK, Chunk, Table
from simulator.errors import ConfigError

MOST_BYTES, LONGEST_LINE, HEADER_WITHIN = 2**40, 2**24, 100
BLOCK, BLOCK_A_COLUMN = 2**20, 2048
QUOTE, CTRL_Z = '"', "\x1a"


def open_delimited(path: Path, label: str, key: str, has_header: HasHeader) -> Table:
    file = _File(path, label, key, has_header)
    return Table(file.names, file.chunks, str(path), "line", None, file.delimiter, file.notes)


class _File:
    def __init__(self, path: Path, label: str, key: str, has_header: HasHeader) -> None:
        self.path, self.encoding = path, encoding_of(path, MOST_BYTES)
        with opened_text(path, self.encoding) as file:
            first = list(self._tidied(itertools.islice(_lines(file), HEADER_WITHIN), 1))
        above, self.delimiter, self.names = find_header(first, label, key, path, has_header)
        self.header: list[str] = []
        self.skipped, self.width = 0, len(self.names)
        if has_header is not False:
            reader = rows_of(first[above:], self.delimiter)
            self.header = next(reader)[: self.width]
            self.skipped = above + reader.line_num
        titled = any(line.strip(f"{DELIMITERS} \n") for line in first[:above])
        self.notes = (
            (f"the header of {path} is on line {above + 1}; what stands above it is not read",) if titled else ()
        )

    def chunks(self, wanted: list[int]) -> Iterator[Chunk]:
        size, held, count = CELLS_A_CHUNK // self.width + 1, [], 0
        for places, cells in self._blocks(wanted):
            start = 0
            while start < len(places):
                taken = min(size - count, len(places) - start)
                held.append((places[start : start + taken], cells.slice(start, taken)))
                start, count = start + taken, count + taken
                if count == size:
                    yield _joined(held)
                    held, count = [], 0
        if held:
            yield _joined(held)

    def _blocks(self, wanted: list[int]) -> Iterator[tuple[np.ndarray, Any]]:
        """The line of each row, and an Arrow table of the rows' text."""
        size, number = min(max(BLOCK, BLOCK_A_COLUMN * self.width), LONGEST_LINE // 2), self.skipped + 1
        with opened_text(self.path, self.encoding) as file:
            for _ in range(self.skipped):
                file.readline()
            while text := file.read(size):
                text += file.readline(LONGEST_LINE)
                if (cells := self._plain(text, wanted)) is not None:
                    places, used = number + np.arange(len(cells)), len(cells)
                else:
                    places, cells, used = self._row_by_row(list(io.StringIO(text)), file, number, wanted)
                number += used
                yield places, cells

    def _tidied(self, lines: Iterator[str], first: int) -> Iterator[str]:
        for number, line in enumerate(lines, first):
            if len(line) >= LONGEST_LINE:
                raise ConfigError(
                    f"{self.path}, line {number}: is longer than the limit of {LONGEST_LINE:,} characters"
                )
            # Old programs end a file with Ctrl-Z, and macOS may write an accent apart from its letter.
            yield unicodedata.normalize("NFC", line.removesuffix(CTRL_Z))

    def _plain(self, text: str, wanted: list[int]) -> Any:
        """The rows, if each line is a full one on which both readers must agree. Otherwise None."""
        import pyarrow as pa
        import pyarrow.csv

        if len(text) >= LONGEST_LINE or text.endswith(CTRL_Z) or text[0] == "\ufeff":
            return None
        if self.delimiter == SPACES and (text[0] == " " or any(gap in text for gap in ("  ", "\t", " \n", "\n "))):
            return None
        content = unicodedata.normalize("NFC", text if text.endswith("\n") else f"{text}\n").encode()
        characters = np.frombuffer(content, np.uint8)
        ends = np.flatnonzero(characters == ord("\n"))
        if self._may_skip_a_line(content, ends) or (
            QUOTE in text and not _is_quoted_soundly(characters, self.delimiter)
        ):
            return None
        names = [str(column) for column in range(self.width)]
        chosen = [names[column] for column in wanted]
        as_text = dict.fromkeys(chosen, pa.string())
        try:
            cells = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(content), use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=as_text, include_columns=chosen),
            )
        except pa.ArrowInvalid:
            return None
        return cells if len(cells) == len(ends) else None

    def _may_skip_a_line(self, content: bytes, ends: np.ndarray) -> bool:
        """Whether one may be blank or the header again. For most, the first byte after any quote rules that out."""
        gap = rf'[\s"{re.escape(self.delimiter)}]*'
        names = [name.strip()[:100] for name in self.header if name.strip()][:3]
        pattern = re.compile(f"{gap}(?:$|{gap.join(map(re.escape, names)) or '$'})")
        characters, starts = np.frombuffer(content, np.uint8), np.concatenate([[0], ends[:-1] + 1])
        leads = characters[starts + (characters[starts] == ord(QUOTE))]
        doubtful = (leads <= ord(QUOTE)) | (leads == ord(self.delimiter)) | (leads > 127)
        doubtful |= leads == (names[0].encode()[0] if names else 0)
        spans = zip(starts[doubtful].tolist(), ends[doubtful].tolist(), strict=True)
        return any(pattern.match(content[start:end].decode()) for start, end in spans)

    def _row_by_row(self, lines: list[str], rest: TextIO, first: int, wanted: list[int]) -> tuple[np.ndarray, Any, int]:
        """The rows that begin in `lines`, from number `first` on; and how many lines they take."""
        import pyarrow as pa

        reader = rows_of(self._tidied(itertools.chain(lines, _lines(rest)), first), self.delimiter)
        width, line, places, rows = self.width, first, [], []
        try:
            for cells in reader:
                if "".join(cells).strip():
                    if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                        others = "the header has" if self.header else "most rows have"
                        raise ConfigError(f"{self.path}, line {line}: has {len(cells)} cells, and {others} {width}")
                    if cells[:1] == self.header[:1] and cells[:width] == self.header:
                        raise ConfigError(f"{self.path}, line {line}: repeats the header")
                    places.append(line)
                    rows.append(cells)
                line = first + reader.line_num
                if reader.line_num >= len(lines):
                    break
        except csv.Error as error:
            raise ConfigError(f"{self.path}, line {line}: {error}. Is a quote left open, or not doubled?") from None
        columns = list(zip(*rows, strict=False)) or [()] * width
        found = pa.table({str(column): pa.array(columns[column], pa.string()) for column in wanted})
        return np.array(places), found, reader.line_num


def _lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(LONGEST_LINE), "")


def _joined(blocks: list[tuple[np.ndarray, Any]]) -> Chunk:
    import pyarrow as pa

    places, cells = zip(*blocks, strict=True)
    return Chunk(np.concatenate(places), [pa.concat_arrays(each.chunks) for each in pa.concat_tables(cells).columns])


def _is_quoted_soundly(characters: np.ndarray, delimiter: str) -> bool:
    """Whether quotes only enclose whole cells, or are doubled inside them. Arrow would let anything else pass."""
    quotes = np.flatnonzero(characters == ord(QUOTE))
    # The last character ends a line, and so also stands for what is before the first.
    outside = characters[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
    is_edge = (outside == ord(delimiter)) | (outside == ord("\n")) | (outside == ord(QUOTE))
    return len(quotes) % 2 == 0 and bool(is_edge.all())
