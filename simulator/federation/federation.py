"""What an algorithm sees: the federation, with one verb for communication."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from simulator import randomness
from simulator.components.privacy import ClientLevel
from simulator.data.federated import FederatedData
from simulator.engine.local import LocalConfig
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, Diverged, require
from simulator.federation import surveys
from simulator.federation.central import Central
from simulator.federation.exchange import Exchange, Work
from simulator.federation.messages import Gather, Message
from simulator.federation.pack import Pack
from simulator.federation.rounds import Rounds, Widths
from simulator.federation.server_step import State, server_step, with_frozen_moved
from simulator.federation.stats import WatchedResult
from simulator.federation.workload import Asking, Workload
from simulator.models.narrowing import corner
from simulator.population.cohort import Cohort
from simulator.population.flights import Arrivals, Flight, run_until
from simulator.population.selection import Selection
from simulator.runtime.sums import peaks_of
from simulator.runtime.transfers import to_device
from simulator.tasks.task import TaskChoice


@dataclass
class Federation(Rounds):
    """The `fed` of a round, which draws clients and exchanges messages with them. All ranks make the same calls."""

    central: Central = field(init=False)
    """If the algorithm trains a model on the server."""

    @property
    def parameters(self) -> list[str]:
        """The names of the trainable weights. The others are buffers."""
        return self.trainer.layout.parameters

    @property
    def task(self) -> TaskChoice:
        return self.trainer.task

    @property
    def local(self) -> LocalConfig:
        return self.trainer.local

    def zeros(self) -> Weights:
        """For the parameters."""
        return self.trainer.layout.zeros(self.device)

    def speeds(self, clients: np.ndarray) -> np.ndarray:
        """The samples that each can train on in a simulated second."""
        return self.sampler.clock.trait("speed", clients, self.now)

    @functools.cached_property
    def all_clients(self) -> np.ndarray:
        """The numbers of those that may train and have samples, in ascending order."""
        return self.data.trainers

    def hold(self, data: FederatedData) -> None:
        """From now on, the clients hold this view of the run's data."""
        self.planner, self.splits = replace(self.planner, data=data), self.splits.of(data)
        for cached in ("all_clients", "_whole_weight"):
            vars(self).pop(cached, None)

    def online(self) -> np.ndarray:
        """Those of `all_clients` that can be asked now."""
        return self.all_clients[self.sampler.clock.online(self.all_clients, self.now)]

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return self.data.sizes(np.asarray(clients))

    def bytes_of(self, weights: Weights) -> int:
        """What it takes to send them. A buffer that has never changed takes nothing."""
        return sum(tensor.nbytes for name, tensor in weights.items() if name not in self.constant)

    def generator(self, purpose: str) -> np.random.Generator:
        """It depends on the run's seed, the round and `purpose` alone."""
        return randomness.generator(self.seed, f"algorithm's {purpose}", self.round)

    def sample(self, workload: Workload | None = None, *, clients: Any = None, turn: int = 0) -> Cohort:
        """This round's clients, less those without samples and those whose work would not reach the server in time.

        With `clients`, those are asked in place of a draw. Each `turn` of a round is drawn anew.
        """
        stats, workload = self.stats, workload or Workload()
        if clients is not None:
            self._refuse_under_privacy("chooses its clients, and the accountant assumes that they join by chance")
            clients = self.sampler.checked(clients, "fed.sample(clients=)")
        elif self.selection:
            clients = self._selected(self.selection)
        elif isinstance(privacy := self.pipeline.privacy, ClientLevel):
            places = privacy.chosen(self.components["privacy"], self.sampler.generator(self.round, turn).spawn(1)[0])
            clients = None if places is None else self.sampler.data.among_seen(places)
        forecast = self.forecast(workload, self._rehearsed(len(stats.askings)))
        draw = functools.partial(self.sampler.draw, self.round, self.now, forecast, clients, turn)
        # Waiting for a client to come online heeds signals, on which the ranks must agree.
        cohort, asked, self.now, end = self.group.alike(draw) if self.sampler.clock.has_absences else draw()
        stats.is_timed = not (self.pipeline.is_private and self.sampler.system.deadline)
        stats.earliest_end = end + stats.seconds * stats.is_timed  # A deadline runs from the end of any poll.
        cohort = asked if self.is_rehearsal else cohort
        silent = np.setdiff1d(asked.clients, cohort.clients) if len(asked) > len(cohort) else cohort.clients[:0]
        stats.askings.append(Asking(workload, cohort, silent))
        return cohort

    def arrivals(self, flights: list[Flight], count: int) -> Arrivals:
        """In place of `sample`, for an asynchronous method: move the clock on until `count` clients have reported."""
        forecast = self.forecast(Workload())
        arrivals = self.group.alike(lambda: run_until(self.sampler, flights, count, self.round, self.now, forecast))
        self.now, self.stats.is_timed = arrivals.now, False
        self.metrics["bytes/down"] += arrivals.dispatched * Workload().download(self.trainer.layout, self.constant)
        return arrivals

    def exchange(
        self,
        cohort: Cohort | Sequence[Cohort],
        work: Work,
        evenly: bool = False,
        *,
        neighbours: Sequence[Any] | None = None,
        widths: Widths | None = None,
    ) -> dict[str, Any]:
        """Run `work` on each pack of the cohort, on some rank, and give every rank the combined messages.

        An empty cohort gives an empty dictionary, or under privacy an update of noise. `evenly` weighs all alike.
        `neighbours` lists, for each of the cohort, the clients whose state it may read.
        Several cohorts of one length form clusters, whose members take turns: `work` gets a pack of each.
        """
        stats, turns = self.stats, [cohort] if isinstance(cohort, Cohort) else list(cohort)
        require(len({*map(len, turns)}) == 1, "fed.exchange: cohort", "[...]", "one, or several of the same length")
        cohort = turns[0]
        if stats.exchanges:
            self._refuse_under_privacy("has a second exchange in a round, and one is accounted for")
        if neighbours is not None:
            require(
                len(neighbours) == len(cohort), "fed.exchange: neighbours", "[...]", "a list for each of the cohort"
            )
            neighbours = [self.sampler.checked(own, "fed.exchange(neighbours=)") for own in neighbours]
        key = randomness.key(self._batch_seed, "batches", self.round, stats.exchanges)
        stats.exchanges += 1
        weights = np.ones(len(cohort)) if evenly else self._weights(*turns)
        done, how = stats.askings[-1].exchanges if stats.askings else None, self.at_widths(cohort, widths)
        combined = self._counted(turns, work, weights, key, done, neighbours=neighbours, **how)
        if not evenly and not (self.selection and self.selection.evenly):
            stats.events.add("weighting")
        return combined if self.pipeline.is_plain else WatchedResult(combined, stats.events)

    def poll(self, clients: Any, work: Work) -> dict[str, Any]:
        """An exchange before the cohort is drawn. The clients receive the global model, and need it no second time."""
        self._refuse_under_privacy("polls clients, whose answers would get no noise")
        cohort = Cohort.without_stragglers(self.sampler.checked(clients, "fed.poll"))

        def receiving(pack: Pack) -> dict[str, Message]:
            pack.receive(self.model)
            return work(pack)

        combined = self._counted([cohort], receiving, self.sizes(cohort.clients), self._next_key("poll"))
        self.stats.polled = np.union1d(self.stats.polled, cohort.clients)
        return combined

    def survey_all(self, work: Work, widths: Widths | None = None) -> dict[str, Any]:
        """Run `work`, which returns messages marked `Sum` or `Gather`, on `all_clients`."""
        return surveys.survey_all(self, work, widths)

    def on_server(
        self, work: Callable[[Pack], Weights], local: Mapping[str, Any] | None = None, width: float = 1.0
    ) -> Weights:
        """Run `work` on a pack whose one client holds the server's samples. It gives tensors without the client axis.

        The pack trains as the clients do or, with `local`, by these `local.*` keys over their defaults.
        """
        self.stats.events.add("server data")
        resources, one = self.variants.of_server(self, width, local), Cohort.without_stragglers(np.zeros(1, int))
        exchange = Exchange(resources, self.info, [one], np.ones(1), self._next_key("server"), with_state=False)
        out, _ = exchange.run(lambda pack: {"": Gather(work(pack), counted=False)}, self.packer)
        return {name: to_device(stack[0], self.device) for name, stack in out[""].items()}

    def server_update(self, weights: Weights, steps: int | None = None) -> Weights:
        """What local training on the server's samples changes."""
        return self.on_server(lambda pack: pack.difference(pack.fit(weights, steps=steps), weights))

    def narrow(self, weights: Weights, width: float) -> Weights:
        """Of the whole model's weights, views of those that a model of this width holds."""
        shapes = self.variants.at_width(self, width).trainer.layout.shapes
        return weights if width == 1 else {name: corner(tensor, shapes[name]) for name, tensor in weights.items()}

    def new_model(self, number: int) -> Weights:
        """Freshly initialised weights, which depend on the run's seed and `number` alone."""
        return self.variants.new_weights(self, number)

    def shares(self, cohort: Cohort) -> np.ndarray:
        """How much each of a cohort weighs in a mean."""
        weights = self._weights(cohort)
        return weights / max(weights.sum(), 1)

    def share(self, cohort: Cohort) -> float:
        """How much of all clients that train a cohort is, as a mean weighs them."""
        return float(self._weights(cohort).sum() / self._whole_weight)

    def step(self, state: State, update: Weights, key: str = "model") -> State:
        """The next state, after the server's step on the weights under `key`, which have an optimiser of their own."""
        self.stats.events.add("server step")
        state = server_step(self.server, self.trainer.layout, state, update, key)
        if changed := [state[key][name] for name in self.parameters if name in update]:
            self.checks.later(self._check_step, peaks_of(changed))
        return state

    def add_to_frozen(self, state: State, changes: Weights) -> State:
        """The next state, in which some of the model's frozen parameters have moved."""
        require(self.trainer.precision.name != "apex", "precision", "apex", "another, as frozen weights are to change")
        return with_frozen_moved(self.trainer.module, state, changes)

    def _selected(self, selection: Selection) -> np.ndarray:
        self.stats.events.add("selection")
        if self.sampler.clock.has_absences:
            wait = functools.partial(self.sampler.wait_for, self.sampler.generator(self.round), 1, self.now, ())
            _, self.now = self.group.alike(wait)
        count = min(self.sampler.asked, len(online := self.online()))
        clients = self.sampler.checked(selection.select(self, count, self.components["selection"]), "selection")
        if len(clients) > count or not np.isin(clients, online).all():
            raise ConfigError(f"selection: select must return at most {count} clients, all among fed.online()").by_all()
        return clients

    def _check_step(self, peaks: torch.Tensor) -> None:
        if not peaks.isfinite().all():
            raise Diverged(f"round {self.round}: the server step made the weights infinite; lower server.lr")

    def _weights(self, *turns: Cohort) -> np.ndarray:
        sizes = np.sum([self.data.sizes(turn.clients) for turn in turns], 0)
        by_samples = self.pipeline.aggregator.by_samples and not (self.selection and self.selection.evenly)
        return sizes if by_samples else np.minimum(sizes, 1)

    @functools.cached_property
    def _whole_weight(self) -> int:
        return int(self._weights(Cohort.without_stragglers(self.all_clients)).sum())
