"""Under privacy, the saved scaling, encoding and classes must tell nothing of the clients' data.

So they come from the user, or from the server's samples. Where there is neither, the user is asked.
"""

from dataclasses import replace

import numpy as np

from simulator.data.columns import Stored
from simulator.data.federated import FederatedData
from simulator.data.files.cache import joined
from simulator.data.lazy import Features
from simulator.data.reader import Reader
from simulator.data.samples import Source
from simulator.data.scaling import Scaling
from simulator.data.standardising import scaled
from simulator.data.tables.columns import Columns
from simulator.errors import ConfigError
from simulator.notes import Notes, some, typed

ELSE = "To simulate on data that is public anyway, say data.public=true"
BY_SERVER = "or give the server samples to take that from, as with data.server_fraction=0.05"
CHUNK_VALUES = 2**23


def without_clients_facts(
    data: FederatedData, source: Source, reader: Reader, has_own_scaling: bool, notes: Notes
) -> FederatedData:
    """It `has_own_scaling` unless a trained model has brought one."""
    table = reader if isinstance(reader, Columns) and source.columns else None
    is_new = not source.purpose.encoding
    if is_new and data.encoding.keys() & {"characters", "words"}:
        notes.ask(f"under privacy, the vocabulary can't come from the clients' texts. Name a data.tokenizer. {ELSE}")
    if table and is_new:
        data, source = _with_servers_categories(data, source, table, notes)
    if isinstance(reader.normalize, tuple) or not (reader.normalize and has_own_scaling):
        return data
    if len(data.server_rows):
        return scaled(data, source, data.server_rows, normalize=True)
    lacking = [name for name in _scaled_columns(data, source, table) if not (table and table.given("scaling", name))]
    if lacking:
        example = typed("data.scaling", {name: ["MEAN", "STD"] for name in lacking[:8]})
        notes.ask(
            f"under privacy, the scaling of {some(lacking)} can't come from the clients' data. "
            f"Say {example + ' or ' if table else ''}data.normalize=false, {BY_SERVER}. {ELSE}"
        )
    return data


def check_sizes(data: FederatedData, is_built_to_fit: bool) -> None:
    if is_built_to_fit and data.inputs and data.inputs.is_ragged:
        raise ConfigError(
            f"under privacy, the model can't be built for the longest sample. Pad the samples to a length of your own, "
            f"or use a model that takes any length. {ELSE}"
        )


def check_classes(data: FederatedData, source: Source, by_sample: bool, notes: Notes) -> None:
    """A class that one client alone holds would show in the model's shape that the client took part."""
    if data.target is not None or source.classes or source.labels is not None:
        return
    holders = data.rows if by_sample else np.arange(data.clients).repeat(np.diff(data.offsets))
    held = np.unique(np.stack([data.y[data.rows], holders]), axis=1)[0]
    is_rare = np.bincount(held, minlength=len(data.labels)) < 2
    is_rare[data.y[data.server_rows]] = False
    if is_rare.any():
        notes.ask(
            f"under privacy, the label {some(list(map(repr, data.labels[is_rare].tolist())))} can't come from one "
            f"{'sample' if by_sample else 'client'} alone. List every class that could occur in "
            f"data.classes=[...]. {ELSE}"
        )


def with_given_scaling(data: FederatedData, source: Source, table: Columns) -> FederatedData:
    """With the mean and the deviation of `data.scaling` for the columns that it names."""

    def changed(scaling: Scaling | None, pairs: list[list[float] | None]) -> Scaling | None:
        if scaling is None:
            return None
        both = np.stack(scaling, -1).reshape(-1, 2)
        found = np.array([pair or own for pair, own in zip(pairs, both, strict=True)], np.float32)
        return Scaling(*found.T.reshape(2, *scaling.shift.shape).copy())

    numbers = set(_numbers(source))
    pairs = [table.given("scaling", name) if name in numbers else None for name in data.encoding["features"]]
    of_target = changed(
        data.target_scaling, [table.given("scaling", name) for name in table.labels] * (table.horizon or 1)
    )
    return replace(data, scaling=changed(data.scaling, pairs), target_scaling=of_target)


def _scaled_columns(data: FederatedData, source: Source, table: Columns | None) -> list[str]:
    return ["x"] if table is None else _numbers(source) + list(table.labels) * (data.target_scaling is not None)


def _numbers(source: Source) -> list[str]:
    """A table's columns of numbers."""
    return [source.columns[k] for k in np.flatnonzero(np.asarray(source.numeric))]


def _with_servers_categories(
    data: FederatedData, source: Source, table: Columns, notes: Notes
) -> tuple[FederatedData, Source]:
    """Of the columns that `data.categories` leaves open, only the categories that the server's samples have."""
    assert source.numeric is not None
    numbers = set(_numbers(source))
    is_open = np.array([name not in numbers and not table.given("categories", name) for name in source.columns])
    if not is_open.any():
        return data, source
    if not len(data.server_rows):
        names = list(dict.fromkeys(np.array(source.columns)[is_open].tolist()))
        example = typed("data.categories", {name: ["ONE", "OTHER"] for name in names[:8]})
        notes.ask(
            f"under privacy, the categories of {some(names)} can't come from the clients' data. "
            f"Say {example}, {BY_SERVER}. {ELSE}"
        )
        return data, source
    kept = np.flatnonzero(~is_open | np.asarray(data.x[data.server_rows]).reshape(-1, len(is_open)).any(0))

    def narrowed(x: Stored) -> Features:
        size = CHUNK_VALUES // x.shape[1] + 1
        return joined(np.asarray(x[start : start + size]).take(kept, -1) for start in range(0, len(x), size))

    held_out = {name: replace(split, x=narrowed(split.x)) for name, split in data.held_out.items()}
    encoding = data.encoding | {"features": [data.encoding["features"][k] for k in kept]}
    source = replace(source, columns=tuple(source.columns[k] for k in kept), numeric=source.numeric[kept])
    scaling = data.scaling and Scaling(*(each[..., kept] for each in data.scaling))
    return replace(data, x=narrowed(data.x), held_out=held_out, encoding=encoding, scaling=scaling), source
