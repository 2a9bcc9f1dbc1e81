"""Records whose values may be lists or dictionaries: from JSON, JSON Lines and Parquet files."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simulator.data.files.decoding import read_text
from simulator.data.tables.table import Chunk, Table
from simulator.errors import ConfigError, refusing

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
MOST_BYTES = 2**32
BETWEEN = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Records:
    """Those of one file."""

    rows: list[dict[str, Any]]
    places: list[int]
    """Each one's line or number."""
    source: str
    unit: str = "row"

    @classmethod
    def numbered(cls, rows: list[dict[str, Any]], source: str) -> "Records":
        return cls(rows, list(range(1, len(rows) + 1)), source)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each with where it stands."""
        return ((f"{self.source}, {self.unit} {place}", row) for place, row in zip(self.places, self.rows, strict=True))

    def table(self) -> Table:
        """Each value as text, and one that is missing as an empty cell."""
        import pyarrow as pa

        names = list(dict.fromkeys(name for row in self.rows for name in row))

        def chunks(wanted: list[int]) -> Iterator[Chunk]:
            cells = ([_cell(row.get(names[column])) for row in self.rows] for column in wanted)
            yield Chunk(np.array(self.places), [pa.array(own, pa.string()) for own in cells])

        return Table(names, chunks, self.source, self.unit)


def _cell(value: object) -> str:
    return "" if value is None or value != value else str(value).encode(errors="replace").decode()


def read_records(path: Path) -> Records:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet as pq

        with refusing(f"{path}: not a whole Parquet file"):
            return Records.numbered(pq.read_table(path).to_pylist(), str(path))
    found = list(_objects(read_text(path, MOST_BYTES), path))
    return Records([row for _, row in found], [line for line, _ in found], str(path), "line")


def _objects(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those of a list, or those that stand one after another, each with the line on which it begins."""

    def skipped(place: int) -> int:
        return BETWEEN.match(text, place).end()  # type: ignore[union-attr]

    decoder, line, counted = json.JSONDecoder(), 1, 0
    is_list = text.startswith("[", start := skipped(0))
    while (start := skipped(start + (is_list and not counted))) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        if is_list and text[start] == "]" and skipped(start + 1) == len(text):
            return
        try:
            row, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, line {line}: is not valid JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(row, dict):
            raise ConfigError(f"{path}, line {line}: holds a {type(row).__name__}, and a sample is an object in braces")
        yield line, row
    if is_list:
        raise ConfigError(f"{path}: is cut short, since its list is never closed")
