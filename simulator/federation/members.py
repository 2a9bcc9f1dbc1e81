"""A pack's clients: who they are, what they keep, and the bytes that they send and receive."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.engine.weights import Weights
from simulator.errors import Diverged
from simulator.federation.client_state import PackState
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.stats import Event
from simulator.federation.traffic import Traffic
from simulator.population.cohort import Cohort
from simulator.runtime.transfers import Readback


class Members:
    def __init__(
        self,
        resources: Resources,
        info: RoundInfo,
        cohort: Cohort,
        places: np.ndarray,
        key: int,
        traffic: Traffic,
        state: PackState,
        readback: Readback,
        width: float = 1.0,
    ) -> None:
        self.clients, self.sizes = cohort.clients, resources.data.sizes(cohort.clients)
        self.places = places
        """Where they stand in the cohort, and so in whatever is gathered from it."""
        self.state = state
        """Kept across rounds, and checkpointed."""
        self.width = width
        """Of their model, as a share of the whole's."""
        self.readback = readback
        """The exchange's one wait for the device."""
        self.losses: np.ndarray | None = None
        """After that wait: each client's mean loss in its latest reported `fit`; NaN if it took no step."""
        self._steps = np.zeros(len(places), int)
        self.samples = np.zeros(len(places), int)
        """What each client has trained on in all its fits."""
        self.traffic, self.ledger = traffic, traffic.ledger
        self.events: set[Event] = set()
        self.taken_steps = self.skipped_steps = 0
        """Totals over all its clients and fits."""
        self.resources, self.info, self.cohort, self._key = resources, info, cohort, key

    @property
    def parameters(self) -> list[str]:
        """The names of the trainable weights. The others are buffers."""
        return self.resources.trainer.layout.parameters

    @property
    def lr(self) -> float:
        """The round's local learning rate."""
        return self.info.lr

    @property
    def rows(self) -> list[np.ndarray]:
        """The training rows that each client holds now, as `batch.rows` numbers them."""
        return [own.copy() for own in self.resources.splits.rows_of_each("train", self.clients)]

    def generators(self, purpose: str) -> list[np.random.Generator]:
        """One for each client, which depends on the run's seed, the round, the client and `purpose` alone."""
        seed, number = self.resources.seed, self.info.number
        return [randomness.generator(seed, f"clients' {purpose}", number, k) for k in self.clients.tolist()]

    def count(self, up: int | np.ndarray = 0, down: int | np.ndarray = 0) -> None:
        """Bytes that the pack's clients send or receive, besides their messages and what they `receive`.

        An array has each client's, and a number their total.
        """
        self.traffic.count(up, down)
        self.traffic.is_declared |= bool(np.any(down))

    def receive(self, value: Any, counted: bool = True) -> None:
        """Count tensors as sent to each of the clients, once. If not `counted`, the clients have them already.

        The weights without a client axis that `fit` and `apply` are given, and a fit's `extras`, are received so.
        """
        self.traffic.receive(value, counted)
        self.traffic.is_declared = True

    def choose(self, models: Sequence[Weights], choices: np.ndarray | Tensor) -> Weights:
        """For each client, the model that `choices` [K] picks. It receives that one."""
        numbers = np.array(choices.tolist())
        for number in np.unique(numbers).tolist():
            self.traffic.receive(models[number], by=numbers == number)
        return {name: torch.stack([models[number][name] for number in numbers.tolist()]) for name in models[0]}

    def expand(self, weights: Weights) -> Weights:
        """Views with a client axis, of weights that may or may not have one."""
        shapes = self.resources.trainer.layout.shapes
        return {name: tensor.expand(len(self.clients), *shapes[name]) for name, tensor in weights.items()}

    def diverged(self, member: int, what: str) -> Diverged:
        advice = "precision.loss_scale=dynamic, " if isinstance(self.resources.trainer.precision.scaling, float) else ""
        return Diverged(
            f"round {self.info.number}: client {self.resources.data.names[self.clients[member]]} diverged: "
            f"{what} is not finite. "
            f"Try {advice}a lower local.lr or local.clip{self.resources.trainer.task.advice}"
        )

    def difference(self, trained: Weights, start: Weights) -> Weights:
        """Like `minus`, but faster, since it uses up `trained`."""
        return self.resources.trainer.layout.difference(trained, start)

    def _own(self, weights: Weights, member: int) -> Weights:
        stacks = self.resources.trainer.layout.expanded(weights, len(self.clients))
        return {name: stack[member] for name, stack in stacks.items()}

    def _receive(self, *given: Weights) -> None:
        shapes = self.resources.trainer.layout.shapes
        self.traffic.receive([{name: w for name, w in each.items() if w.shape == shapes[name]} for each in given])
