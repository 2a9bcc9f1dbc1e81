"""What an algorithm sees: the federation, with one verb for communication."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from simulator import randomness
from simulator.aggregation.server import Server
from simulator.data.federated import FederatedData
from simulator.engine.batches import Planner
from simulator.engine.central import CentralTrainer, Pool
from simulator.engine.client_state import ClientStore, PackState, Records
from simulator.engine.feed import Loss, task_loss
from simulator.engine.local import Local
from simulator.engine.messages import BadMessage, Inbox, Message
from simulator.engine.pack import Pack
from simulator.engine.packs import Packer, deal
from simulator.engine.schedules import Schedule
from simulator.engine.splits import Splits
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights, moved
from simulator.errors import Diverged
from simulator.population.cohort import Cohort, System
from simulator.runtime.group import Group
from simulator.runtime.profiler import Stopwatch

State = dict[str, Any]
"""The server's state: tensors and plain values in nested dictionaries and lists, equal on all ranks.
`model` holds the global weights."""

Work = Callable[..., dict[str, Message]]
"""Takes a pack. For a cohort of clusters, it takes one for each place in a cluster, and speaks for the clusters."""


class _Account(NamedTuple):
    """What a pack has done. `losses` has its clients' places in the flattened cohort, and their mean losses."""

    losses: tuple[np.ndarray, np.ndarray] | None
    skipped_steps: int
    bytes_up: int
    bytes_down: int


@dataclass
class Federation:
    """Every rank has one, and makes the same calls on it."""

    seed: int
    clients_per_round: int
    system: System
    schedule: Schedule
    server: Server
    planner: Planner
    packer: Packer
    trainer: Trainer
    splits: Splits
    clients: ClientStore
    group: Group
    stopwatch: Stopwatch
    round: int = 0
    """The round under way, from 1."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """What this round reports."""
    _exchanges: int = 0
    _silent: int = 0
    _central: dict[nn.Module, CentralTrainer] = field(default_factory=dict)

    def begin(self, round_number: int) -> None:
        self.round, self._exchanges, self._silent = round_number, 0, 0
        self.metrics = {"train/loss": None, "train/clients": 0, "train/lr": self.lr, "bytes/up": 0, "bytes/down": 0}
        if self.trainer.precision.scaling == "dynamic":
            self.metrics["train/skipped_steps"] = 0

    @property
    def lr(self) -> float:
        return self.schedule.rate(self.trainer.local.lr, self.round)

    @property
    def data(self) -> FederatedData:
        return self.planner.data

    @property
    def device(self) -> torch.device:
        return self.trainer.loader.device

    def sample(self) -> Cohort:
        """This round's clients, less those without samples and the stragglers whose work would be dropped."""
        self._silent = self.clients_per_round - self.system.reporting(self.clients_per_round)
        return self._with_samples(
            self.system.sample(self.data.population, self.clients_per_round, self.seed, self.round)
        )

    def sample_clusters(self, size: int, fixed: bool) -> Cohort:
        """This round's clients in clusters [K, size], each of which trains as one unit."""
        arguments = self.data.population, self.clients_per_round, self.seed, self.round
        return self._with_samples(self.system.clusters(*arguments, size, fixed))

    def exchange(self, cohort: Cohort, work: Work) -> dict[str, Any]:
        """Run `work` on each pack of the cohort, on some rank, and give every rank the combined messages.

        An empty cohort gives an empty dictionary.
        """
        key = randomness.key(self.seed, "batches", self.round, self._exchanges)
        self._exchanges += 1
        changes: Records = {}
        with self.stopwatch.phase("aggregate"):
            combined, accounts, changed = self._run(cohort, work, key, True, changes)
            if changed:
                self.clients.stage(changes)
            self._report(accounts, self.data.sizes(cohort.clients.ravel()))
        return combined

    def survey(self, cohort: Cohort, work: Work, with_state: bool = True) -> dict[str, Any]:
        """An exchange that only the experimenter makes: it changes no client's state, and counts in no metric.

        Work that doesn't use `pack.state` can spare it the journey.
        """
        return self._run(cohort, work, randomness.key(self.seed, "survey", self.round), with_state, None)[0]

    def step(self, state: State, update: Weights) -> State:
        """The server step, for the weights in `update`. Parameters go through its optimiser; buffers are averaged."""
        parameters = {name: update[name] for name in self.trainer.layout.parameters if name in update}
        change, server = self.server.step(parameters, state["server"])
        model = state["model"] | {name: moved(state["model"][name], change.get(name, u)) for name, u in update.items()}
        ends = [end for name, each in change.items() if each.numel() for end in model[name].aminmax()]
        if ends and not torch.stack(ends).isfinite().all():
            raise Diverged(f"round {self.round}: the server step made the weights infinite; lower server.lr")
        return {**state, "model": model, "server": server}

    def train_centrally(
        self, module: nn.Module, local: Local, state: State, pool: Pool, loss: Loss = task_loss
    ) -> State:
        """`local.epochs` passes over pooled samples under DDP, from `state["model"]`. Returns the next state."""
        if module not in self._central:
            parts = self.trainer.task, local, self.trainer.precision, self.group, self.device
            self._central[module] = CentralTrainer(module, *parts)
        lr, name = self.schedule.rate(local.lr, self.round), "train" if module is self.trainer.module else "server"
        with self.stopwatch.phase("train"):
            for number in range(local.epochs):
                key = randomness.key(self.seed, "central", self.round, number)
                epoch = self._central[module].epoch(state, pool, loss, lr, key, f"round {self.round}")
                state = epoch.state
                self.metrics |= {f"{name}/loss": epoch.loss, "time/samples_per_second": epoch.samples_a_second}
                if epoch.skipped_steps:
                    self.metrics["train/skipped_steps"] += epoch.skipped_steps
        return state

    def _with_samples(self, drawn: Cohort) -> Cohort:
        cohort = Cohort(self.data.among_seen(drawn.clients), drawn.effort)
        return cohort[self.data.sizes(cohort.units).sum(1) > 0]

    def _run(
        self, cohort: Cohort, work: Work, key: int, with_state: bool, changes: Records | None
    ) -> tuple[dict[str, Any], list[_Account], bool]:
        """The combined messages, every pack's account, and whether any rank has put new state in its `changes`."""
        group, width = self.group, cohort.units.shape[1]
        sizes = self.data.sizes(cohort.units).sum(1)
        shares = sizes / max(sizes.sum(), 1)
        packs, seconds = self.packer.cut(self.planner, cohort)
        ranks, inbox = deal(seconds, group.size), Inbox(self.device)
        records: Records = {}
        if with_state and self.clients.in_use and packs:
            destinations = np.repeat(ranks, [len(places) * width for places in packs])
            records = self.clients.fetch(cohort.clients[np.concatenate(packs)].ravel(), destinations)

        def run_pack(places: np.ndarray) -> list[_Account]:
            received: dict[int, torch.Tensor] = {}
            turns = [
                Pack(self, turn, places, key, PackState(turn.clients, records) if with_state else None, received)
                for turn in cohort[places].turns()
            ]
            with self.stopwatch.phase("train"):
                messages = work(*turns)
            try:
                turns[-1].count(up=inbox.add(places, shares[places], messages))
            except BadMessage as error:
                raise turns[-1].diverged(error.args[0], f"what it sends for {error.args[1]}") from None
            accounts = []
            for turn, pack in enumerate(turns):
                if changes is not None:
                    changes.update(pack.state.changes())
                losses = None if pack.losses is None else (places * width + turn, pack.losses)
                accounts.append(_Account(losses, pack.skipped_steps, pack.bytes_up, pack.bytes_down))
            return accounts

        def run_own_packs() -> tuple[Any, list[_Account], bool]:
            own = [places for places, rank in zip(packs, ranks, strict=True) if rank == group.rank]
            accounts = [account for places in own for account in run_pack(places)]
            return inbox.header, accounts, bool(changes)

        headers, accounts, changed = zip(*group.together(run_own_packs), strict=True)
        return inbox.total(group, list(headers)), [each for own in accounts for each in own], any(changed)

    def _report(self, accounts: list[_Account], sizes: np.ndarray) -> None:
        metrics, down = self.metrics, sum(account.bytes_down for account in accounts)
        metrics["bytes/up"] += sum(account.bytes_up for account in accounts)
        # A straggler whose work is dropped has received the model all the same.
        metrics["bytes/down"] += down + down * self._silent // max(len(sizes), 1)
        self._silent = 0
        if skipped := sum(account.skipped_steps for account in accounts):
            metrics["train/skipped_steps"] += skipped
        if pieces := [account.losses for account in accounts if account.losses]:
            losses = np.full(len(sizes), np.nan)
            for places, values in pieces:
                losses[places] = values
            metrics["train/clients"] = len(sizes)
            if (stepped := ~np.isnan(losses)).any():
                metrics["train/loss"] = float(np.average(losses[stepped], weights=sizes[stepped]))
