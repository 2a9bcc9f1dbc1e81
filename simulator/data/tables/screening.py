"""Which of a table's columns are fit to be features. What the user has named is not questioned."""

import functools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from simulator.data.checks import leaks
from simulator.data.checks.leaks import ROWS_TO_TELL
from simulator.data.samples import Purpose
from simulator.data.tables import dates, numbers
from simulator.data.tables.columns import Columns
from simulator.data.tables.dates import holds_dates
from simulator.data.tables.profile import MOST_CATEGORIES, Profile
from simulator.data.tables.scan import Scan
from simulator.data.tables.table import LINES_A_FILE, Decimal
from simulator.errors import ConfigError
from simulator.notes import Notes


@dataclass
class Screen:
    scan: Scan
    roles: dict[str, np.ndarray]
    """Each row's label, client, group and split, as far as there are any."""
    columns: Columns
    purpose: Purpose
    notes: Notes

    def keeps(self, profile: Profile, decimal: Decimal | None) -> bool:
        """A column of numbers has a `decimal` mark."""
        name, is_named = profile.name, self.columns.names_as_feature(profile.name)
        if profile.missing == profile.rows and (decimal or not name):
            if name and not (is_named and self.purpose.is_private):
                self._leave_out(name, "is empty")
                return False
            return bool(name)
        if not name:
            self.notes.info(f"column {profile.column + 1} has no name, so it is left out")
            return False
        differs = not decimal and profile.rows >= ROWS_TO_TELL and profile.distinct >= 0.95 * profile.rows
        # An older run kept such text only for data.features.
        is_wanted = is_named if self.purpose.mends_data else bool(self.columns.features)
        is_dropped, is_crowded = differs and not is_wanted, not decimal and len(profile.values) > MOST_CATEGORIES
        is_asked = not is_named and self._is_in_doubt(profile, decimal, is_dropped)
        if is_dropped and not is_asked:
            self._leave_out(name, "is text that differs in nearly every row, like an id")
        elif is_crowded and not is_asked:
            cause = f"column {name} has over {MOST_CATEGORIES:,} categories, the limit"
            if is_named:
                raise ConfigError(f"{profile.table.source}: {cause}")
            self.notes.ask(f"{cause}. If it names a patient or the like, say {self._or_ignore('group', name)}")
        elif decimal and not (is_named or is_asked) and self.purpose.mends_data and self._counts(profile, decimal):
            self._leave_out(name, "only counts the rows")
            return False
        return not (is_dropped or is_crowded)

    def _leave_out(self, name: str, reason: str) -> None:
        if self.purpose.is_private:
            words = self.columns.adding("ignore", name)
            self.notes.ask(
                f"column {name} {reason}, but under privacy the clients' data can't decide that. Say {words}"
            )
        else:
            self.notes.info(f"column {name} {reason}, so it is left out")

    def _is_in_doubt(self, profile: Profile, decimal: Decimal | None, is_dropped: bool) -> bool:
        """Ask about dates, and about what may be an id or a group."""
        name = profile.name
        if profile.column not in self.scan.sample:
            return False
        is_random = self.columns.test_fraction and not (self.roles.get("split", np.array("train")) != "train").any()
        as_feature = self.columns.adding("numeric" if decimal else "categorical", name)
        feature = f"If it is a feature, say {as_feature}, or list it in data.features"
        if holds_dates(profile, bool(decimal)):
            if not is_random or (is_dropped and not self._drifts(profile)):
                return False
            self.notes.ask(
                f"column {name} holds dates, and with test rows drawn at random, training would see their days and "
                f"later ones. To test on the latest rows, say {self._or_ignore('split_by', name)}. {feature}"
            )
        elif is_dropped or len(profile.values) < ROWS_TO_TELL or (decimal and self._has_fractions(profile)):
            return False
        elif decimal and leaks.may_be_id(self._numbers(profile, decimal)[0]) and not self._counts(profile, decimal):
            self.notes.ask(
                f"column {name} has another whole number in each row, as an id has, and an id can give the label "
                f"away. If it is one, say {self.columns.adding('ignore', name)}. {feature}"
            )
        elif is_random and self._may_be_group(profile, decimal):
            self.notes.ask(
                f"rows with the same {name} mostly have the same label, so a random split would test on what was "
                f"trained on. If it names a patient or the like, say {self._or_ignore('group', name)}. {feature}"
            )
        else:
            return False
        return True

    def _or_ignore(self, key: str, name: str) -> str:
        return f"{self.columns.naming(key, name)}. To leave it out, say {self.columns.adding('ignore', name)}"

    def _has_fractions(self, profile: Profile) -> bool:
        if "not whole" not in profile.first:
            return False
        return not all(
            re.fullmatch(r"-?\d+([.,]0+)?", value) for value, is_number in profile.values.items() if is_number
        )

    def _numbers(self, profile: Profile, decimal: Decimal) -> tuple[np.ndarray, np.ndarray]:
        """Those that the sample has, and their rows."""
        values = numbers.parsed(self.scan.sample[profile.column], decimal)
        return values[np.isfinite(values)], self.scan.sampled_rows[np.isfinite(values)]

    def _counts(self, profile: Profile, decimal: Decimal) -> bool:
        if profile.column not in self.scan.sample or "not whole" in profile.first:
            return False
        values, rows = self._numbers(profile, decimal)
        parts = [self.scan.places // LINES_A_FILE, *(self.roles[key] for key in ("client",) if key in self.roles)]
        if any(leaks.is_counter(values, rows, part[rows]) for part in parts):
            return True
        if "client" not in self.roles:
            return False
        order = np.argsort(places := self._rows_by_client[rows])  # The clients' rows may stand among each other's.
        return leaks.is_counter(values[order], places[order], self.roles["client"][rows[order]])

    @functools.cached_property
    def _rows_by_client(self) -> np.ndarray:
        """Each row's place, had the table been sorted by client."""
        return np.argsort(np.argsort(self.roles["client"], kind="stable"))

    def _may_be_group(self, profile: Profile, decimal: Decimal | None) -> bool:
        cells = self.scan.sample[profile.column]
        if decimal:
            values, rows = self._numbers(profile, decimal)
        else:
            known = ~numbers.missing(cells)
            values, rows = np.asarray(pc.dictionary_encode(cells).indices)[known], self.scan.sampled_rows[known]
        labels = self.roles["label"][rows]
        if not leaks.may_be_group(values, labels, bool(decimal)):
            return False
        # Copies, and the rows of one data.group, stay in one split, so they count once.
        for together in (self._copies(rows), *([self.roles["group"][rows]] if "group" in self.roles else ())):
            pairs = np.stack([np.unique(each, return_inverse=True)[1] for each in (together, values)], 1)
            firsts = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
            if not leaks.may_be_group(values[firsts], labels[firsts], bool(decimal)):
                return False
        return True

    def _copies(self, rows: np.ndarray) -> np.ndarray:
        """Equal for sampled rows that are equal in all their cells. Where few cells tell rows apart, none are."""
        at = np.searchsorted(self.scan.sampled_rows, rows)
        sample, group = self.scan.sample, self.columns.group
        own = (cells for column, cells in sample.items() if self.scan.profiles[column].name != group)
        codes = np.stack([np.asarray(pc.dictionary_encode(cells).indices)[at] for cells in own])
        if (codes.max(1) >= ROWS_TO_TELL).sum() < 3:
            return rows
        return np.unique(codes, axis=1, return_inverse=True)[1].ravel()

    def _drifts(self, profile: Profile) -> bool:
        cells = self.scan.sample[profile.column]
        known = ~numbers.missing(cells)
        labels = self.roles["label"][self.scan.sampled_rows[known]]
        return bool(known.any()) and any(leaks.drifts(times, labels) for times in dates.readings(cells.filter(known)))
