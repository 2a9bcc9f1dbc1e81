"""The first pass over a table: what each column holds, and the cells that are worth keeping."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from simulator.data.files import cache
from simulator.data.tables.profile import Profile, add_rows
from simulator.data.tables.table import LINES_A_FILE, Chunk, Table, trimmed
from simulator.data.tables.totals import Totals, numbers_in, subtotals
from simulator.errors import ConfigError

# Of a wider table, those at its two ends are sampled and summed.
SAMPLED_COLUMNS, SAMPLED_ROWS = 400, 20_000


class Scan:
    def __init__(self, table: Table, wanted: list[int], roles: Collection[int], to_skim: Collection[int]) -> None:
        """The columns of `roles` are kept whole. Those of `to_skim` are likely to be plain numbers."""
        self._table, self._wanted = table, wanted
        self._kept: list[Chunk] | None = []
        self.profiles = {column: Profile(table, column) for column in wanted}
        self._outer = sorted({*range(len(wanted))} - {*range(SAMPLED_COLUMNS // 2, len(wanted) - SAMPLED_COLUMNS // 2)})
        self._totals: dict[int, Totals] = {}
        self._runs: list[Chunk] = []
        places, size, rows = [], 0, 0
        texts: dict[int, list[Any]] = {column: [] for column in roles}
        for chunk in table.chunks(wanted):
            places.append(chunk.places)
            for column, parts in texts.items():
                parts.append(chunk.columns[wanted.index(column)])
            columns = self._add(chunk, to_skim)
            self._sample(chunk, rows)
            rows += len(chunk.places)
            size += sum(each.nbytes for each in columns)
            if self._kept is not None and size <= cache.IN_MEMORY // 2:
                self._kept.append(Chunk(chunk.places, columns))
            else:
                self._kept = None
        if not places:
            raise ConfigError(f"{table.source}: has no row below its header")
        self.places = np.concatenate(places)
        self.texts = {column: pa.concat_arrays(parts) for column, parts in texts.items()}
        """As the file has them, with any outer spaces."""
        self.sampled_rows = np.concatenate([run.places for run in self._runs])
        self.sample = {
            wanted[k]: trimmed(pa.concat_arrays([run.columns[at] for run in self._runs]))
            for at, k in enumerate(self._outer)
        }
        """By column: the cells of runs of rows from all over the table."""
        self.totals = [each.place for each in self._totals.values() if each.are_there]
        """The places of last rows that hold their file's sums."""

    def subtotals(self) -> list[int]:
        """The places of rows that hold the sums of a block, in a table that the sample has whole."""
        if len(self.sampled_rows) < len(self.places):
            return []
        found = [numbers_in(self.profiles[column], cells) for column, cells in self.sample.items()]
        columns = [each for each in found if each is not None]
        return self.places[subtotals(np.stack(columns, 1))].tolist() if columns else []

    def _sample(self, chunk: Chunk, first_row: int) -> None:
        """Keep each chunk's first rows: as many as leave the sample within its size."""
        most = max(SAMPLED_ROWS // (len(self._runs) + 1), 2)
        rows = np.arange(min(len(chunk.places), most))
        if len(self._runs) & (len(self._runs) - 1) == 0:  # Cutting them each time would take quadratic time.
            self._runs = [Chunk(run.places[:most], [cells[:most] for cells in run.columns]) for run in self._runs]
        self._runs.append(Chunk(first_row + rows, [chunk.columns[k].take(rows) for k in self._outer]))

    def _add(self, chunk: Chunk, to_skim: Collection[int]) -> list[Any]:
        columns, profiles, unread = list(map(trimmed, chunk.columns)), list(self.profiles.values()), []
        for k, profile in enumerate(profiles):
            if profile.column in to_skim and (values := profile.skim(chunk.places, columns[k])) is not None:
                columns[k] = values.astype(np.float32)
            else:
                unread.append(k)
        add_rows([profiles[k] for k in unread], chunk.places, [columns[k] for k in unread])
        totals, outer = self._totals.setdefault(chunk.places[0] // LINES_A_FILE, Totals()), self._outer
        totals.add(int(chunk.places[-1]), [profiles[k] for k in outer], [columns[k] for k in outer])
        return columns

    def chunks(self) -> Iterator[Chunk]:
        """Once more, without outer spaces, and from memory if they fit. A skimmed column may come as its numbers."""
        if self._kept is None:
            for chunk in self._table.chunks(self._wanted):
                yield Chunk(chunk.places, list(map(trimmed, chunk.columns)))
        while self._kept:
            yield self._kept.pop(0)


def scan(table: Table, wanted: list[int], roles: Collection[int], to_skim: Collection[int]) -> Scan:
    """Where later rows show that a column should not have been skimmed, the table is read again."""
    found = Scan(table, wanted, roles, to_skim)
    commas = table.delimiter == ";" or any(profile.has_commas() for profile in found.profiles.values())
    if again := {column for column, profile in found.profiles.items() if profile.needs_all_cells(commas)}:
        del found
        return scan(table, wanted, roles, set(to_skim) - again)
    return found
