"""What an algorithm sees: the federation, with one verb for communication."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from simulator import randomness
from simulator.aggregation.privacy import Gaussian
from simulator.aggregation.server import Server
from simulator.engine.central import CentralTrainer
from simulator.engine.schedules import Schedule
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, Diverged
from simulator.federation.exchange import Exchange, Work
from simulator.federation.packing import Packer
from simulator.federation.pipeline import UpdatePipeline, UpdateReducer
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.server_step import State, server_step
from simulator.federation.stats import CLOCK, RoundStats, WatchedResult
from simulator.federation.workload import Workload
from simulator.population.cohort import Cohort
from simulator.population.sampling import Forecast
from simulator.runtime.sums import peaks_of
from simulator.runtime.transfers import Readback


@dataclass
class Federation(Resources):
    """Every rank has one, and makes the same calls on it."""

    schedule: Schedule
    server: Server
    pipeline: UpdatePipeline
    round: int = 0
    """The round under way, from 1."""
    now: float = 0.0
    """The virtual clock, at the start of the round."""
    central_trainers: dict[nn.Module, CentralTrainer] = field(default_factory=dict)
    stats: RoundStats = field(default_factory=lambda: RoundStats({}))

    def begin(self, round_number: int) -> None:
        self.round, self._checks = round_number, Readback(self.device)
        metrics = {"train/loss": None, "train/clients": 0, "train/lr": self.lr, "bytes/up": 0, "bytes/down": 0}
        if self.trainer.precision.scaling == "dynamic":
            metrics["train/skipped_steps"] = 0
        self.stats = RoundStats(metrics)
        self.parts.begin(round_number)

    def end(self) -> None:
        """After the algorithm's round: check it, and move the clock."""
        stats, privacy = self.stats, self.pipeline.privacy
        self._checks.wait()
        if not self.pipeline.is_plain and self.metrics["train/clients"] and not stats.has_update:
            raise ConfigError(
                "the algorithm sends no Update, on which aggregator, privacy, compression and attack would act"
            ).by_all()
        if stats.exchanges:
            self.metrics[CLOCK] = self.now = max(self.now + stats.seconds * stats.is_timed, stats.earliest_end)
        self.metrics |= self.parts.metrics
        stats.check_metrics(self.round)
        if isinstance(privacy, Gaussian):
            self.metrics["privacy/epsilon"] = privacy.spent(self.round)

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

    def sample(self, workload: Workload | None = None) -> Cohort:
        """This round's clients, less those without samples and those whose work would not reach the server in time."""
        stats, workload = self.stats, workload or Workload()
        draw = functools.partial(self.sampler.draw, self.round, self.now, self.forecast(workload))
        # Waiting for a client to come online heeds signals, on which the ranks must agree.
        drawn = self.group.alike(draw) if self.sampler.clock.has_absences else draw()
        cohort, stats.silent, self.now, stats.earliest_end = drawn
        stats.is_timed = not (self.pipeline.is_private and self.sampler.system.deadline)
        stats.download = workload.download(self.trainer.layout)
        return cohort

    def exchange(self, cohort: Cohort, work: Work, evenly: bool = False) -> dict[str, Any]:
        """Run `work` on each pack of the cohort, on some rank, and give every rank the combined messages.

        An empty cohort gives an empty dictionary, or under privacy an update of noise. `evenly` weighs all alike.
        """
        stats, reducer = self.stats, UpdateReducer(self, self.round, self.pipeline, cohort)
        if stats.exchanges and self.pipeline.is_private:
            raise ConfigError(
                "privacy: the algorithm has a second exchange in a round, and one is accounted for"
            ).by_all()
        key = randomness.key(self.seed, "batches", self.round, stats.exchanges)
        stats.exchanges += 1
        with self.stopwatch.phase("aggregate"):
            weights = np.ones(len(cohort)) if evenly else self._weights(cohort)
            combined, packs = Exchange(self, self._info, cohort, weights, key, reducer, True).run(work, self.packer)
            stats.add(packs, self.data.sizes(cohort.clients.ravel()))
        stats.has_update |= reducer.names is not None
        if not evenly:
            stats.events.add("weighting")
        return combined if self.pipeline.is_plain else WatchedResult(combined, stats.events)

    def survey(
        self, cohort: Cohort, work: Work, with_state: bool = True, packer: Packer | None = None
    ) -> dict[str, Any]:
        """An exchange that only the experimenter makes: it changes no client's state, and counts in no metric.

        Work that doesn't use `pack.state` can spare it the journey.
        """
        key, sizes = randomness.key(self.seed, "survey", self.round), self.data.sizes(cohort.clients)
        return Exchange(self, self._info, cohort, sizes, key, None, with_state).run(work, packer or self.packer)[0]

    def share(self, cohort: Cohort) -> float:
        """How much of all clients that train a cohort is, as a mean weighs them."""
        return float(self._weights(cohort).sum() / self._whole_weight)

    def step(self, state: State, update: Weights) -> State:
        """The next state, after the server's step."""
        self.stats.events.add("server step")
        state = server_step(self.server, self.trainer.layout, state, update)
        if changed := [state["model"][name] for name in self.trainer.layout.parameters if name in update]:
            self._checks.later(self._check_step, peaks_of(changed))
        return state

    @property
    def _info(self) -> RoundInfo:
        return RoundInfo(self.round, self.lr, self.now)

    def _check_step(self, peaks: torch.Tensor) -> None:
        if not peaks.isfinite().all():
            raise Diverged(f"round {self.round}: the server step made the weights infinite; lower server.lr")

    def _weights(self, cohort: Cohort) -> np.ndarray:
        sizes = self.data.sizes(cohort.units).sum(1)
        return sizes if self.pipeline.aggregator.by_samples else np.minimum(sizes, 1)

    @functools.cached_property
    def _whole_weight(self) -> int:
        return int(self._weights(Cohort.without_stragglers(self.data.trainers)).sum())

    def forecast(self, workload: Workload) -> Forecast:
        traffic = workload.traffic(self.trainer.layout, self.pipeline.compression)
        return lambda cohort, now: self.sampler.clock.seconds(
            cohort.clients, workload.samples(self.planner, cohort), traffic, now
        )
