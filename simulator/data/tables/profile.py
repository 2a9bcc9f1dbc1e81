"""What a column holds, found in a first pass over the whole table: numbers, and with which decimal mark, or text."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.tables import numbers
from simulator.data.tables.table import Decimal, Table
from simulator.errors import ConfigError

MOST_CATEGORIES = 1000
LEAST_SKIMMED, FIRST_ROWS, LEAST_LETTERS = 2000, 1000, 11
OTHER: dict[Decimal, Decimal] = {"point": "comma", "comma": "point"}
KINDS = ("point", "comma", "either", "text", "missing", "infinite", "code", "not whole")


class Profile:
    def __init__(self, table: Table, column: int) -> None:
        self.table, self.column, self.name = table, column, table.names[column]
        self.rows = self.missing = self.infinite = self.numbers = self.distinct = 0
        """`distinct` is added up over chunks."""
        self.values: dict[str, bool] = {}
        """All of them, unless there are too many for categories; and whether each is a number."""
        self.first: dict[str, tuple[int, str]] = {}
        """The place and the text of the first cell of each kind."""
        self.is_skimmed = False
        """Whether some cells were only read as numbers, so that `values` and `first` may lack them."""

    def skim(self, places: np.ndarray, cells: Any) -> np.ndarray | None:
        """Add a chunk of plain numbers and return them, with no look at most cells' text. None adds nothing."""
        if len(cells) < LEAST_SKIMMED or self.first.keys() & {"text", "comma"}:
            return None
        if (values := numbers.plain(cells)) is None:
            return None
        start = 0 if self.rows else FIRST_ROWS
        if "point" not in self.first and numbers.has_leading_zero(cells):
            return None
        if start:
            add_rows([self], places[:start], [cells[:start]])
        rest = values[start:]
        if count := int(np.count_nonzero(gaps := np.isnan(rest))):
            row = start + int(gaps.argmax())
            self.first.setdefault("missing", (int(places[row]), cells[row].as_py()))
        if "not whole" not in self.first and self.distinct >= 0.9 * self.rows:  # It may be an id.
            self.distinct += int(np.count_nonzero(np.diff(np.sort(rest)) >= 1))
        self.rows, self.missing = self.rows + len(rest), self.missing + count
        self.numbers, self.is_skimmed = self.numbers + len(rest) - count, True
        return values

    def needs_all_cells(self, commas_in_file: bool) -> bool:
        """Whether what skimming passed over may matter, since the column is not simply numbers with points."""
        has_doubts = "point" not in self.first and ("code" in self.first or commas_in_file)
        return self.is_skimmed and ("text" in self.first or has_doubts)

    def has_commas(self) -> bool:
        return "comma" in self.first or "," in self.first.get("either", (0, ""))[1]

    def holds_classes(self) -> bool:
        """Whether its text is declared to be classes, or is an alphabet. Either may have digits among it."""
        letters = [value for value, is_number in self.values.items() if not is_number]
        is_alphabet = len(letters) >= LEAST_LETTERS and max(map(len, self.values)) == 1
        return "text" in self.first and (is_alphabet or self.name in self.table.classes)

    def _add(self, places: np.ndarray, cells: Any, kinds: np.ndarray, is_number: np.ndarray) -> None:
        """`cells` are dictionary-encoded. `kinds` [K, V] and `is_number` [V] describe their distinct values."""
        values, codes = cells.dictionary, np.asarray(cells.indices)
        for kind, mask in zip(KINDS, kinds, strict=True):
            if kind not in self.first and mask.any():
                row = int(mask[codes].argmax())
                self.first[kind] = int(places[row]), values[codes[row]].as_py()
        counts = np.bincount(codes)
        self.rows, self.distinct = self.rows + len(cells), self.distinct + len(values)
        self.missing += counts[kinds[KINDS.index("missing")]].sum()
        self.infinite += counts[kinds[KINDS.index("infinite")]].sum()
        self.numbers += counts[is_number].sum()
        if len(self.values) <= MOST_CATEGORIES:
            some = slice(MOST_CATEGORIES + 1)
            self.values.update(zip(values[some].tolist(), is_number[some].tolist(), strict=True))

    def is_numeric(self, advice: str) -> bool:
        """A column that is at least half numbers must be all numbers. Digits with a leading zero are codes."""
        if "text" in self.first and 2 * self.numbers >= self.rows - self.missing:
            raise self.fault("text", f"is not a number, though most of the column is. Mend it, or {advice}")
        if self.infinite and not self.numbers:
            return False
        return "text" not in self.first and ("code" not in self.first or bool(self.first.keys() & OTHER))

    def has_mostly_numbers(self) -> bool:
        """Among its distinct values."""
        return 2 * sum(self.values.values()) > len(self.values)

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


def add_rows(profiles: Sequence[Profile], places: np.ndarray, columns: Sequence[Any]) -> None:
    """Give each profile its column's cells. All are matched at once, since compiling a pattern takes long."""
    if not columns:
        return
    encoded = [pc.dictionary_encode(cells) for cells in columns]
    values = pa.concat_arrays([each.dictionary for each in encoded])
    point, comma = (numbers.matching(values, pattern) for pattern in numbers.PATTERNS.values())
    missing, infinite, is_number = numbers.missing(values), numbers.infinite(values), point | comma
    masks = {
        "point": point & ~comma,
        "comma": comma & ~point,
        "either": point & comma & numbers.matching(values, "[.,]"),
        "text": ~(is_number | missing | infinite),
        "missing": missing,
        "infinite": infinite,
        "code": numbers.matching(values, r"^0\d+$"),
        "not whole": ~numbers.matching(values, r"^\d+([.,]0+)?$"),
    }
    kinds, start = np.stack([masks[kind] for kind in KINDS]), 0
    for profile, cells in zip(profiles, encoded, strict=True):
        own = slice(start, start := start + len(cells.dictionary))
        profile._add(places, cells, kinds[:, own], is_number[own])
