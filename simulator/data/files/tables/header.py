"""How a table's text begins: its delimiter, and which line names the columns."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from simulator.data.files.tables.table import no_column, plain_name
from simulator.errors import ConfigError

DELIMITERS, SPACES = ",;\t|", " "
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
HasHeader = Literal["auto"] | bool


class Header(NamedTuple):
    above: int
    """How many lines stand above it."""
    delimiter: str
    names: list[str]


def rows_of(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == SPACES:
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def find_header(lines: list[str], label: str, key: str, path: Path, has_header: HasHeader) -> Header:
    """Among a file's first lines. `label` is a column's name, and `key` the setting that asks for it."""
    if not any(line.strip(f"{DELIMITERS} \n") for line in lines):
        raise ConfigError(f"{path}: is empty")
    if has_header is False:
        delimiter, rows = _even_rows(lines)
        width = statistics.mode(map(len, rows)) if rows else 1
        if label.strip() not in (names := [str(number + 1) for number in range(width)]):
            raise ConfigError(f"{key}={label}: with data.header=false, the columns of {path} are 1 to {width}")
        return Header(0, delimiter, names)
    found, header = _naming(lines, label, DELIMITERS)
    if sum(map(bool, header.names)) < 2 or not found:
        # Only where the usual delimiters fail, since names may hold spaces.
        spaced_found, spaced = _naming(lines, label, SPACES)
        marks = set(lines[spaced.above]) & set(DELIMITERS)
        if (spaced_found and marks <= {"\t"}) or not (found or marks):
            found, header = spaced_found, spaced
    if has_header == "auto":
        below = [row for row in _first_rows(lines[header.above :], header.delimiter)[1:] if row != header.names]
        if _looks_like_data(header.names, below, label if found else None):
            raise ConfigError(
                f"{path}, line {header.above + 1}: looks like data, not like a header. If the file has none, say "
                f"data.header=false, and name its columns by number, as in {key}={len(header.names)}. "
                "If this is the header, say data.header=true"
            )
    if not found:
        raise no_column(key, label, str(path), header.names)
    names = header.names
    return header._replace(names=names[: max(number for number, name in enumerate(names, 1) if name or number == 1)])


def _naming(lines: list[str], label: str, delimiters: str) -> tuple[bool, Header]:
    """The fullest row that names the label, or else the fullest of all; and whether it does."""
    best, rank = Header(0, delimiters[0], []), (False, 0)
    plain = plain_name(label)
    for above, delimiter in itertools.product(range(len(lines)), delimiters):
        try:
            names = [name.strip() for name in next(rows_of(lines[above:], delimiter))]
        except csv.Error:
            continue
        if (own := (plain in map(plain_name, names), sum(map(bool, names)))) > rank:
            best, rank = Header(above, delimiter, names), own
    return rank[0], best


def _first_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """Those that are not blank, up to the first that is broken."""
    rows: list[list[str]] = []
    try:
        for cells in rows_of(lines, delimiter):
            if "".join(cells).strip():
                rows.append([cell.strip() for cell in cells])
    except csv.Error:
        pass
    return rows


def _even_rows(lines: list[str]) -> tuple[str, list[list[str]]]:
    """The delimiter that divides the most rows. Of equals, it is the one that cells are least likely to hold."""
    options = [(delimiter, _first_rows(lines, delimiter)) for delimiter in "\t;|," + SPACES]
    return max(options, key=lambda option: sum(len(row) > 1 for row in option[1]))


def _looks_like_data(names: list[str], rows: list[list[str]], label: str | None) -> bool:
    """Numbers can be names too, such as years, wavelengths or genes' ids, so they alone don't make a row data."""
    from simulator.data.files.tables.numbers import INFINITE, MISSING

    below = [set(cells) for cells in itertools.zip_longest(*rows, fillvalue="")] + [set()] * len(names)
    numbers = {
        k: float(name.replace(",", "."))
        for k, name in enumerate(names)
        if NUMBER.fullmatch(name) and any(map(NUMBER.fullmatch, below[k]))
    }
    recurring = {k for k, name in enumerate(names) if name and k not in numbers and name in below[k]}
    names_numbers = any(
        name.lower() not in (*MISSING, *INFINITE) and k not in numbers and cells and all(map(NUMBER.fullmatch, cells))
        for k, (name, cells) in enumerate(zip(names, below, strict=False))
    )
    if names_numbers or 2 * (len(numbers) + len(recurring)) <= len(names):
        return False
    values = list(numbers.values())
    in_order = values in (sorted(set(values)), sorted(set(values), reverse=True))
    own = next((k for k, name in enumerate(names) if label and plain_name(name) == plain_name(label)), None)
    if own is None or own in numbers:
        return bool(recurring) or not in_order
    return own in recurring or (not in_order and (min(values) < 0 or len(set(values)) < len(values)))
