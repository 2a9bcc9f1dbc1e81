"""What a column holds, found in a first pass over the whole table: numbers, and with which decimal mark, or text."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.files.tables import numbers
from simulator.data.files.tables.table import Decimal, Table
from simulator.errors import ConfigError

MOST_CATEGORIES = 1000
OTHER: dict[Decimal, Decimal] = {"point": "comma", "comma": "point"}


class Profile:
    def __init__(self, table: Table, column: int) -> None:
        self.table, self.column, self.name = table, column, table.names[column]
        self.rows = self.missing = self.numbers = self.distinct = 0
        """`distinct` is added up over chunks."""
        self.values: set[str] = set()
        """All of them, unless there are too many for categories."""
        self.first: dict[str, tuple[int, str]] = {}
        """The place and the text of the first cell of each kind."""

    def add(self, places: np.ndarray, cells: Any) -> None:
        encoded = pc.dictionary_encode(cells)
        values, codes = encoded.dictionary, np.asarray(encoded.indices)
        point, comma = (numbers.matching(values, pattern) for pattern in numbers.PATTERNS.values())
        missing, counts = numbers.missing(values), np.bincount(codes)
        kinds = {
            "point": point & ~comma,
            "comma": comma & ~point,
            "either": point & comma & numbers.matching(values, "[.,]"),
            "text": ~(point | comma | missing),
            "missing": missing,
            "code": numbers.matching(values, r"^0\d+$"),
            "not whole": ~numbers.matching(values, r"^\d+([.,]0+)?$"),
        }
        for kind, mask in kinds.items():
            if kind not in self.first and mask.any():
                row = int(mask[codes].argmax())
                self.first[kind] = int(places[row]), cells[row].as_py()
        self.rows, self.distinct = self.rows + len(cells), self.distinct + len(values)
        self.missing, self.numbers = self.missing + counts[missing].sum(), self.numbers + counts[point | comma].sum()
        if len(self.values) <= MOST_CATEGORIES:
            self.values.update(values[: MOST_CATEGORIES + 1].to_pylist())

    def is_numeric(self, advice: str) -> bool:
        """A column that is at least half numbers must be all numbers. Digits with a leading zero are codes."""
        if "text" in self.first and 2 * self.numbers >= self.rows - self.missing:
            raise self.fault("text", f"is not a number, though most of the column is. Mend it, or {advice}")
        return "text" not in self.first and ("code" not in self.first or bool(self.first.keys() & OTHER))

    def has_mostly_numbers(self) -> bool:
        """Among its distinct values."""
        values = pa.array(list(self.values), pa.string())
        point, comma = (numbers.matching(values, pattern) for pattern in numbers.PATTERNS.values())
        return 2 * int((point | comma).sum()) > len(values)

    def fault(self, kind: str, cause: str) -> ConfigError:
        place, text = self.first[kind]
        return self.table.fault(place, self.column, f"{text[:40]!r} {cause}")

    def decimal(self, typed: Decimal | None, in_file: Collection[Decimal], advice: str) -> Decimal:
        """The mark of a column of numbers, given those that the file's other columns prove."""
        own = [mark for mark in OTHER if mark in self.first]
        if mark := typed or min(own, key=lambda mark: self.first[mark], default=None):
            if OTHER[mark] in own:
                raise self.fault(OTHER[mark], f"doesn't have a decimal {mark}, as {'set' if typed else 'others do'}")
            return mark
        if len(in_file) == 1:
            return next(iter(in_file))
        usual: Decimal = "comma" if self.table.delimiter == ";" else "point"
        if "either" in self.first and (in_file or {"point": ".", "comma": ","}[usual] not in self.first["either"][1]):
            raise self.fault("either", f"may hold a decimal mark or thousands. {advice}")
        return usual
