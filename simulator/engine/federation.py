"""What an algorithm sees: the federation, with one verb for communication, and the pack that its work runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from simulator import randomness
from simulator.aggregation.server import Server
from simulator.engine.batches import Planner
from simulator.engine.central import CentralTrainer, Loss
from simulator.engine.client_state import ClientStore, PackState, Records
from simulator.engine.local import Local
from simulator.engine.messages import BadMessage, Inbox, Message
from simulator.engine.packs import Packer, deal
from simulator.engine.scales import SMALLEST, Scales
from simulator.engine.schedules import Schedule
from simulator.engine.trainer import Lesson, Trainer
from simulator.engine.weights import Weights, moved
from simulator.errors import Diverged
from simulator.population.cohort import Cohort, System
from simulator.runtime.group import Group
from simulator.runtime.profiler import Stopwatch

LOSS_SCALE = "loss_scale"

State = dict[str, Any]
"""The server's state: tensors and plain values in nested dictionaries and lists, equal on all ranks.
`model` holds the global weights."""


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
    clients: ClientStore
    group: Group
    stopwatch: Stopwatch
    round: int = 0
    """The round under way, from 1."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """What this round reports."""
    _exchanges: int = 0
    _central: dict[nn.Module, CentralTrainer] = field(default_factory=dict)

    def begin(self, round_number: int) -> None:
        self.round, self._exchanges = round_number, 0
        self.metrics = {"train/loss": None, "train/clients": 0, "train/lr": self.lr}

    @property
    def lr(self) -> float:
        return self.schedule.rate(self.trainer.local.lr, self.round)

    def sample(self) -> Cohort:
        """This round's clients, less those without samples and the stragglers whose work would be dropped."""
        data = self.planner.data
        cohort = self.system.sample(data.clients, self.clients_per_round, self.seed, self.round)
        return cohort[data.sizes(cohort.clients) > 0]

    def exchange(
        self, cohort: Cohort, work: Callable[["Pack"], dict[str, Message]], with_state: bool = True
    ) -> dict[str, Any]:
        """Run `work` on each pack of the cohort, on some rank, and give every rank the combined messages.

        An empty cohort gives an empty dictionary. Work that doesn't use `pack.state` can spare it the journey.
        """
        group, sizes = self.group, self.planner.data.sizes(cohort.clients)
        shares = sizes / max(sizes.sum(), 1)
        packs, seconds = self.packer.cut(self.planner, cohort)
        key = randomness.key(self.seed, "batches", self.round, self._exchanges)
        self._exchanges += 1
        inbox = Inbox(self.trainer.loader.device)

        ranks = deal(seconds, group.size)
        records: Records = {}
        changes: Records = {}

        def run_own_packs() -> tuple[Any, list[tuple[np.ndarray, np.ndarray, int]], bool]:
            losses = []
            for places in (places for places, rank in zip(packs, ranks, strict=True) if rank == group.rank):
                pack = Pack(
                    self, cohort[places], key, PackState(cohort.clients[places], records) if with_state else None
                )
                with self.stopwatch.phase("train"):
                    messages = work(pack)
                try:
                    inbox.add(places, shares[places], messages)
                except BadMessage as error:
                    raise pack.diverged(error.args[0], f"what it sends for {error.args[1]}") from None
                if pack.losses is not None:
                    losses.append((places, pack.losses, pack.skipped_steps))
                changes.update(pack.state.changes() if with_state else {})
            return inbox.header, losses, bool(changes)

        with self.stopwatch.phase("aggregate"):
            if with_state and self.clients.in_use and packs:
                destinations = np.repeat(ranks, [len(places) for places in packs])
                records = self.clients.fetch(cohort.clients[np.concatenate(packs)], destinations)
            headers, losses, changed = zip(*group.together(run_own_packs), strict=True)
            if any(changed):
                self.clients.stage(changes)
            self._report([piece for pieces in losses for piece in pieces], sizes)
            return inbox.total(group, list(headers))

    def step(self, state: State, update: Weights) -> State:
        """The server step. Parameters go through the server optimiser; buffers are only averaged."""
        change, server = self.server.step(
            {name: update[name] for name in self.trainer.layout.parameters}, state["server"]
        )
        model = {name: moved(w, change.get(name, update[name])) for name, w in state["model"].items()}
        if (
            not torch.stack([end for name, c in change.items() if c.numel() for end in model[name].aminmax()])
            .isfinite()
            .all()
        ):
            raise Diverged(f"round {self.round}: the server step made the weights infinite; lower server.lr")
        return {**state, "model": model, "server": server}

    def train_centrally(self, module: nn.Module, local: Local, state: State, samples: int, loss: Loss) -> State:
        """`local.epochs` passes over pooled samples under DDP, from `state["model"]`. Returns the next state."""
        if module not in self._central:
            device = self.trainer.loader.device
            self._central[module] = CentralTrainer(module, local, self.trainer.precision, self.group, device)
        lr, name = self.schedule.rate(local.lr, self.round), "train" if module is self.trainer.module else "server"
        with self.stopwatch.phase("train"):
            for number in range(local.epochs):
                key = randomness.key(self.seed, "central", self.round, number)
                epoch = self._central[module].epoch(state, samples, loss, lr, key, f"round {self.round}")
                state = epoch.state
                self.metrics |= {f"{name}/loss": epoch.loss, "time/samples_per_second": epoch.samples_a_second}
                self._count_skipped(epoch.skipped_steps)
        return state

    def _count_skipped(self, steps: int) -> None:
        if self.trainer.precision.scaling == "dynamic":
            self.metrics["train/skipped_steps"] = (self.metrics.get("train/skipped_steps") or 0) + steps

    def _report(self, pieces: list[tuple[np.ndarray, np.ndarray, int]], sizes: np.ndarray) -> None:
        if not pieces:
            return
        losses = np.full(len(sizes), np.nan)
        for places, values, skipped in pieces:
            losses[places] = values
            self._count_skipped(skipped)
        self.metrics["train/clients"] = len(sizes)
        if (stepped := ~np.isnan(losses)).any():
            self.metrics["train/loss"] = float(np.average(losses[stepped], weights=sizes[stepped]))


class Pack:
    """Some of a cohort's clients. Tensors about them lead with a client axis."""

    def __init__(self, fed: Federation, cohort: Cohort, key: int, state: PackState | None) -> None:
        self.clients = cohort.clients
        if state is not None:
            self.state = state
            """Kept across rounds, and checkpointed."""
        self.losses: np.ndarray | None = None
        """Each client's mean loss in its latest local training; NaN if it took no step."""
        self.skipped_steps = 0
        self._fed, self._cohort, self._key = fed, cohort, key

    def fit(self, weights: Weights, proximal: float = 0.0) -> Weights:
        """Each client's weights after local training from `weights`, on its loss + proximal / 2 * |w - weights|^2."""
        fed = self._fed
        plan = fed.planner.plan(self._cohort, self._key)
        self._key = (self._key + 1) % 2**64  # Another fit draws other batches.
        scales = self._scales()
        outcome = fed.trainer.fit(weights, plan, Lesson(fed.lr, proximal, scales))
        if not (sound := np.isfinite(outcome.losses) | ~outcome.taken).all():
            raise self.diverged(int(plan.member[sound.argmin()]), "its loss")
        if scales and scales.dynamic:
            if (exhausted := scales.value.cpu() < SMALLEST).any():
                raise self.diverged(int(exhausted.int().argmax()), "its gradient, at any loss scale,")
            self.state.set(LOSS_SCALE, scales.tensors())
        self.losses = plan.mean_by_member(outcome.losses)
        self.skipped_steps += int((~outcome.taken).sum())
        return outcome.weights

    def _scales(self) -> Scales | None:
        trainer = self._fed.trainer
        if (scaling := trainer.precision.scaling) is None:
            return None
        first = Scales.first(scaling, trainer.loader.device)
        if scaling == "dynamic":
            return Scales(**self.state.get(LOSS_SCALE, first), dynamic=True)
        return Scales(**{name: tensor.expand(len(self.clients)) for name, tensor in first.items()}, dynamic=False)

    def update(self, weights: Weights, proximal: float = 0.0) -> Weights:
        """What `fit` changes: each client's trained weights minus `weights`."""
        return self._fed.trainer.layout.difference(self.fit(weights, proximal), weights)

    def diverged(self, member: int, what: str) -> Diverged:
        name = self._fed.planner.data.names[self.clients[member]]
        static = isinstance(self._fed.trainer.precision.scaling, float)
        return Diverged(
            f"round {self._fed.round}: client {name} diverged: {what} is not finite. "
            f"Try {'precision.loss_scale=dynamic, ' * static}a lower local.lr, local.clip or data.normalize=true"
        )
