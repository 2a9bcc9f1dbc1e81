"""Dated rows: times as spreadsheets and databases write them, and `data.split_by`, which holds out the latest."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.tables import numbers
from simulator.data.tables.columns import Columns
from simulator.data.tables.profile import Profile
from simulator.errors import ConfigError
from simulator.notes import Notes

# Each way to write a day: its pattern, and its format once the separators are dashes and a month's name is cut short.
DAYS = [
    (r"\d{4}[-/.]\d\d?[-/.]\d\d?", "%Y-%m-%d"),
    (r"\d{4}[-/]\d\d", "%Y-%m"),
    (r"(?:19|20)\d{6}", "%Y%m%d"),
    (r"\d\d?[-/.] ?\d\d?[-/.] ?\d{4}", "%d-%m-%Y"),
    (r"\d\d?[-/]\d\d?[-/]\d{4}", "%m-%d-%Y"),
    (r"\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d", "%d-%m-%y"),
    (r"\d\d?[-/]\d\d?[-/]\d\d", "%m-%d-%y"),
    (r"\d\d[-/]\d\d[-/]\d\d", "%y-%m-%d"),
    (r"\d\d?[-. ]+[A-Za-z]{3,9}[-., ]+\d{4}", "%d-%b-%Y"),
    (r"\d\d?-[A-Za-z]{3}-\d\d", "%d-%b-%y"),
    (r"[A-Za-z]{3,9}[. ]+\d\d?[, ]+\d{4}", "%b-%d-%Y"),
]
TIME = r"(?:[T ,]+(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|[-+]\d\d:?(?:\d\d)?)?))?"
_PATTERNS = [(f"^(?P<day>{day}){TIME}$", form) for day, form in DAYS]


def are_dates(values: Collection[str]) -> bool:
    """Whether a column's distinct values are several dates, apart from the missing ones."""
    known = [value for value in values if value.lower() not in numbers.MISSING]
    return len(known) > 2 and any(np.isfinite(each).all() for each in readings(pa.array(known, pa.string())))


def readings(cells: Any) -> list[np.ndarray]:
    """For each format that the first cell may have: every cell's seconds since 1970, or NaN where it has another."""
    first = cells[0].as_py()
    return [_seconds(cells, pattern, form) for pattern, form in _PATTERNS if re.match(pattern, first, re.ASCII)]


def _seconds(cells: Any, pattern: str, form: str) -> np.ndarray:
    import pandas as pd

    parts = pc.extract_regex(cells, pattern)
    days = pc.replace_substring_regex(parts.field("day"), "[-/., ]+", "-")
    days = pc.replace_substring_regex(days, "([A-Za-z]{3})[A-Za-z]+", r"\1")
    midnights = pc.cast(pc.strptime(days, form, "s", error_is_null=True), pa.int64())
    times = pd.to_datetime("1970-01-01 " + parts.field("time").to_pandas(), format="mixed", errors="coerce", utc=True)
    return np.asarray(midnights, float) + np.asarray((times - pd.Timestamp(0, tz="UTC")).dt.total_seconds())


TIME_NAME = re.compile(r"(?i:(^|[\W_])(date|datetime|day|time|timestamp|ts|at)($|[\W_]))|[a-z](Date|Time|At)$")
# Seconds or milliseconds since 1970.
UNIX_TIME = re.compile(r"1\d{9}(\d{3})?(\.\d+)?")


def holds_dates(profile: Profile, is_numeric: bool) -> bool:
    """Numbers count only under a name that says so."""
    if not is_numeric:
        return are_dates(profile.values)
    return bool(TIME_NAME.search(profile.name)) and (
        all(map(UNIX_TIME.fullmatch, profile.values)) or are_dates(profile.values)
    )


def splits_by_time(profile: Profile, ranks: np.ndarray, cells: Any, columns: Columns, notes: Notes) -> np.ndarray:
    """Each row's split. One moment divides all clients, and rows of the same time stay together."""
    before = np.concatenate([[0], np.cumsum(np.bincount(ranks))])
    splits, end = np.full(len(ranks), "train"), len(before) - 1
    for name, fraction in (("test", columns.test_fraction), ("val", columns.val_fraction)):
        if not fraction:
            continue
        if end < 2:
            raise ConfigError(f"data.split_by={profile.name}: has too few different times to cut a {name} split from")
        start = 1 + int(np.abs(before[1:end] - (1 - fraction) * before[end]).argmin())
        splits[(start <= ranks) & (ranks < end)] = name
        first = cells[int((ranks == start).argmax())].as_py()
        notes.info(f"the {name} split is the {before[end] - before[start]:,} rows from {profile.name} {first} on")
        end = start
    return splits


def time_ranks(key: str, profile: Profile, places: np.ndarray, cells: Any, columns: Columns) -> np.ndarray:
    """Each row's place among the distinct times, in the column that `key` names."""
    for kind in ("missing", "infinite"):
        if kind in profile.first:
            raise profile.fault(kind, f"is no time, which {key} needs. Give the row one, or remove it")
    encoded = pc.dictionary_encode(cells)
    values, codes = encoded.dictionary, np.asarray(encoded.indices)

    def fault(wrong: np.ndarray, cause: str) -> ConfigError:
        row = int(wrong[codes].argmax())
        advice = f"{key} takes numbers, or dates such as 2024-12-31 and 2024-12-31 23:59"
        return profile.table.fault(places[row], profile.column, f"{cells[row].as_py()[:40]!r} {cause}. {advice}")

    if "text" not in profile.first:
        if "code" in profile.first:
            raise profile.fault("code", "may be a date with its day or month first. Write dates as 2024-12-31")
        decimal = profile.decimal(columns.decimal_of(profile.table), (), "Say data.decimal=point or comma")
        return np.unique(numbers.parsed(values, decimal), return_inverse=True)[1][codes]
    if not (times := readings(values)):
        if profile.first["text"][0] != places[0]:
            raise profile.fault("text", "is not a number, as the first row's time is")
        raise fault(np.ones(len(values), bool), "is not a date")
    if not (whole := [each for each in times if np.isfinite(each).all()]):
        raise fault(min(map(np.isnan, times), key=np.sum), "is not a date in the form of the others")
    ranks, *others = (np.unique(each, return_inverse=True)[1] for each in whole)
    for other in others:
        if (other != ranks).any():
            raise fault(other != ranks, "may have its day, month or year first, and the rows' order depends on which")
    return ranks[codes]
