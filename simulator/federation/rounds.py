"""The round under way: its beginning and end, its clock, and how an exchange is counted in it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from simulator import randomness
from simulator.components.privacy import ClientLevel
from simulator.components.server import Server
from simulator.engine.counting.meter import Meter
from simulator.engine.route import LeftRoute, News
from simulator.engine.schedules import Schedule
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, require
from simulator.federation.exchange import Exchange, Work
from simulator.federation.pipeline import UpdatePipeline, UpdateReducer
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.stats import CLOCK, RoundStats
from simulator.federation.variants import Variants
from simulator.federation.workload import Asking, Workload, forecast_of
from simulator.population.cohort import Cohort
from simulator.population.sampling import Forecast
from simulator.population.selection import Selection
from simulator.runtime.transfers import Readback

T = TypeVar("T")
Widths = Callable[[np.ndarray], Any]
"""Of some clients' numbers: the width of each one's model, as a share of the whole's."""


@dataclass
class Rounds(Resources):
    schedule: Schedule
    server: Server
    pipeline: UpdatePipeline
    selection: Selection | None
    """None draws all clients alike."""
    variants: Variants
    model: Weights = field(default_factory=dict)
    """The global weights at the start of the round."""
    round: int = 0
    """The round under way, from 1."""
    now: float = 0.0
    """The virtual clock, at the start of the round."""
    stats: RoundStats = field(default_factory=lambda: RoundStats({}))
    constant: frozenset[str] = frozenset()
    """The buffers that have never changed, so that nobody sends them."""
    is_rehearsal: bool = False
    """Whether all who are asked report, for `attempts.py` to learn what they take."""
    rehearsed: list[Asking] = field(default_factory=list)

    draws_poisson_batches = False

    def begin(self, round_number: int) -> None:
        self.round, self.checks = round_number, Readback(self.device)
        metrics = {"train/loss": None, "train/clients": 0, "train/lr": self.lr, "bytes/up": 0, "bytes/down": 0}
        if self.trainer.precision.scaling == "dynamic":
            metrics["train/skipped_steps"] = 0
        self.stats = RoundStats(metrics)
        self.components.begin(round_number)

    def end(self) -> None:
        """After the algorithm's round: check it, and move the clock."""
        stats, privacy = self.stats, self.pipeline.privacy
        self.checks.wait()
        if not self.pipeline.is_plain and self.metrics["train/clients"] and not stats.has_update:
            raise ConfigError(
                "the algorithm sends no Update, on which aggregator, privacy, compression and attack would act"
            ).by_all()
        for number, asking in enumerate(stats.askings):
            self.metrics["bytes/down"] += asking.silent_bytes(self._rehearsed(number))
        if stats.exchanges or stats.askings:
            self.metrics[CLOCK] = self.now = max(self.now + stats.seconds * stats.is_timed, stats.earliest_end)
        if self.selection and stats.losses:
            clients, losses = (np.array(column) for column in zip(*sorted(stats.losses.items()), strict=True))
            self.group.alike(functools.partial(self.selection.observe, clients, losses, self.components["selection"]))
        self.metrics |= self.components.metrics
        stats.check_metrics(self.round)
        if isinstance(privacy, ClientLevel):
            self.metrics["privacy/epsilon"] = privacy.spent(self.round)

    def on_safe_route(self, work: Callable[[], T]) -> T:
        """If the engine must leave its route during `work`, all that `work` has done is undone, and done serially."""
        undo = self.undoing()
        try:
            return work()
        except LeftRoute as reason:
            self.notes.info(f"from round {self.round} on, clients train serially, since {reason}")
        undo()
        self.trainer.route.is_left, self.trainer.route.news = True, News()
        return work()

    def undoing(self) -> Callable[[], None]:
        """A function that takes the clock and the clients back to where they are now."""
        now, staged, steps = self.now, dict(self.clients.staged), self.trainer.route.steps.copy()

        def undo() -> None:
            self.now, self.clients.staged, self.trainer.route.steps = now, dict(staged), steps.copy()

        return undo

    @property
    def metrics(self) -> dict[str, Any]:
        """What this round reports."""
        return self.stats.metrics

    @metrics.setter
    def metrics(self, metrics: dict[str, Any]) -> None:
        self.stats.metrics = metrics

    @property
    def lr(self) -> float:
        return self.schedule.lr_at(self.trainer.local.lr, self.round)

    @property
    def info(self) -> RoundInfo:
        return RoundInfo(self.round, self.lr, self.now, self.model, self.stats.polled)

    @functools.cached_property
    def _meter(self) -> Meter:
        return Meter(self.trainer)

    def _rehearsed(self, number: int) -> Asking | None:
        return self.rehearsed[number] if number < len(self.rehearsed) else None

    def _counted(
        self, turns: list[Cohort], work: Work, weights: np.ndarray, key: int, done: list[Any] | None = None, **how: Any
    ) -> dict[str, Any]:
        """Its ledgers join those of the exchanges that a drawn cohort has `done`."""
        stats, clients = self.stats, np.stack([turn.clients for turn in turns], 1)
        sizes = self.data.sizes(clients)
        silent = len(stats.askings[-1].silent) if stats.askings else 0
        reducer = UpdateReducer(self, self.round, self.pipeline, clients[:, 0], sizes.sum(1), stats.workload, silent)
        info = self.info._replace(meter=self._meter, constant=self.constant, is_first_exchange=done == [])
        info = info._replace(exchanges=sum(stats.calls.values()))
        with self.stopwatch.phase("aggregate"):
            combined, packs = Exchange(self, info, turns, weights, key, reducer, **how).run(work, self.packer)
            stats.add(packs, clients.ravel(), sizes.ravel())
        if done is not None:
            done.append([ledger for pack in packs for ledger in pack.ledgers])
        stats.has_update |= reducer.names is not None
        return combined

    def at_widths(self, cohort: Cohort, widths: Widths | None) -> dict[str, Any]:
        if widths is None:
            return {}
        found = np.asarray(widths(cohort.clients), float)
        require(found.shape == (len(cohort),), "widths", "...", "a function that gives a width for each client")
        at_width = {width: self.variants.at_width(self, width) for width in np.unique(found).tolist()}
        return {"widths": found, "at_width": at_width} if at_width.keys() - {1} else {}

    @property
    def _batch_seed(self) -> int:
        """DP-SGD's samples and noise follow from it."""
        return self.pipeline.privacy.secret or self.seed

    def _next_key(self, purpose: str) -> int:
        self.stats.calls[purpose] += 1
        return randomness.key(self._batch_seed, f"{purpose} batches", self.round, self.stats.calls[purpose])

    def _refuse_under_privacy(self, what: str) -> None:
        if self.pipeline.is_private:
            raise ConfigError(f"privacy: the algorithm {what}").by_all()

    def forecast(self, workload: Workload, known: Asking | None = None) -> Forecast:
        how = self.trainer.layout, self.constant, self.pipeline.compression, self.draws_poisson_batches
        return forecast_of(self, lambda clients: workload.ledger(clients, *how), known)
