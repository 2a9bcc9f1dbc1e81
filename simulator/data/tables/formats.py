"""CSV, TSV and Parquet files as tables, alone or several as one. A file's content says which it is."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simulator.data.tables.delimited import HasHeader, open_delimited
from simulator.data.tables.table import (
    CELLS_A_CHUNK,
    LINES_A_FILE,
    MOST_COLUMNS,
    Chunk,
    Table,
    of_arrow,
    plain_name,
    trimmed,
)
from simulator.errors import ConfigError, refusing
from simulator.notes import Notes, some


def open_table(path: Path, label: str, key: str, has_header: HasHeader = "auto") -> Table:
    """The header is the first line that names the column `label`. `key` is the setting that asks for it."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except OSError:
        is_parquet = False
    if is_parquet and has_header is False:
        raise ConfigError(f"data.header=false: {path} is a Parquet file, whose columns always have names")
    table = _parquet(path) if is_parquet else open_delimited(path, label, key, has_header)
    if len(table.names) > MOST_COLUMNS:
        raise ConfigError(f"{path}: has {len(table.names):,} columns, and the limit is {MOST_COLUMNS:,}")
    firsts: dict[str, int] = {}
    repeats = {k: first for k, name in enumerate(table.names) if name and (first := firsts.setdefault(name, k)) != k}
    if repeats and is_parquet:
        raise ConfigError(f"{path}: has two columns named {table.names[min(repeats)]}. Rename or remove one")
    return _without_repeats(table, repeats) if repeats else table


def _without_repeats(table: Table, repeats: dict[int, int]) -> Table:
    """`repeats` maps columns to the first of their name. A copy is left out, and any other gets a number."""
    wanted, copies = sorted({*repeats, *repeats.values()}), set(repeats)
    for chunk in table.chunks(wanted):
        cells = dict(zip(wanted, map(trimmed, chunk.columns), strict=True))
        if not (copies := {column for column in copies if _are_equal(cells[column], cells[repeats[column]])}):
            break
    names, taken, notes = list(table.names), set(table.names), Notes(table.notes)
    renamed, last = sorted(repeats.keys() - copies), dict.fromkeys(names, 1)
    for column in renamed:
        while names[column] in taken:
            last[name := table.names[column]] += 1
            names[column] = f"{name}_{last[name]}"
        taken.add(names[column])
    if copies:
        shown = some(list(dict.fromkeys(names[column] for column in sorted(copies))))
        notes.info(f"{table.source} repeats the column {shown} with the same cells, so it is read once")
    if renamed:
        shown = some([f"column {column + 1} ({table.names[column]}) is {names[column]}" for column in renamed])
        notes.info(
            f"{table.source} has different columns of one name, so {shown}. Rename them, or name some in data.ignore"
        )
    kept = [column for column in range(len(names)) if column not in copies]

    def chunks(columns: list[int]) -> Iterator[Chunk]:
        return table.chunks([kept[column] for column in columns])

    return replace(table, names=[names[column] for column in kept], chunks=chunks, notes=tuple(notes))


def _are_equal(cells: Any, others: Any) -> bool:
    """As text, or as numbers."""
    from simulator.data.tables.numbers import plain

    if cells.equals(others):
        return True
    one, other = plain(cells), plain(others)
    return one is not None and other is not None and np.array_equal(one, other, equal_nan=True)


def _parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def batches(columns: list[str]) -> Iterator[Any]:
        with reading(), pq.ParquetFile(path) as file:
            for batch in file.iter_batches(CELLS_A_CHUNK // len(columns) + 1, columns=columns):
                batch.validate(full=True)
                yield batch

    reading = functools.partial(refusing, f"{path}: not a whole Parquet file", pa.ArrowException, OSError, UnicodeError)
    with reading():
        names = pq.read_schema(path).names
    # That is pandas's own numbering of the rows.
    return of_arrow([name for name in names if not name.startswith("__index_level_")], batches, str(path))


def stacked(tables: list[Table], added: dict[str, list[str]], source: str) -> Table:
    """`added` names further columns, and gives their value in each table."""
    import pyarrow as pa

    places = [_places(table) for table in tables]
    spellings: dict[tuple[str, int], str] = {}
    for table, own in zip(tables, places, strict=True):
        spellings |= {key: table.names[column] for key, column in own.items() if key not in spellings}
    keys, values = list(spellings), list(added.values())

    def chunks(wanted: list[int]) -> Iterator[Chunk]:
        read = [column for column in wanted if column < len(keys)]
        for number, (table, own) in enumerate(zip(tables, places, strict=True)):
            if lacking := [keys[column] for column in read if keys[column] not in own]:
                other = next(each for each, has in zip(tables, places, strict=True) if lacking[0] in has)
                raise ConfigError(
                    f"{table.source}: has no column {spellings[lacking[0]]}, as {other.source} has. "
                    "Add it, or name it in data.ignore"
                )
            for chunk in table.chunks([own[keys[column]] for column in read]):
                cells, rows = dict(zip(read, chunk.columns, strict=True)), len(chunk.places)
                columns = [cells[k] if k in cells else pa.repeat(values[k - len(keys)][number], rows) for k in wanted]
                yield Chunk(number * LINES_A_FILE + chunk.places, columns)

    return Table(
        [*spellings.values(), *added],
        chunks,
        source,
        decimal="point" if all(table.decimal for table in tables) else None,
        delimiter=";" if any(table.delimiter == ";" for table in tables) else ",",
        notes=tuple(note for table in tables for note in table.notes),
        parts=tuple(tables),
    )


def _places(table: Table) -> dict[tuple[str, int], int]:
    """The number of each column, by its plain name and its rank among those with that one. Unnamed ones are no use."""
    ranks: dict[str, int] = {}
    found = {}
    for column, name in sorted(enumerate(table.names), key=lambda pair: pair[1]):
        if plain := plain_name(name):
            ranks[plain] = ranks.get(plain, 0) + 1
            found[plain, ranks[plain]] = column
    return dict(sorted(found.items(), key=lambda item: item[1]))
