"""What an algorithm sees: the federation, with one verb for communication."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from simulator import randomness
from simulator.aggregation.dp_sgd import DpSgd
from simulator.aggregation.privacy import Gaussian
from simulator.aggregation.server import Server
from simulator.engine.central import CentralTrainer
from simulator.engine.meter import Meter
from simulator.engine.route import LeftRoute, News
from simulator.engine.schedules import Schedule
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, Diverged, require
from simulator.federation.asking import Asking, forecast_of
from simulator.federation.exchange import Exchange, Work
from simulator.federation.messages import Gather, Mean, Message
from simulator.federation.pack import Pack
from simulator.federation.packing import ENOUGH_PACKS, Packer
from simulator.federation.pipeline import UpdatePipeline, UpdateReducer
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.server_step import State, server_step, with_frozen_moved
from simulator.federation.stats import CLOCK, RoundStats, WatchedResult
from simulator.federation.variants import Variants
from simulator.federation.workload import Workload
from simulator.models.narrowing import corner
from simulator.population.cohort import Cohort
from simulator.population.sampling import Forecast
from simulator.population.selection import Selection
from simulator.runtime.sums import peaks_of
from simulator.runtime.transfers import Readback, to_device

T = TypeVar("T")
Widths = Callable[[np.ndarray], Any]
"""Of some clients' numbers: the width of each one's model, as a share of the whole's."""


@dataclass
class Federation(Resources):
    """The `fed` of a round, which draws clients and exchanges messages with them. All ranks make the same calls."""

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
    central_trainers: dict[nn.Module, CentralTrainer] = field(default_factory=dict)
    stats: RoundStats = field(default_factory=lambda: RoundStats({}))
    constant: frozenset[str] = frozenset()
    """The buffers that have never changed, so that nobody sends them."""
    is_rehearsal: bool = False
    """Whether all who are asked report, for `attempts.py` to learn what they take."""
    rehearsed: list[Asking] = field(default_factory=list)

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
        if isinstance(privacy, Gaussian):
            self.metrics["privacy/epsilon"] = privacy.spent(self.round)
        if isinstance(privacy, DpSgd):
            kept = self.components["privacy"].state
            kept["epsilon"] = epsilon = privacy.largest_epsilon(stats.private_steps, kept.get("epsilon", 0.0))
            self.metrics["privacy/sample_epsilon"] = epsilon if math.isfinite(epsilon) else None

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

    @functools.cached_property
    def all_clients(self) -> np.ndarray:
        """The numbers of those that may train and have samples, in ascending order."""
        return self.data.trainers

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

    def exchange(
        self,
        cohort: Cohort,
        work: Work,
        evenly: bool = False,
        *,
        neighbours: Sequence[Any] | None = None,
        widths: Widths | None = None,
    ) -> dict[str, Any]:
        """Run `work` on each pack of the cohort, on some rank, and give every rank the combined messages.

        An empty cohort gives an empty dictionary, or under privacy an update of noise. `evenly` weighs all alike.
        `neighbours` lists, for each of the cohort, the clients whose state it may read.
        """
        stats = self.stats
        if stats.exchanges:
            self._refuse_under_privacy("has a second exchange in a round, and one is accounted for")
        if neighbours is not None:
            require(
                len(neighbours) == len(cohort), "fed.exchange: neighbours", "[...]", "a list for each of the cohort"
            )
            neighbours = [self.sampler.checked(own, "fed.exchange(neighbours=)") for own in neighbours]
        key = randomness.key(self._batch_seed, "batches", self.round, stats.exchanges)
        stats.exchanges += 1
        weights = np.ones(len(cohort)) if evenly else self._weights(cohort)
        done, how = stats.askings[-1].exchanges if stats.askings else None, self._at_widths(cohort, widths)
        combined = self._counted(cohort, work, weights, key, done, neighbours=neighbours, **how)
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

        combined = self._counted(cohort, receiving, self.sizes(cohort.clients), self._next_key("poll"))
        self.stats.polled = np.union1d(self.stats.polled, cohort.clients)
        return combined

    def survey(
        self,
        cohort: Cohort,
        work: Work,
        with_state: bool = True,
        packer: Packer | None = None,
        widths: Widths | None = None,
    ) -> dict[str, Any]:
        """An exchange that only the experimenter makes: it changes no client's state, and counts in no metric.

        Work that doesn't use `pack.state` can spare it the journey.
        """
        key, sizes = randomness.key(self.seed, "survey", self.round), self.data.sizes(cohort.clients)
        exchange = Exchange(self, self._info, cohort, sizes, key, None, with_state, **self._at_widths(cohort, widths))
        return exchange.run(work, packer or self.packer)[0]

    def survey_in_chunks(
        self, clients: np.ndarray, work: Work, trains: bool = False, widths: Widths | None = None
    ) -> Iterator[dict[str, Any]]:
        """Survey any number of clients, with about as much of their state in memory at a time as a round has."""
        packer = self.packer if trains or not self.trainer.stacks_passes else self.packer.for_scoring(len(clients))
        is_wider = packer.size > self.packer.size
        size = max(self.sampler.clients_per_round, 16, ENOUGH_PACKS * packer.size if is_wider else 0)
        for start in range(0, len(clients), size):
            yield self.survey(Cohort.without_stragglers(clients[start : start + size]), work, True, packer, widths)

    def survey_all(self, work: Work, widths: Widths | None = None) -> dict[str, Any]:
        """A survey of `all_clients`, whose `work` returns messages marked `Sum` or `Gather`."""
        kinds: dict[str, bool] = {}

        def checking(pack: Pack) -> dict[str, Message]:
            messages = work(pack)
            for key, message in messages.items() if isinstance(messages, dict) else ():
                require(not isinstance(message, Mean), "fed.survey_all: message", key, "a Sum or a Gather, not a Mean")
                kinds[key] = isinstance(message, Gather)
            return messages

        total: dict[str, Any] = {}
        for out in self.survey_in_chunks(self.all_clients, checking, True, widths):
            gathers = {key for own in self.group.gather(kinds) for key, is_gather in own.items() if is_gather}
            for key, value in out.items():
                join = (lambda *two: torch.cat(two)) if key in gathers else torch.add
                total[key] = tree_map(join, total[key], value) if key in total else value
        return total

    def on_server(
        self, work: Callable[[Pack], Weights], local: Mapping[str, Any] | None = None, width: float = 1.0
    ) -> Weights:
        """Run `work` on a pack whose one client holds the server's samples. It gives tensors without the client axis.

        The pack trains as the clients do or, with `local`, by these `local.*` keys over their defaults.
        """
        self.stats.events.add("server data")
        resources, one = self.variants.of_server(self, width, local), Cohort.without_stragglers(np.zeros(1, int))
        exchange = Exchange(resources, self._info, one, np.ones(1), self._next_key("server"), with_state=False)
        out, _ = exchange.run(lambda pack: {"": Gather(work(pack), counted=False)}, self.packer)
        return {name: to_device(stack[0], self.device) for name, stack in out[""].items()}

    def server_update(self, weights: Weights, steps: int | None = None) -> Weights:
        """What local training on the server's samples changes."""
        layout = self.trainer.layout
        return self.on_server(lambda pack: layout.difference(pack.fit(weights, steps=steps), weights))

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
        if changed := [state[key][name] for name in self.trainer.layout.parameters if name in update]:
            self.checks.later(self._check_step, peaks_of(changed))
        return state

    def add_to_frozen(self, state: State, changes: Weights) -> State:
        """The next state, in which some of the model's frozen parameters have moved."""
        require(self.trainer.precision.name != "apex", "precision", "apex", "another, as frozen weights are to change")
        return with_frozen_moved(self.trainer.module, state, changes)

    @property
    def _info(self) -> RoundInfo:
        return RoundInfo(self.round, self.lr, self.now, self.model, self.stats.polled)

    @functools.cached_property
    def _meter(self) -> Meter:
        return Meter(self.trainer)

    def _rehearsed(self, number: int) -> Asking | None:
        return self.rehearsed[number] if number < len(self.rehearsed) else None

    def _counted(
        self, cohort: Cohort, work: Work, weights: np.ndarray, key: int, done: list[Any] | None = None, **how: Any
    ) -> dict[str, Any]:
        """Its ledgers join those of the exchanges that a drawn cohort has `done`."""
        stats, reducer = self.stats, UpdateReducer(self, self.round, self.pipeline, cohort, self.stats.workload)
        dp_sgd = privacy if isinstance(privacy := self.pipeline.privacy, DpSgd) else None
        info = self._info._replace(
            dp_sgd=dp_sgd, meter=self._meter, constant=self.constant, is_first_exchange=done == []
        )
        with self.stopwatch.phase("aggregate"):
            combined, packs = Exchange(self, info, cohort, weights, key, reducer, **how).run(work, self.packer)
            stats.add(packs, cohort.clients.ravel(), self.data.sizes(cohort.clients.ravel()))
        if done is not None:
            done.append([ledger for pack in packs for ledger in pack.ledgers])
        stats.has_update |= reducer.names is not None
        return combined

    def _at_widths(self, cohort: Cohort, widths: Widths | None) -> dict[str, Any]:
        if widths is None:
            return {}
        found = np.asarray(widths(cohort.clients), float)
        require(found.shape == (len(cohort),), "widths", "...", "a function that gives a width for each client")
        at_width = {width: self.variants.at_width(self, width) for width in np.unique(found).tolist()}
        return {"widths": found, "at_width": at_width} if at_width.keys() - {1} else {}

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

    def _check_step(self, peaks: torch.Tensor) -> None:
        if not peaks.isfinite().all():
            raise Diverged(f"round {self.round}: the server step made the weights infinite; lower server.lr")

    def _weights(self, cohort: Cohort) -> np.ndarray:
        sizes = self.data.sizes(cohort.units).sum(1)
        by_samples = self.pipeline.aggregator.by_samples and not (self.selection and self.selection.evenly)
        return sizes if by_samples else np.minimum(sizes, 1)

    @functools.cached_property
    def _whole_weight(self) -> int:
        return int(self._weights(Cohort.without_stragglers(self.all_clients)).sum())

    def forecast(self, workload: Workload, known: Asking | None = None) -> Forecast:
        how = self.trainer.layout, self.constant, self.pipeline.compression, isinstance(self.pipeline.privacy, DpSgd)
        return forecast_of(self, lambda clients: workload.ledger(clients, *how), known)
