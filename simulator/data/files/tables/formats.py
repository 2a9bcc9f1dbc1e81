"""CSV, TSV and Parquet files as tables. A file's content says which it is."""

import csv
import itertools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from simulator.data.files.decoding import encoding_of, opened_text
from simulator.data.files.tables.table import (
    CELLS_A_CHUNK,
    MOST_COLUMNS,
    Chunk,
    Table,
    no_column,
    of_arrow,
    plain_name,
    trimmed,
)
from simulator.errors import ConfigError, one_line

DELIMITERS = ",;\t|"
MOST_BYTES, LONGEST_LINE, HEADER_WITHIN = 2**40, 2**24, 100


def open_table(path: Path, label: str, key: str) -> Table:
    """The header is the first line that names the column `label`. `key` is the setting that asks for it."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except OSError:
        is_parquet = False
    table = _parquet(path) if is_parquet else _delimited(path, label, key)
    if len(table.names) > MOST_COLUMNS:
        raise ConfigError(f"{path}: has {len(table.names):,} columns, and the limit is {MOST_COLUMNS:,}")
    named = sorted(filter(None, table.names))
    if twice := next((one for one, other in itertools.pairwise(named) if one == other), None):
        raise ConfigError(f"{path}: has two columns named {twice}")
    return table


def _parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def batches(columns: list[str]) -> Iterator[Any]:
        try:
            with pq.ParquetFile(path) as file:
                yield from file.iter_batches(CELLS_A_CHUNK // len(columns) + 1, columns=columns)
        except (pa.ArrowException, OSError) as error:
            raise ConfigError(f"{path}: not a whole Parquet file ({one_line(error)})") from None

    try:
        names = pq.read_schema(path).names
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{path}: not a whole Parquet file ({one_line(error)})") from None
    # That is pandas's own numbering of the rows.
    return of_arrow([name for name in names if not name.startswith("__index_level_")], batches, str(path))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise ConfigError(f"{path}, line {number}: is longer than the limit of {LONGEST_LINE:,} characters")
        # Old programs end a file with Ctrl-Z, and macOS may write an accent apart from its letter.
        yield unicodedata.normalize("NFC", line.removesuffix("\x1a"))


def _rows(lines: Iterator[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _header(lines: list[str], label: str, key: str, path: Path) -> tuple[int, str, list[str]]:
    """The lines above it, its delimiter and its names. Of several rows that name the label, it is the fullest."""
    rows = []
    for above, delimiter in itertools.product(range(len(lines)), DELIMITERS):
        try:
            names = [name.strip() for name in next(_rows(iter(lines[above:]), delimiter))]
        except csv.Error:
            continue
        rows.append((plain_name(label) in map(plain_name, names), sum(map(bool, names)), -above, delimiter, names))
    found, count, above, delimiter, names = max(rows, default=(False, 0, 0, "", []), key=lambda row: row[:3])
    if not count:
        raise ConfigError(f"{path}: is empty")
    if not found:
        raise no_column(key, label, str(path), names)
    return -above, delimiter, names


def _delimited(path: Path, label: str, key: str) -> Table:
    import pyarrow as pa

    encoding = encoding_of(path, MOST_BYTES)
    with opened_text(path, encoding) as file:
        first = list(itertools.islice(_lines(file, path), HEADER_WITHIN))
    above, delimiter, names = _header(first, label, key, path)
    while not names[-1]:
        names.pop()
    width = len(names)

    def rows() -> Iterator[tuple[int, list[str]]]:
        with opened_text(path, encoding) as file:
            reader = _rows(itertools.islice(_lines(file, path), above, None), delimiter)
            header = next(reader)[:width]
            line = above + reader.line_num + 1
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                            raise csv.Error(f"has {len(cells)} cells, and the header has {width}")
                        if cells[0] == header[0] and cells[:width] == header:
                            raise csv.Error("repeats the header")
                        yield line, cells
                    line = above + reader.line_num + 1
            except csv.Error as error:
                advice = "" if "header" in str(error) else ". Is a quote left open, or not doubled?"
                raise ConfigError(f"{path}, line {line}: {error}{advice}") from None

    def chunks(wanted: list[int]) -> Iterator[Chunk]:
        remaining = rows()
        while chunk := list(itertools.islice(remaining, CELLS_A_CHUNK // width + 1)):
            lines, cells = zip(*chunk, strict=True)
            columns = list(zip(*cells, strict=False))
            yield Chunk(np.array(lines), [trimmed(pa.array(columns[number], pa.string())) for number in wanted])

    titled = any(line.strip(f"{DELIMITERS} \n") for line in first[:above])
    notes = (f"the header of {path} is on line {above + 1}; what stands above it is not read",) if titled else ()
    return Table(names, chunks, str(path), "line", None, delimiter, notes)
