"""Embeddings of which a client touches few rows: it trains a small table of just those, on ids that are numbered anew.

That is exact if the ids serve for nothing but the look-up, and the other rows have no reason to move: no weight decay,
and an optimiser that starts afresh.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from simulator.data.columns import ranges
from simulator.data.federated import FederatedData
from simulator.engine.batches.batch import task_loss
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.plan import Plan
from simulator.engine.route import Route
from simulator.engine.step.options import FitOptions
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.record.graph import Call, Record, Value, as_list
from simulator.runtime.sums import Rows
from simulator.runtime.transfers import to_device

LEAST_NUMBERS, MOST_SHARE = 2**17, 0.25
"""In a table that is worth it; and of its rows that a client may touch."""
MOST_KEPT = 256
IDS_AT_ONCE = 2**22
LOOK_UPS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
# The argument of each that may be a small id, such as that of padding.
WITH_AN_ID = {"eq": "other", "ne": "other", "gt": "other", "masked_fill": "value"}


@dataclass(frozen=True)
class Tables:
    """Those that take their ids from the same places of a sample."""

    names: tuple[str, ...]
    columns: tuple[int, ...]
    """Those places, in a flattened sample."""
    kept: int
    """So many of the first ids keep their numbers, since the model may know them."""
    rows: int
    """Of the smallest of the tables; or once they are `fitted`, of a client's own."""

    def ids(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.asarray(x[rows].reshape(len(rows), -1)[:, self.columns])

    def fitted(self, data: FederatedData) -> "Tables | None":
        """With room for the client who touches the most. None if that is too many, or if the data has no plain ids."""
        is_plain = isinstance(data.x, np.ndarray) and not (data.scaling or data.client_scaling or data.has_gaps)
        if not is_plain or len(np.unique(data.rows)) < len(data.rows):
            return None
        sizes, most = np.diff(data.offsets), 0
        for clients in np.array_split(np.arange(data.clients), 1 + len(data.rows) * len(self.columns) // IDS_AT_ONCE):
            ids = self.ids(np.asarray(data.x), data.rows[ranges(data.offsets[clients], sizes[clients])])
            if (ids != np.floor(ids)).any() or ids.max(initial=0) >= self.rows:
                return None
            keys = np.unique((clients.repeat(sizes[clients])[:, None] * self.rows + ids.astype(int))[ids >= self.kept])
            most = max(most, np.bincount(keys // self.rows).max(initial=0))
        return replace(self, rows=self.kept + int(most)) if self.kept + most <= MOST_SHARE * self.rows else None


def find_tables(graph: Record, weights: Mapping[Value, str], features: Value) -> tuple[Tables, ...]:
    """In the functional record of a forward pass and its loss, whose inputs include the trainable `weights`."""
    # For each value that only repeats some of the features: their places.
    places = {features: torch.arange(math.prod(features.shape[1:])).view(features.shape[1:]).expand(features.shape)}
    looked_up, spoiled, misused, kept = defaultdict[Value, set[int]](set), set[int](), set[Value](), 0
    for call in graph.calls:
        given, carriers = call.named(), [value for value in call.inputs if value in places]
        is_look_up = call.name in LOOK_UPS and carriers == [given["indices"]] and not given["scale_grad_by_freq"]
        misused.update(value for value in call.inputs if not (is_look_up and value is given["weight"]))
        if not carriers:
            continue
        columns = {column for value in carriers for column in places[value].unique().tolist()}
        special = given.get(WITH_AN_ID.get(call.name, ""))
        if is_look_up:
            looked_up[given["weight"]] |= columns
            kept = max(kept, given["padding_idx"] + 1)
        elif isinstance(special, int | float) and special < MOST_KEPT and carriers == call.inputs[:1]:
            kept = max(kept, math.ceil(special) + 1)
            places |= {call.output: places[carriers[0]].expand(call.output.shape)} if call.name == "masked_fill" else {}
        elif carriers == call.inputs and _only_moves(call):
            args, kwargs = call.given({value: places[value].contiguous() for value in carriers}.get)
            moved = args[0] if call.name == "_to_copy" else call.operator(*args, **kwargs)
            places |= {value: tensor for value, tensor in zip(call.outputs, as_list(moved), strict=True) if value}
        else:
            spoiled |= columns
    found = []
    for columns in map(set, dict.fromkeys(map(frozenset, looked_up.values()))):
        tables = [table for table, own in looked_up.items() if own & columns]
        are_apart = all(looked_up[table] == columns and table in weights and table not in misused for table in tables)
        is_large = sum(math.prod(table.shape) for table in tables) >= LEAST_NUMBERS
        if are_apart and is_large and not columns & spoiled and kept <= MOST_KEPT:
            rows = min(table.shape[0] for table in tables)
            found.append(Tables(tuple(weights[table] for table in tables), tuple(sorted(columns)), kept, rows))
    return tuple(found)


def _only_moves(call: Call) -> bool:
    is_whole = call.name == "_to_copy" and call.output.dtype in (torch.int64, torch.int32)
    return is_whole or call.name in ("clone", "cat", "stack") or (call.operator.is_view and call.name != "as_strided")


class TouchedRows:
    def __init__(self, tables: tuple[Tables, ...], loader: Loader, trainer_of: Callable[[Loader], Trainer]) -> None:
        own, self._x, self._numbered = loader.with_own_features()
        self._tables, self._small = tables, trainer_of(own)
        self._names, self._whole = [name for each in tables for name in each.names], dict(self._small.layout.shapes)
        for name, rows in ((name, each.rows) for each in tables for name in each.names):
            self._small.layout.resize(name, rows)

    def serves(self, options: FitOptions) -> bool:
        is_plain = options.loss is task_loss and not (options.gradient or options.views or options.correction)
        is_pulled = options.moments or options.anchor or any(map(self._small.local.decay, self._names))
        return is_plain and not is_pulled

    def fit(self, weights: Weights, plan: Plan, options: FitOptions, route: Route, as_changes: bool) -> FitResult:
        """With `as_changes`, the result has for each table, in place of its weights, the `Rows` of what has changed."""
        small, clients, device = self._small, len(plan.seeds), self._small.loader.device
        rows, firsts = np.unique(plan.rows[ranges(plan.first, plan.count)], return_index=True)
        members, x = (
            plan.member.repeat(plan.count)[firsts, None],
            self._x[rows].reshape(len(rows), math.prod(self._x.shape[1:])),
        )
        starts, touched = dict(weights), dict[str, np.ndarray]()
        for tables in self._tables:
            ids, size = x[:, tables.columns].astype(int), self._whole[tables.names[0]][0]
            is_moved = ids >= tables.kept
            keys, places = np.unique((members * size + ids)[is_moved], return_inverse=True)
            numbers = tables.kept + np.arange(len(keys)) - np.searchsorted(keys, keys // size * size)
            ids[is_moved] = numbers[places]
            x[:, tables.columns] = ids
            # Spare rows are copies of the first, which nothing looks up.
            index = np.tile(np.arange(tables.rows) * (np.arange(tables.rows) < tables.kept), (clients, 1))
            index[keys // size, numbers] = keys % size
            touched |= dict.fromkeys(tables.names, index)
        self._numbered[small.loader.index(rows)] = to_device(x.reshape(-1, *self._x.shape[1:]), self._numbered.device)
        for name, index in touched.items():
            starts[name] = _rows_of(weights[name], to_device(index, device))
        small.route = route
        result = small.fit(starts, plan, options)
        for name, index in touched.items():
            change = Rows(index, result.weights[name].sub_(starts[name]), (clients, *self._whole[name]))
            result.weights[name] = change if as_changes else change.added_to(weights[name])  # type: ignore[assignment]
        return result


def _rows_of(table: Tensor, index: Tensor) -> Tensor:
    """Of a table that is shared, or of each client's own [K, rows, width]."""
    if table.dim() == 2:
        return table.index_select(0, index.flatten()).view(*index.shape, -1)
    return table.gather(1, index[..., None].expand(-1, -1, table.shape[2]))
