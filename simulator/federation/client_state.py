"""What clients keep between rounds. Each rank hosts a slice of them; state travels to the rank that needs it."""

import contextlib
import functools
import json
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from simulator.errors import ConfigError, RunError
from simulator.runtime.group import Group
from simulator.runtime.transfers import Readback, to_device
from simulator.torch_internals import tree_leaves, tree_map

Value = TypeVar("Value", Tensor, dict[str, Tensor])

Records = dict[int, bytes]
"""For each client, its tensors as the bytes of a safetensors file."""


class Neighbours(NamedTuple):
    """Whose state a pack may read, besides its own clients'."""

    lists: list[np.ndarray]
    """Each client's neighbours."""
    records: Records
    count_bytes: Callable[[np.ndarray, np.ndarray], None]
    """Takes the bytes that each client's reading makes its neighbours send, and itself receive."""
    constant: frozenset[str]
    """The names of the buffers that nobody sends."""


class ClientStore:
    """This rank's clients, in a private SQLite database that moves to a temporary file past `megabytes`.

    Writes are staged: later exchanges of the round see them, but they count only once the round is committed.
    """

    def __init__(self, group: Group, megabytes: float) -> None:
        self.in_use = False
        """Whether any client of any rank has state. Until then, nothing needs to travel."""
        self._group, self.megabytes = group, megabytes
        self.staged: Records = {}
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(
            f"""PRAGMA journal_mode = OFF;
            PRAGMA page_size = 16384;
            PRAGMA cache_size = -{max(int(megabytes * 1024), 1)};
            CREATE TABLE state (client INTEGER PRIMARY KEY, round INTEGER, record BLOB);
            CREATE INDEX by_round ON state (round);"""
        )

    def hosts(self, client: int) -> bool:
        return client % self._group.size == self._group.rank

    def fetch(self, clients: np.ndarray, ranks: np.ndarray) -> Records:
        """Send each client's state to its rank in `ranks`, and return what comes here. Every rank must call it."""
        parcels: list[Records] = [{} for _ in range(self._group.size)]
        committed = self._committed([client for client in set(clients.tolist()) if self.hosts(client)])
        for client, rank in zip(clients.tolist(), ranks.tolist(), strict=True):
            if record := self.staged.get(client) or committed.get(client):
                parcels[rank][client] = record
        return self._swap(parcels)

    def stage(self, records: Records) -> None:
        """Send new state home. Every rank must call it."""
        parcels: list[Records] = [{} for _ in range(self._group.size)]
        for client, record in records.items():
            parcels[client % self._group.size][client] = record
        self.staged |= self._swap(parcels)
        self.in_use = True

    def commit(self, round_number: int) -> None:
        if self.staged:
            self.put(self.staged, round_number)
            self.staged = {}

    def put(self, records: Records, round_number: int) -> None:
        rows = [(client, round_number, record) for client, record in records.items()]
        self.in_use = True
        with _spilling():
            self._database.executemany("REPLACE INTO state VALUES (?, ?, ?)", rows)

    def count_since(self, round_number: int) -> int:
        with _spilling():
            return int(
                self._database.execute("SELECT count(*) FROM state WHERE round > ?", [round_number]).fetchone()[0]
            )

    def changed_since(self, round_number: int) -> Iterator[tuple[int, bytes]]:
        """The committed state that is newer than a round, one client at a time."""
        with _spilling():
            yield from self._database.execute("SELECT client, record FROM state WHERE round > ?", [round_number])

    def close(self) -> None:
        self._database.close()

    def _committed(self, clients: list[int]) -> Records:
        listed = ",".join(map(str, clients))
        with _spilling():
            return dict(self._database.execute(f"SELECT client, record FROM state WHERE client IN ({listed})"))

    def _swap(self, parcels: list[Records]) -> Records:
        return {client: record for parcel in self._group.swap(parcels) for client, record in parcel.items()}


@contextlib.contextmanager
def _spilling() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise RunError(
            f"can't keep client state in a temporary file: {error}. "
            "Set TMPDIR to a folder with room, or raise state_memory"
        ) from None


class PackState:
    """The state of a pack's clients, by name. A value is a tensor or a dictionary of them, with a client axis."""

    def __init__(self, clients: np.ndarray, records: Records, neighbours: Neighbours | None = None) -> None:
        """It takes its clients' `records` away."""
        self._clients: list[int] = clients.tolist()
        self._neighbours = neighbours
        # Bytes, since making a tensor for each client would cost more than scoring a small model.
        self._stored = [dict(safetensors.deserialize(records.pop(k))) if k in records else {} for k in self._clients]
        self._written: dict[str, Tensor] = {}
        """What has been set [K, ...], which stays on its device until `save`."""

    def get(self, name: str, default: Value, of: np.ndarray | None = None) -> Value:
        """`default` has no client axis. It stands in for a client that has stored nothing under this name.

        With `of`, it is the state of those clients or neighbours as it was before the exchange [len(of), ...].
        """
        if of is not None:
            return self._of_others(name, default, np.asarray(of))
        if isinstance(default, dict):
            return {key: self.get(f"{name}/{key}", tensor) for key, tensor in default.items()}
        if name in self._written:
            return self._written[name].to(default.device, copy=True)
        kept: list[dict[str, Any]] = [stored[name] for stored in self._stored if name in stored]
        if kept and all(each["dtype"] == kept[0]["dtype"] and each["shape"] == kept[0]["shape"] for each in kept):
            stack = to_device(_joined(kept), default.device)
            if len(kept) == len(self._clients):
                return stack
            rest = iter(stack)
        else:
            rest = (to_device(_joined([each])[0], default.device) for each in kept)
        return torch.stack([next(rest) if name in stored else default for stored in self._stored])

    def forget_unlike(self, name: str, like: Tensor) -> None:
        """Drop what the clients have stored under this name, if it has another shape."""
        for stored in self._stored:
            if name in stored and tuple(stored[name]["shape"]) != like.shape:
                del stored[name]

    def _of_others(self, name: str, default: Value, clients: np.ndarray) -> Value:
        if self._neighbours is None:
            raise ConfigError("pack.state.get(of=): needs fed.exchange(neighbours=)")
        lists, records, count, constant = self._neighbours
        strangers = np.setdiff1d(clients, np.union1d(self._clients, np.concatenate(lists)))
        if len(strangers):
            raise ConfigError(f"pack.state.get(of=): client {strangers[0]} is no neighbour of this pack's clients")
        edges = [np.isin(own[own != k], clients).sum() for k, own in zip(self._clients, lists, strict=True)]
        sent = {key: t for key, t in default.items() if key not in constant} if isinstance(default, dict) else default
        sizes = np.array(edges) * sum(tensor.nbytes for tensor in tree_leaves(sent))
        count(sizes, sizes)
        wanted = {place: records[k] for place, k in enumerate(clients.tolist()) if k in records}
        found = PackState(np.arange(max(len(clients), 1)), wanted).get(name, default)
        return cast(Value, tree_map(lambda stack: stack[: len(clients)], found))

    def set(self, name: str, value: Tensor | dict[str, Tensor]) -> None:
        if isinstance(value, dict):
            for key, tensor in value.items():
                self.set(f"{name}/{key}", tensor)
            return
        if value.shape[:1] != (len(self._clients),):
            raise ValueError(f"state {name!r} has shape {tuple(value.shape)} in a pack of {len(self._clients)}")
        self._written[name] = value.detach().clone(memory_format=torch.contiguous_format)

    def save(self, readback: Readback, changes: Records) -> None:
        """If anything has been set, add the clients' new records to `changes`."""

        def serialise(written: dict[str, Tensor]) -> None:
            for member, (client, stored) in enumerate(zip(self._clients, self._stored, strict=True)):
                kept = {name: _joined([field])[0] for name, field in stored.items() if name not in written}
                changes[client] = safetensors.torch.save(kept | {name: t[member] for name, t in written.items()})

        written, self._written = self._written, {}
        if written:
            readback.later(serialise, written)


def _joined(fields: list[dict[str, Any]]) -> Tensor:
    """The stack of some like tensors, as `safetensors.deserialize` describes them."""
    dtype, data = _dtype(fields[0]["dtype"]), bytearray().join(field["data"] for field in fields)
    values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return values.view(len(fields), *fields[0]["shape"])


@functools.cache
def _dtype(code: str) -> torch.dtype:
    """What safetensors means by a code such as F32, learnt from a file with one empty tensor."""
    header = json.dumps({"": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(len(header).to_bytes(8, "little") + header)[""].dtype
