"""Dates and times as spreadsheets and databases write them. Cells are Arrow arrays of text."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.tables import numbers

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
