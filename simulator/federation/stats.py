"""A round's bytes, losses and virtual time."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from simulator.errors import RunError
from simulator.federation.ledger import Ledger
from simulator.federation.workload import Asking, Workload

CLOCK = "clock/seconds"

Event = Literal[
    "momentum",
    "server step",
    "server data",
    "selection",
    "weighting",
    "honest copies",
    "updates",
    "merged update",
]
"""Something on which a setting's effect depends. The last two are the algorithm's reading an exchange's result."""


class PackStats(NamedTuple):
    """What a pack has done."""

    losses: list[tuple[np.ndarray, np.ndarray]]
    """Its clients' places in the flattened cohort, and their mean losses."""
    steps: int
    skipped_steps: int
    events: set[Event]
    bytes_up: int
    bytes_down: int
    seconds: float
    """What its slowest client or cluster takes on the virtual clock."""
    ledgers: list[Ledger]


@dataclass
class RoundStats:
    """How the round under way stands."""

    metrics: dict[str, Any]
    exchanges: int = 0
    steps: int = 0
    events: set[Event] = field(default_factory=set)
    has_update: bool = False
    askings: list[Asking] = field(default_factory=list)
    seconds: float = 0.0
    """What its exchanges have taken on the virtual clock."""
    earliest_end: float = 0.0
    is_timed: bool = True
    """Whether its exchanges move the clock."""
    polled: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The clients that received the global model before the cohort was drawn."""
    losses: dict[int, float] = field(default_factory=dict)
    """The mean loss of each client that has taken a step."""
    calls: Counter[str] = field(default_factory=Counter)
    """How often it has polled or worked on the server, so that each time draws anew."""

    @property
    def workload(self) -> Workload:
        """Of the latest cohort."""
        return self.askings[-1].workload if self.askings else Workload()

    def add(self, packs: list[PackStats], clients: np.ndarray, sizes: np.ndarray) -> None:
        """An exchange, whose `clients` hold so many samples."""
        metrics = self.metrics
        metrics["bytes/up"] += sum(pack.bytes_up for pack in packs)
        metrics["bytes/down"] += sum(pack.bytes_down for pack in packs)
        self.steps += sum(pack.steps for pack in packs)
        self.events.update(*(pack.events for pack in packs))
        self.seconds += max((pack.seconds for pack in packs), default=0)
        if skipped := sum(pack.skipped_steps for pack in packs):
            metrics["train/skipped_steps"] += skipped
        if pieces := [piece for pack in packs for piece in pack.losses]:
            losses = np.full(len(sizes), np.nan)
            for places, values in pieces:
                losses[places] = values
            metrics["train/clients"] = len(sizes)
            if (stepped := ~np.isnan(losses)).any():
                metrics["train/loss"] = float(np.average(losses[stepped], weights=sizes[stepped]))
                self.losses.update(zip(clients[stepped].tolist(), losses[stepped].tolist(), strict=True))

    def check_metrics(self, round_number: int) -> None:
        """An algorithm's own may be tensors, which become numbers."""
        for name, value in self.metrics.items():
            if isinstance(value, Tensor | np.generic | np.ndarray) and not value.ndim:
                self.metrics[name] = value = value.item()
            if not (value is None or (isinstance(value, int | float) and math.isfinite(value))):
                message = f"round {round_number}: fed.metrics[{name!r}] must be one finite number, not {value!r}"
                raise RunError(message).by_all()


class WatchedResult(dict[str, Any]):
    """An exchange's result, which records whether the algorithm reads the updates in it."""

    def __init__(self, result: dict[str, Any], events: set[Event]) -> None:
        super().__init__(result)
        self._events = events

    def __getitem__(self, key: str) -> Any:
        self._read(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._read(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # With its own, a dictionary would be copied without `__getitem__`.

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def _read(self, key: str) -> None:
        if key in ("update", "updates"):
            self._events.update(("updates", "merged update") if key == "update" else ("updates",))
