"""What every kind of table file is turned into: named columns of text, in chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from simulator.data.files.decoding import plain_name
from simulator.errors import ConfigError, nearest

MOST_COLUMNS, CELLS_A_CHUNK = 100_000, 2_000_000
FLAG = " is missing"
LINES_A_FILE = 2**40
"""In a table of several files, a row's place is its file's number times this, plus its place there."""
Decimal = Literal["point", "comma"]


class Chunk(NamedTuple):
    places: np.ndarray
    """For messages: each row's line or number."""
    columns: list[Any]
    """Arrow arrays of text, without nulls."""


@dataclass(frozen=True)
class Table:
    names: list[str]
    chunks: Callable[[list[int]], Iterator[Chunk]]
    """Reads the given columns, from the start."""
    source: str
    unit: str = "row"
    decimal: Decimal | None = "point"
    """The decimal mark, if the format fixes it."""
    delimiter: str = ","
    notes: tuple[str, ...] = ()
    parts: tuple["Table", ...] = ()
    """Its files, if it has several."""
    classes: frozenset[str] = frozenset()
    """The columns that the format declares to hold classes."""

    def find(self, name: str, key: str) -> int:
        """The column that the setting `key` names. Letter case and spaces count only if they must."""
        alike = self._by_plain_name.get(plain_name(name), [])
        found = [number for number in alike if self.names[number] == name.strip()] or alike
        if not found:
            raise no_column(key, name, self.source, self.names)
        if len(found) > 1:
            raise ConfigError(f"{key}={name}: {self.source} has {' and '.join(self.names[k] for k in found)}")
        return found[0]

    @cached_property
    def _by_plain_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for number, name in enumerate(self.names):
            columns.setdefault(plain_name(name), []).append(number)
        return columns

    def without(self, places: list[int]) -> "Table":
        def chunks(wanted: list[int]) -> Iterator[Chunk]:
            for chunk in self.chunks(wanted):
                if (kept := ~np.isin(chunk.places, places)).any():
                    yield Chunk(chunk.places[kept], [cells.filter(kept) for cells in chunk.columns])

        return replace(self, chunks=chunks)

    def where(self, place: int) -> str:
        part = self.parts[place // LINES_A_FILE] if self.parts else self
        return f"{part.source}, {part.unit} {place % LINES_A_FILE}"

    def fault(self, place: int, column: int, cause: str) -> ConfigError:
        return ConfigError(f"{self.where(place)}, column {self.names[column]}: {cause}")


def column_of(feature: str) -> str:
    """The column that a feature of this name comes from."""
    return feature.partition("=")[0].removesuffix(FLAG)


def no_column(key: str, name: str, source: str, names: Sequence[str]) -> ConfigError:
    by_plain = {plain_name(own): own for own in names if own}
    hint = nearest(plain_name(name), by_plain, list(by_plain)[:20])
    return ConfigError(f"{key}={name}: {source} has no such column. {hint}")


def trimmed(column: Any) -> Any:
    import pyarrow.compute as pc

    return pc.utf8_trim(column, " \t\n\r\xa0\u202f\u200b\ufeff")


def of_arrow(names: list[str], batches: Callable[[list[str]], Iterable[Any]], source: str) -> Table:
    """A table whose `batches` are Arrow's, with the given columns."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def text(column: Any, name: str) -> Any:
        try:
            return pc.fill_null(pc.cast(column, pa.string()), "")
        except pa.ArrowException:
            raise ConfigError(
                f"{source}, column {name}: holds {column.type}, not numbers or text; add it to data.ignore"
            ) from None

    def chunks(wanted: list[int]) -> Iterator[Chunk]:
        first = 1
        for batch in batches([names[number] for number in wanted]):
            if len(batch):
                yield Chunk(first + np.arange(len(batch)), [text(batch[names[k]], names[k]) for k in wanted])
            first += len(batch)

    return Table(names, chunks, source)
