"""Rows that hold the sums of the rows above them, as spreadsheets often have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from simulator.data.tables import numbers
from simulator.data.tables.profile import Profile

LEAST_TERMS = 5


@dataclass
class _Column:
    """Its last number, and what is known of those above."""

    last: float = np.nan
    terms: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = np.inf
    most: float = -np.inf

    def add(self, values: np.ndarray) -> None:
        above, self.last = np.append(self.last, values[:-1]), float(values[-1])
        above = above[np.isfinite(above)]
        self.terms += int(np.count_nonzero(above))
        self.total, self.squares = self.total + above.sum(), self.squares + above @ above
        self.least, self.most = above.min(initial=self.least), above.max(initial=self.most)

    @property
    def ends_in_sum(self) -> bool:
        return self.terms >= LEAST_TERMS and abs(self.last - self.total) <= _slack(self.squares, self.total)


@dataclass
class Totals:
    """Of one file, which is added chunk by chunk."""

    place: int = 0
    """Of its last row."""
    _columns: dict[int, _Column] = field(default_factory=dict)

    def add(self, place: int, profiles: Sequence[Profile], columns: Sequence[Any]) -> None:
        """A column is its numbers or its cells. `place` is that of the last row."""
        self.place = place
        for profile, cells in zip(profiles, columns, strict=True):
            column = self._columns.setdefault(profile.column, _Column())
            if (values := cells if isinstance(cells, np.ndarray) else numbers_in(profile, cells)) is None:
                column.last = np.nan
            else:
                column.add(values)

    @property
    def are_there(self) -> bool:
        """Whether at least half the last row's numbers are sums, of which one lies beyond all that it adds up."""
        filled = [column for column in self._columns.values() if np.isfinite(column.last)]
        sums = [column for column in filled if column.ends_in_sum]
        return 2 * len(sums) >= len(filled) and any(not each.least <= each.last <= each.most for each in sums)


def numbers_in(profile: Profile, cells: Any) -> np.ndarray | None:
    """None for a column of text."""
    if "text" in profile.first:
        return None
    try:
        return numbers.parsed(cells, "comma" if profile.has_commas() and "point" not in profile.first else "point")
    except pa.ArrowInvalid:  # Mixed decimal marks are refused later, with their place.
        return None


@np.errstate(over="ignore", invalid="ignore")
def subtotals(values: np.ndarray) -> list[int]:
    """Of numbers [rows, columns]: the rows that each hold a block's sums, if such blocks make up the whole table.

    A row is judged as `Totals` judges the last.
    """
    found, start, size = list[int](), 0, 64
    while start < len(values) - 1:  # A grand total may follow the last block.
        block = values[start : start + size]
        above = np.nan_to_num(block[:-1])
        filled, total = np.isfinite(block[1:]), above.cumsum(0)
        is_sum = np.abs(block[1:] - total) <= _slack(np.square(above).cumsum(0), total)
        is_sum &= (above != 0).cumsum(0) >= LEAST_TERMS
        is_beyond = (block[1:] < np.minimum.accumulate(above)) | (block[1:] > np.maximum.accumulate(above))
        is_end = (2 * is_sum.sum(1) >= filled.sum(1)) & (is_sum & is_beyond).any(1)
        if is_end.any():
            found.append(start + int(is_end.argmax()) + 1)
            start, size = found[-1] + 1, 64
        elif start + size >= len(values):
            return []
        else:
            size *= 4
    return found if len(found) > 1 else []


def _slack(squares: Any, total: Any) -> Any:
    """The cells may have been rounded after they were added."""
    return 0.005 * squares**0.5 + 1e-5 * abs(total)
