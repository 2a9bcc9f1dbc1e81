"""A table's columns as features: numbers as they are, categories one-hot, and a flag for each missing number."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simulator.data.checks.spellings import matched
from simulator.data.files.decoding import plain_name
from simulator.data.tables import numbers
from simulator.data.tables.profile import Profile
from simulator.data.tables.table import CELLS_A_CHUNK, FLAG, Chunk, Decimal, Table
from simulator.errors import ConfigError
from simulator.notes import some


class Feature(NamedTuple):
    profile: Profile
    decimal: Decimal | None
    """None for categories."""
    categories: list[str]
    has_flag: bool = False
    ids: list[str] | None = None
    """For an embedding: the feature is a cell's place among these, from 1, or 0 for any other."""

    @property
    def names(self) -> list[str]:
        name = self.profile.name
        if self.ids is not None:
            return [name]
        if self.decimal is None:
            return [f"{name}={value}" for value in self.categories]
        return [name, name + FLAG][: 1 + self.has_flag]


class Known(NamedTuple):
    """How a trained model takes a column. It has no categories if it holds numbers."""

    categories: list[str]
    has_flag: bool = False


def known_columns(table: Table, names: list[str]) -> dict[int, Known]:
    """The table's columns that give the features with these `names`, in their order."""
    found: dict[int, Known] = {}
    present = set(map(plain_name, table.names))
    for name in names:
        forms: list[tuple[str, str | None]] = [(name, None), (name.removesuffix(FLAG), None)]
        forms += [(name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == "="]
        if not (form := next((each for each in forms if plain_name(each[0]) in present), None)):
            raise ConfigError(f"{table.source}: has no column {name.partition('=')[0]}, which the model takes")
        column = table.find(form[0], "the model's feature")
        known = found.setdefault(column, Known([]))
        if form[1] is not None:
            known.categories.append(form[1])
        elif form[0] != name:
            found[column] = Known([], has_flag=True)
    return found


def finite(profiles: list[Profile], places: np.ndarray, columns: list[Any], decimal: Decimal) -> np.ndarray:
    """The numbers [columns, rows]. They are parsed at once, since a table may have far more columns than rows."""
    values = numbers.parsed(pa.concat_arrays(columns), decimal).reshape(len(columns), -1)
    if (large := np.abs(values) > np.finfo(np.float32).max).any():
        k, row = divmod(int(large.argmax()), len(places))
        cause = f"{columns[k][row].as_py()!r} is too large for float32"
        raise profiles[k].table.fault(places[row], profiles[k].column, cause)
    return values


def encoded(chunks: Iterator[Chunk], wanted: list[int], features: list[Feature]) -> Iterator[np.ndarray]:
    """The chunks hold the columns `wanted`. A cell that is none of its column's categories sets no feature."""
    widths, at = np.array([len(each.names) for each in features]), {column: k for k, column in enumerate(wanted)}
    firsts, size = np.cumsum(widths) - widths, 16 * CELLS_A_CHUNK // widths.sum() + 1
    by_mark: dict[Decimal | None, list[int]] = {}
    for k, feature in enumerate(features):
        by_mark.setdefault(feature.decimal, []).append(k)
    for chunk in chunks:
        for start in range(0, len(chunk.places), size):
            places = chunk.places[start : start + size]
            cells = [chunk.columns[at[each.profile.column]][start : start + size] for each in features]
            x = np.zeros((widths.sum(), len(places)), np.float32)
            for mark, own in by_mark.items():
                if mark is None:
                    for k in own:
                        if features[k].ids is not None:
                            x[firsts[k]] = 1 + np.asarray(
                                pc.index_in(cells[k], pa.array(features[k].ids)).fill_null(-1)
                            )
                            continue
                        words = pc.dictionary_encode(cells[k])
                        codes = matched(words.dictionary.to_pylist(), features[k].categories)[np.asarray(words.indices)]
                        x[firsts[k] + codes[codes >= 0], np.flatnonzero(codes >= 0)] = 1
                    continue
                for k in own:
                    if isinstance(cells[k], np.ndarray):
                        x[firsts[k]] = cells[k]
                if text := [k for k in own if not isinstance(cells[k], np.ndarray)]:
                    profiles = [features[k].profile for k in text]
                    x[firsts[text]] = finite(profiles, places, [cells[k] for k in text], mark)
                flagged = firsts[own][widths[own] > 1]
                x[flagged + 1] = np.isnan(x[flagged])
            yield np.ascontiguousarray(x.T)


def gaps_of(features: list[Feature]) -> list[tuple[int, slice]]:
    """The place of each category that stands for a missing cell, and those of all its column's categories."""
    found, first = [], 0
    for each in features:
        own = slice(first, first := first + len(each.names))
        if each.categories and each.profile.missing:
            is_missing = numbers.missing(pa.array(each.categories, pa.string()))
            found += [(own.start + k, own) for k in np.flatnonzero(is_missing).tolist()]
    return found


def described(features: list[Feature]) -> str:
    gaps = {each.profile.name: each.profile.missing + each.profile.infinite for each in features if each.decimal}
    kinds = {
        "numbers": list(gaps),
        "categories": [f"{each.profile.name} ({len(each.names)})" for each in features if each.categories],
        "ids": [f"{each.profile.name} (1 to {len(each.ids):,})" for each in features if each.ids],
        "missing numbers": [f"{name} ({count:,})" for name, count in gaps.items() if count],
    }
    return "; ".join(f"{kind}: {some(names)}" for kind, names in kinds.items() if names)
