"""Numbers as spreadsheets write them, with a decimal point or a decimal comma. Cells are Arrow arrays of text."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.tables.table import Decimal

MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\u2013", "\u2014", ".", "\\n"]
_USUAL_GAPS = pa.array([*MISSING, *map(str.upper, MISSING), "NaN", "None", "Null"])
INFINITE = [sign + word for sign in ("", "+", "-", "\u2212") for word in ("inf", "infinity", "\u221e")]
# What may stand between groups of three digits, besides the mark that is not the decimal one.
GAPS = " \xa0\u202f\u2009'\u2019"
CURRENCIES, MINUS = "$€£¥₹", "\u2212"


def _pattern(decimal: str, grouping: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{GAPS}]\d{{3}})+)"
    number = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
    sign, space = f"[-+{MINUS}]?", "[ \xa0\u202f]?"
    return rf"^({sign}|{sign}[{CURRENCIES}]{space}|[{CURRENCIES}]{space}{sign}){number}({space}[{CURRENCIES}%])?$"


PATTERNS: dict[Decimal, str] = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def matching(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def missing(cells: Any) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


def infinite(cells: Any) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(INFINITE)))


def plain(cells: Any) -> np.ndarray | None:
    """The numbers, if each cell is missing or written as a program would, and fits float32. This is quick."""
    gaps = pc.is_in(cells, _USUAL_GAPS)
    cells = pc.if_else(gaps, None, cells) if gaps.true_count else cells
    try:
        pc.cast(cells[:16], pa.float64())  # A cast that fails is slow to do so.
        values = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return values if np.count_nonzero(np.abs(values) <= np.finfo(np.float32).max) == gaps.false_count else None


def has_leading_zero(cells: Any) -> bool:
    return bool(pc.match_substring_regex(cells.filter(pc.starts_with(cells, "0")), r"^0\d").true_count)


def parsed(cells: Any, decimal: Decimal) -> np.ndarray:
    """Cells that are missing or infinite, which gives NaN, or that match the pattern for `decimal`. 12% is 0.12."""
    if decimal == "point" and (values := plain(cells)) is not None:
        return values
    cells = pc.if_else(missing(cells) | infinite(cells), "nan", cells)
    percent = np.asarray(pc.ends_with(cells, "%"))
    cells = pc.replace_substring_regex(cells, f"^[+]|[{GAPS}{CURRENCIES}%{',' if decimal == 'point' else '.'}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), MINUS, "-")
    return np.asarray(pc.cast(cells, pa.float64())) / np.where(percent, 100, 1)
