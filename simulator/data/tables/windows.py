"""Forecasting samples: the features of some rows in a row, and the labels of those that follow."""

from typing import NamedTuple

import numpy as np

from simulator.data.tables.table import Table
from simulator.errors import ConfigError


class Windows(NamedTuple):
    past: np.ndarray
    """Each sample's rows [N, window], oldest first."""
    future: np.ndarray
    """The rows that it is to predict [N, horizon]."""


def windows_of(
    table: Table, places: np.ndarray, values: dict[str, np.ndarray], times: np.ndarray, window: int, horizon: int
) -> Windows:
    """`values` have each row's split, and any client and group. A window stays within one of each."""
    parts = [np.unique(values[key], return_inverse=True)[1] for key in ("split", "group", "client") if key in values]
    order = np.lexsort((times, *parts))
    series = np.append(0, np.cumsum(np.diff(np.stack(parts)[:, order]).any(0)))
    if len(ties := np.flatnonzero((np.diff(series) == 0) & (np.diff(times[order]) == 0))):
        raise ConfigError(
            f"{table.where(places[order[ties[0] + 1]])}: has the time of {table.where(places[order[ties[0]]])}, and "
            "data.window takes one row for each time. Name the column of the series in data.client or data.group"
        )
    length = window + horizon
    firsts = np.flatnonzero(series[: max(len(series) - length + 1, 0)] == series[length - 1 :])
    if lacking := np.setdiff1d(values["split"], values["split"][order[firsts]]).tolist():
        raise ConfigError(
            f"data.window={window}: no series has {length} rows in the {lacking[0]} split, as a window and its "
            "horizon need. Shorten them, or enlarge that split"
        )
    return Windows(*np.split(order[firsts[:, None] + np.arange(length)], [window], 1))
