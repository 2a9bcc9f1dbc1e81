"""Dates and times as spreadsheets and databases write them. Cells are Arrow arrays of text."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.files.tables import numbers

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
TIME = (
    r"(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[AaPp][Mm])?"
    r" ?(?:Z|UTC|(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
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
    parts = pc.extract_regex(cells, pattern)

    def number(name: str) -> np.ndarray:
        text = pc.utf8_ltrim(parts.field(name), "+")
        return np.asarray(pc.cast(pc.if_else(pc.equal(text, ""), "0", text), pa.float64()))

    days = pc.dictionary_encode(parts.field("day"))
    plain = pc.replace_substring_regex(days.dictionary, "[-/., ]+", "-")
    plain = pc.replace_substring_regex(plain, "([A-Za-z]{3})[A-Za-z]+", r"\1")
    midnight = pc.cast(pc.strptime(plain, form, "s", error_is_null=True), pa.int64()).take(days.indices)
    half, hour = pc.utf8_lower(parts.field("half")), number("hour")
    hour = np.where(np.asarray(pc.equal(half, "")), hour, hour % 12 + 12 * np.asarray(pc.equal(half, "pm")))
    zone = 60 * number("zone_hours") + np.copysign(number("zone_minutes"), number("zone_hours"))
    return np.asarray(np.asarray(midnight, float) + 60 * (60 * hour + number("minute") - zone) + number("second"))
