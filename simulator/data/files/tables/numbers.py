"""Numbers as spreadsheets write them, with a decimal point or a decimal comma. Cells are Arrow arrays of text."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.files.tables.table import Decimal

MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\u2013", "\u2014", ".", "\\n"]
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


def parsed(cells: Any, decimal: Decimal) -> np.ndarray:
    """Cells that are missing, which gives NaN, or that match the pattern for `decimal`. 12% is 0.12."""
    cells = pc.if_else(missing(cells), "nan", cells)
    percent = np.asarray(pc.ends_with(cells, "%"))
    cells = pc.replace_substring_regex(cells, f"^[+]|[{GAPS}{CURRENCIES}%{',' if decimal == 'point' else '.'}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), MINUS, "-")
    return np.asarray(pc.cast(cells, pa.float64())) / np.where(percent, 100, 1)
