"""A last row that holds the sums of the rows above it, as spreadsheets often have."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from simulator.data.files.tables import numbers
from simulator.data.files.tables.profile import Profile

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
        """The cells may have been rounded after they were added."""
        slack = 0.005 * self.squares**0.5 + 1e-5 * abs(self.total)
        return self.terms >= LEAST_TERMS and abs(self.last - self.total) <= slack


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
            if isinstance(cells, np.ndarray):
                column.add(cells)
            elif "text" in profile.first:
                column.last = np.nan
            else:
                has_commas = profile.has_commas() and "point" not in profile.first
                with contextlib.suppress(pa.ArrowInvalid):  # Mixed decimal marks are refused later, with their place.
                    column.add(numbers.parsed(cells, "comma" if has_commas else "point"))

    @property
    def are_there(self) -> bool:
        """Whether at least half the last row's numbers are sums, of which one lies beyond all that it adds up."""
        filled = [column for column in self._columns.values() if np.isfinite(column.last)]
        sums = [column for column in filled if column.ends_in_sum]
        return 2 * len(sums) >= len(filled) and any(not each.least <= each.last <= each.most for each in sums)
