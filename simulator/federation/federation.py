"""What an algorithm sees: the federation, with one verb for communication."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from simulator import randomness
from simulator.aggregation.privacy import Gaussian
from simulator.aggregation.server import Server
from simulator.data.federated import FederatedData
from simulator.engine.batches import Loss, task_loss
from simulator.engine.central import CentralTrainer, Pool
from simulator.engine.local import LocalConfig
from simulator.engine.plan import Planner
from simulator.engine.schedules import Schedule
from simulator.engine.splits import Splits
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights, moved
from simulator.errors import ConfigError, Diverged, RunError
from simulator.federation.client_state import ClientStore
from simulator.federation.exchange import Exchange, PackStats, Work
from simulator.federation.packing import Packer
from simulator.federation.pipeline import UpdatePipeline, UpdateReducer
from simulator.federation.workload import Workload
from simulator.population.cohort import Cohort
from simulator.population.flights import Arrivals, Flight, next_arrivals
from simulator.population.sampling import Forecast, Sampler
from simulator.runtime.group import Group
from simulator.runtime.profiler import Stopwatch
from simulator.runtime.sums import peaks_of
from simulator.runtime.transfers import Readback

State = dict[str, Any]
"""The server's state: tensors and plain values in nested dictionaries and lists, equal on all ranks.
`model` holds the global weights."""

CLOCK = "clock/seconds"


@dataclass
class _Tally:
    """How the round under way stands."""

    exchanges: int = 0
    has_update: bool = False
    silent: int = 0
    """Clients that receive the model, of `download` bytes, and send nothing."""
    download: int = 0
    seconds: float = 0.0
    """What its exchanges have taken on the virtual clock."""
    earliest_end: float = 0.0
    is_timed: bool = True
    """Whether its exchanges move the clock."""


@dataclass
class Federation:
    """Every rank has one, and makes the same calls on it."""

    seed: int
    sampler: Sampler
    schedule: Schedule
    server: Server
    pipeline: UpdatePipeline
    planner: Planner
    packer: Packer
    trainer: Trainer
    splits: Splits
    clients: ClientStore
    group: Group
    stopwatch: Stopwatch
    round: int = 0
    """The round under way, from 1."""
    now: float = 0.0
    """The virtual clock, at the start of the round."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """What this round reports."""
    notes: dict[str, None] = field(default_factory=dict)
    """Lines for the log that have come up during the run on any rank, in order and each once."""
    _tally: _Tally = field(default_factory=_Tally)
    _central: dict[nn.Module, CentralTrainer] = field(default_factory=dict)

    def begin(self, round_number: int) -> None:
        self.round, self._tally, self._checks = round_number, _Tally(), Readback(self.device)
        self.metrics = {"train/loss": None, "train/clients": 0, "train/lr": self.lr, "bytes/up": 0, "bytes/down": 0}
        if self.trainer.precision.scaling == "dynamic":
            self.metrics["train/skipped_steps"] = 0

    def end(self) -> None:
        """After the algorithm's round: move the clock, and do the accounts."""
        tally, privacy = self._tally, self.pipeline.privacy
        self._checks.wait()
        if not self.pipeline.is_plain and self.metrics["train/clients"] and not tally.has_update:
            raise ConfigError(
                "the algorithm sends no Update, on which aggregator, privacy, compression and attack would act"
            ).by_all()
        if tally.exchanges:
            self.metrics[CLOCK] = self.now = max(self.now + tally.seconds * tally.is_timed, tally.earliest_end)
        for name, value in self.metrics.items():
            if isinstance(value, torch.Tensor | np.generic | np.ndarray) and not value.ndim:
                self.metrics[name] = value = value.item()
            if not (value is None or (isinstance(value, int | float) and math.isfinite(value))):
                raise RunError(
                    f"round {self.round}: fed.metrics[{name!r}] must be one finite number, not {value!r}"
                ).by_all()
        if isinstance(privacy, Gaussian):
            self.metrics["privacy/epsilon"] = privacy.spent(self.round)

    @property
    def lr(self) -> float:
        return self.schedule.lr_at(self.trainer.local.lr, self.round)

    @property
    def data(self) -> FederatedData:
        return self.planner.data

    @property
    def device(self) -> torch.device:
        return self.trainer.loader.device

    def sample(self, workload: Workload | None = None) -> Cohort:
        """This round's clients, less those without samples and those whose work would not reach the server in time."""
        tally, workload = self._tally, workload or Workload()
        cohort, tally.silent, self.now, tally.earliest_end = self.sampler.draw(
            self.round, self.now, self._forecast(workload)
        )
        tally.is_timed = not (self.pipeline.is_private and self.sampler.system.deadline)
        tally.download = workload.download(self.trainer.layout)
        return cohort

    def sample_clusters(self, size: int, fixed: bool) -> Cohort:
        """This round's clients in clusters [K, size], each of which trains as one unit."""
        return self.sampler.clusters(self.round, size, fixed)

    def next_arrivals(self, flights: list[Flight], count: int) -> Arrivals:
        """In place of `sample`: move the clock on until `count` asynchronous clients have reported."""
        arrivals = next_arrivals(self.sampler, flights, count, self.round, self.now, self._forecast(Workload()))
        self.now, self._tally.is_timed = arrivals.now, False
        self.metrics["bytes/down"] += arrivals.dispatched * Workload().download(self.trainer.layout)
        return arrivals

    def exchange(self, cohort: Cohort, work: Work, evenly: bool = False) -> dict[str, Any]:
        """Run `work` on each pack of the cohort, on some rank, and give every rank the combined messages.

        An empty cohort gives an empty dictionary, or under privacy an update of noise. `evenly` weighs all alike.
        """
        tally, reducer = self._tally, UpdateReducer(self, len(cohort))
        if tally.exchanges and self.pipeline.is_private:
            raise ConfigError(
                "privacy: the algorithm has a second exchange in a round, and one is accounted for"
            ).by_all()
        key = randomness.key(self.seed, "batches", self.round, tally.exchanges)
        tally.exchanges += 1
        with self.stopwatch.phase("aggregate"):
            weights = np.ones(len(cohort)) if evenly else self._weights(cohort)
            combined, accounts = Exchange(self, cohort, weights, key, reducer, True).run(work, self.packer)
            self._report(accounts, self.data.sizes(cohort.clients.ravel()))
        tally.has_update |= reducer.names is not None
        return combined

    def survey(
        self, cohort: Cohort, work: Work, with_state: bool = True, packer: Packer | None = None
    ) -> dict[str, Any]:
        """An exchange that only the experimenter makes: it changes no client's state, and counts in no metric.

        Work that doesn't use `pack.state` can spare it the journey.
        """
        key, sizes = randomness.key(self.seed, "survey", self.round), self.data.sizes(cohort.clients)
        return Exchange(self, cohort, sizes, key, None, with_state).run(work, packer or self.packer)[0]

    def share(self, cohort: Cohort) -> float:
        """How much of all clients that train a cohort is, as a mean weighs them."""
        return float(self._weights(cohort).sum() / self._whole_weight)

    def step(self, state: State, update: Weights) -> State:
        """The server step, for the weights in `update`. Parameters go through its optimiser; buffers are averaged."""
        parameters = {name: update[name] for name in self.trainer.layout.parameters if name in update}
        change, server = self.server.step(parameters, state["server"])
        model = state["model"] | {name: moved(state["model"][name], change.get(name, u)) for name, u in update.items()}
        if change:
            self._checks.later(self._check_step, peaks_of(model[name] for name in change))
        return {**state, "model": model, "server": server}

    def train_centrally(
        self, module: nn.Module, local: LocalConfig, state: State, pool: Pool, loss: Loss = task_loss
    ) -> State:
        """`local.epochs` passes over pooled samples under DDP, from `state["model"]`. Returns the next state."""
        if module not in self._central:
            parts = self.trainer.task, local, self.trainer.precision, self.group, self.device
            self._central[module] = CentralTrainer(module, *parts)
        lr, name = self.schedule.lr_at(local.lr, self.round), "train" if module is self.trainer.module else "server"
        with self.stopwatch.phase("train"):
            for number in range(local.epochs):
                key = randomness.key(self.seed, "central", self.round, number)
                epoch = self._central[module].epoch(state, pool, loss, lr, key, f"round {self.round}")
                state = epoch.state
                self.metrics |= {f"{name}/loss": epoch.loss, "time/samples_per_second": epoch.samples_a_second}
                if epoch.skipped_steps:
                    self.metrics["train/skipped_steps"] += epoch.skipped_steps
        return state

    def _check_step(self, peaks: torch.Tensor) -> None:
        if not peaks.isfinite().all():
            raise Diverged(f"round {self.round}: the server step made the weights infinite; lower server.lr")

    def _weights(self, cohort: Cohort) -> np.ndarray:
        sizes = self.data.sizes(cohort.units).sum(1)
        return sizes if self.pipeline.aggregator.by_samples else np.minimum(sizes, 1)

    @functools.cached_property
    def _whole_weight(self) -> int:
        return int(self._weights(Cohort.without_stragglers(self.data.trainers)).sum())

    def _forecast(self, workload: Workload) -> Forecast:
        traffic = workload.traffic(self.trainer.layout, self.pipeline.compression)
        return lambda cohort, now: self.sampler.clock.seconds(
            cohort.clients, workload.samples(self.planner, cohort), traffic, now
        )

    def _report(self, accounts: list[PackStats], sizes: np.ndarray) -> None:
        metrics, tally, down = self.metrics, self._tally, sum(account.bytes_down for account in accounts)
        metrics["bytes/up"] += sum(account.bytes_up for account in accounts)
        metrics["bytes/down"] += down + (
            down * tally.silent // len(sizes) if accounts else tally.download * tally.silent
        )
        tally.silent = 0
        tally.seconds += max((account.seconds for account in accounts), default=0)
        if skipped := sum(account.skipped_steps for account in accounts):
            metrics["train/skipped_steps"] += skipped
        if pieces := [piece for account in accounts for piece in account.losses]:
            losses = np.full(len(sizes), np.nan)
            for places, values in pieces:
                losses[places] = values
            metrics["train/clients"] = len(sizes)
            if (stepped := ~np.isnan(losses)).any():
                metrics["train/loss"] = float(np.average(losses[stepped], weights=sizes[stepped]))
