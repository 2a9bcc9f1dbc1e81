"""A table of the clients' speeds, bandwidths and availabilities, which may change over time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simulator.data.federated import FederatedData, hash_of
from simulator.data.files.decoding import plain_name
from simulator.data.tables.formats import open_table
from simulator.data.tables.table import Table, trimmed
from simulator.errors import ConfigError, nearest
from simulator.notes import Notes

KEY = "system.trace"
RANGES = {
    "time": (0, np.inf, "at least 0"),
    "speed": (1e-6, np.inf, "above 0"),
    "bandwidth": (1e-6, np.inf, "above 0"),
    "availability": (0, 1, "from 0 to 1"),
}


@dataclass(frozen=True)
class Trace:
    """A row holds for its client from its time on, until that client's next row."""

    times: np.ndarray
    """Every distinct time, ascending from 0."""
    keys: np.ndarray
    """For each row, ascending: its client * len(times) + its time's place."""
    columns: dict[str, np.ndarray]

    def at(self, column: str, clients: np.ndarray, now: float) -> np.ndarray:
        place = np.searchsorted(self.times, now, "right") - 1
        return self.columns[column][np.searchsorted(self.keys, clients * len(self.times) + place, "right") - 1]

    def next_change(self, now: float) -> float:
        place = np.searchsorted(self.times, now, "right")
        return float(self.times[place]) if place < len(self.times) else np.inf

    @property
    def digest(self) -> str:
        return hash_of(np.array(str(list(self.columns)).encode()), self.times, self.keys, *self.columns.values())


def read_trace(path: str, data: FederatedData, notes: Notes) -> Trace:
    table = open_table(Path(path).expanduser(), "client", f"{KEY}: column", has_header=True)
    names = [name for name in RANGES if name in map(plain_name, table.names)]
    for name in (name for name in table.names if plain_name(name) not in ("client", *RANGES)):
        if hint := nearest(name, RANGES.keys() - names, otherwise=()):
            raise ConfigError(f"{path}: has the unknown column {name!r}. {hint}")
        notes.warn(f"the column {name!r} of {path} is not used")
    if names in ([], ["time"]):
        raise ConfigError(f"{path}: needs a column named speed, bandwidth or availability")
    lines, ids, columns = _columns(table, names)
    numbers = {plain_id(str(name)): number for number, name in enumerate(data.names.tolist())}
    clients = np.array([numbers.get(plain_id(each), -1) for each in ids])
    if (clients < 0).any():
        row, examples = int(clients.argmin()), ", ".join(map(str, data.names[:3]))
        raise table.fault(lines[row], table.find("client", KEY), f"{ids[row]!r} is none of the clients {examples}, ...")
    time = columns.pop("time", np.zeros(len(clients)))
    if len(lacking := np.setdiff1d(data.among_seen(np.arange(data.population)), clients[time == 0])):
        raise ConfigError(
            f"{path}: client {data.names[lacking[0]]} has no row{' at time 0' if 'time' in names else ''}"
        )
    times, places = np.unique(time, return_inverse=True)
    order = np.argsort(keys := clients * len(times) + places, kind="stable")
    if len(twice := order[1:][np.diff(keys[order]) == 0]):
        row = twice.min()
        raise ConfigError(
            f"{path}, {table.unit} {lines[row]}: repeats client {ids[row]}{' and its time' if 'time' in names else ''}"
        )
    return Trace(times, keys[order], {name: values[order] for name, values in columns.items()})


def plain_id(text: str) -> str:
    """A spreadsheet may write client 7 as 7.0."""
    whole, mark, fraction = text.replace(",", ".").partition(".")
    return whole if mark and whole.isdigit() and not fraction.strip("0") else text


def _columns(table: Table, names: list[str]) -> tuple[list[int], list[str], dict[str, np.ndarray]]:
    """Each row's line and client, and the named columns."""
    import pyarrow as pa

    from simulator.data.tables import numbers
    from simulator.data.tables.profile import OTHER, Profile, add_rows

    wanted = [table.find(name, KEY) for name in ("client", *names)]
    if not (chunks := list(table.chunks(wanted))):
        raise ConfigError(f"{table.source}: has no rows")
    lines = np.concatenate([chunk.places for chunk in chunks])
    ids, *cells = (trimmed(pa.concat_arrays(parts)) for parts in zip(*(chunk.columns for chunk in chunks), strict=True))
    profiles = [Profile(table, column) for column in wanted[1:]]
    add_rows(profiles, lines, cells)
    for profile in profiles:
        for kind in {"text", "missing", "infinite"} & profile.first.keys():
            raise profile.fault(kind, "is not a number")
    proven = {mark for mark in OTHER for profile in profiles if mark in profile.first}
    columns = {}
    for name, profile, own in zip(names, profiles, cells, strict=True):
        decimal = table.decimal or profile.decimal(None, proven, "Write it with another number of decimals")
        columns[name] = values = numbers.parsed(own, decimal)
        lowest, highest, expectation = RANGES[name]
        if not (sound := (lowest <= values) & (values <= highest) & np.isfinite(values)).all():
            raise table.fault(
                lines[sound.argmin()], profile.column, f"{values[sound.argmin()]:g} must be {expectation}"
            )
    return lines.tolist(), ids.to_pylist(), columns
