"""What a cohort is to do in a round and what it has done, from which the server foresees when each will report."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from simulator.components.compression import Compression
from simulator.engine.weights import Layout
from simulator.federation.ledger import Ledger, Length
from simulator.federation.resources import Resources
from simulator.population.cohort import Cohort
from simulator.population.sampling import Forecast


@dataclass(frozen=True)
class Workload:
    """What a client will do in a round, to foresee who misses a deadline. The default is FedAvg's."""

    shared: Collection[str] | None = None
    """The weights that it receives and updates."""
    more_bytes: int = 0
    """Whatever else it sends and receives."""
    fits: tuple[int | None, ...] = (None,)
    """The `epochs` of each of its calls to `pack.fit`."""
    received: int | None = None
    """The bytes that it receives before it trains, if those are not the `shared` weights. Even a dropout costs them."""

    def download(self, layout: Layout, constant: Collection[str]) -> int:
        """The `constant` buffers don't travel."""
        if self.received is not None:
            return self.received
        return sum(size for name, size in layout.sizes.items() if self.shares(name) and name not in constant)

    def ledger(
        self, clients: np.ndarray, layout: Layout, constant: Collection[str], compression: Compression, poisson: bool
    ) -> Ledger:
        parameters, buffers = (
            sum(layout.shapes[name].numel() for name in names if self.shares(name) and name not in constant)
            for names in (layout.parameters, layout.buffers)
        )
        ledger = Ledger(clients)
        ledger.down += self.download(layout, constant)
        ledger.up += compression.size(parameters) + 4 * buffers + self.more_bytes
        for epochs in self.fits:
            ledger.add_fit(Length(epochs, None, poisson), 1.0)
        return ledger

    def shares(self, name: str) -> bool:
        return self.shared is None or name in self.shared


@dataclass
class Asking:
    """One call of `fed.sample`, and what its cohort has done since."""

    workload: Workload
    cohort: Cohort
    silent: np.ndarray
    """The clients that were asked too, and send nothing."""
    exchanges: list[list[Ledger]] = field(default_factory=list)

    @functools.cached_property
    def total(self) -> Ledger:
        """Once the round is over."""
        return Ledger.total([ledger for ledgers in self.exchanges for ledger in ledgers])

    def has_worked(self, clients: np.ndarray) -> np.ndarray:
        return np.isin(clients, self.total.clients)

    def lacks_witness(self, has_deadline: bool) -> bool:
        """Whether nobody has reported, from whose costs the others' would follow."""
        return bool(len(self.silent) and not len(self.cohort) and (has_deadline or self.workload.received is None))

    def silent_bytes(self, rehearsed: "Asking | None") -> int:
        """What each silent client has received: as in the rehearsal, or else like the mean of those that report."""
        if self.workload.received is not None or not len(self.silent):
            return (self.workload.received or 0) * len(self.silent)
        first = Ledger.total(next(iter((rehearsed or self).exchanges), []))
        own = first.down[np.isin(first.clients, self.silent)]
        others = round(first.down.sum()) * (len(self.silent) - len(own)) // max(len(first.clients), 1)
        return round(own.sum()) + others


def forecast_of(resources: Resources, declared: Callable[[np.ndarray], Ledger], known: Asking | None) -> Forecast:
    """By what a client is `known` to do, or else by the ledger that is `declared` for it."""
    planner, clock = resources.planner, resources.sampler.clock

    def forecast(cohort: Cohort, now: float) -> np.ndarray:
        seconds = declared(cohort.clients).seconds(planner, clock, cohort, now)
        if known:
            has_worked = known.has_worked(cohort.clients)
            part = cohort[has_worked]
            seconds[has_worked] = known.total.of(part.clients).seconds(planner, clock, part, now)
        return seconds

    return forecast
