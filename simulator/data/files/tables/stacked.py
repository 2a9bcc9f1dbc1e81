"""Several files as one table, with their columns matched by name."""

from collections.abc import Iterator

from simulator.data.files.tables.table import LINES_A_FILE, Chunk, Table, plain_name
from simulator.errors import ConfigError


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
