"""One exchange: a cohort is cut into packs, each rank works on its own, and all get the combined messages."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from simulator.errors import ConfigError, RunError, is_out_of_memory
from simulator.federation.client_state import Neighbours, PackState, Records
from simulator.federation.ledger import Ledger
from simulator.federation.messages import Message, MessageReducer, Update
from simulator.federation.pack import Pack
from simulator.federation.packing import Packer, deal
from simulator.federation.pipeline import UPDATE, UpdateReducer
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.stats import PackStats
from simulator.federation.traffic import Traffic
from simulator.models.narrowing import corner
from simulator.population.cohort import Cohort
from simulator.runtime.transfers import Readback, to_device

Work = Callable[..., dict[str, Message]]
"""Takes a pack. Where clients take turns, it takes one for each turn, and speaks for the clusters."""


@dataclass
class Exchange:
    """Every rank makes one, and runs it once. Without a `reducer` it is a survey, in which no client is changed."""

    resources: Resources
    info: RoundInfo
    turns: list[Cohort]
    """The cohort; or where clusters work together, their first members, their second, and so on."""
    weights: np.ndarray
    """How much each client or cluster counts in a mean."""
    key: int
    reducer: UpdateReducer | None = None
    with_state: bool = True
    """Otherwise each pack's state is blank."""
    neighbours: Sequence[np.ndarray] | None = None
    """For each client, those whose state it may read."""
    widths: np.ndarray | None = None
    """Of each client's model."""
    at_width: Mapping[float, Resources] = field(default_factory=dict)
    make_pack: Callable[..., Pack] = Pack

    def __post_init__(self) -> None:
        device, whole = self.resources.device, None if self.widths is None else self.resources.trainer.layout.shapes
        self._shares, self._readback = (self.weights / max(self.weights.sum(), 1)).astype(np.float32), Readback(device)
        self._messages = MessageReducer(
            device, self._readback, whole, self.info.constant, self.resources.trainer.has_kernels
        )
        self._stats: list[PackStats] = []
        self._records: Records = {}
        self._changes: Records = {}
        self._held: list[tuple[list[Pack], dict[str, Message]]] = []
        """The packs that have worked, while attackers wait to see all updates."""

    def run(self, work: Work, packer: Packer) -> tuple[dict[str, Any], list[PackStats]]:
        """The combined messages, and every pack's stats."""
        resources, group, reducer = self.resources, self.resources.group, self.reducer
        (packs, seconds), route = self._cut(packer), resources.trainer.route
        ranks = deal(seconds, group.size)
        if self.with_state and resources.clients.in_use and packs:
            read = [self._read_by(places) for places in packs]
            self._records = resources.clients.fetch(np.concatenate(read), np.repeat(ranks, list(map(len, read))))

        def run_own_packs(task: Callable[[np.ndarray], None]) -> tuple[Any, ...]:
            for places in (places for places, rank in zip(packs, ranks, strict=True) if rank == group.rank):
                route.is_audit_due = places is packs[0] and self.info.number.bit_count() == 1
                try:
                    task(places)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    raise _too_wide(len(places), resources.device) from None
            self._readback.wait()
            return self._messages.header, self._stats, bool(self._changes), reducer and reducer.names, route.news

        results = group.together(lambda: run_own_packs(functools.partial(self._run_pack, work)))
        if reducer and reducer.waits:
            reducer.forge([names for _, _, _, names, _ in results])
            results = group.together(lambda: run_own_packs(lambda places: self._send(places, *self._held.pop(0))))
        headers, stats, changed, names, news = zip(*results, strict=True)
        resources.hear(news, counts_steps=reducer is not None)
        out = self._messages.total(group, list(headers))
        if any(changed):
            resources.clients.stage(self._changes)
        return reducer.finish(out, list(names)) if reducer else out, [each for own in stats for each in own]

    def _cut(self, packer: Packer) -> tuple[list[np.ndarray], list[float]]:
        """A pack's clients have models of one width."""
        if self.widths is None:
            return packer.cut(self.resources.planner, self.turns)
        alike = [np.flatnonzero(self.widths == width) for width in np.unique(self.widths)]
        cuts = [(places, *packer.cut(self.resources.planner, self._at(places))) for places in alike]
        return [places[pack] for places, packs, _ in cuts for pack in packs], [s for *_, own in cuts for s in own]

    def _at(self, places: np.ndarray) -> list[Cohort]:
        return [turn[places] for turn in self.turns]

    def _read_by(self, places: np.ndarray) -> np.ndarray:
        """The clients whose state a pack needs."""
        own = np.concatenate([turn.clients[places] for turn in self.turns])
        return own if self.neighbours is None else np.unique(np.concatenate([own, *self._neighbours_of(places)]))

    def _neighbours_of(self, places: np.ndarray) -> list[np.ndarray]:
        return [self.neighbours[place] for place in places] if self.neighbours is not None else []

    def _run_pack(self, work: Work, places: np.ndarray) -> None:
        width = 1.0 if self.widths is None else float(self.widths[places[0]])
        resources = self.at_width.get(width, self.resources)
        received: dict[int, Any] = {}
        turns = []
        for turn in self._at(places):
            traffic = Traffic(Ledger(turn.clients), self.info, received)
            if self.neighbours is None:
                state = PackState(turn.clients, self._records)
            else:  # Later packs may read these records too.
                neighbours = Neighbours(self._neighbours_of(places), self._records, traffic.count, self.info.constant)
                state = PackState(turn.clients, dict(self._records), neighbours)
            turns.append(
                self.make_pack(resources, self.info, turn, places, self.key, traffic, state, self._readback, width)
            )
        with resources.stopwatch.phase("train"):
            messages = work(*turns)
        if not isinstance(messages, dict):
            raise ConfigError(f"the algorithm's work must return a dictionary, not a {type(messages).__name__}")
        if bare := [key for key, message in messages.items() if not isinstance(message, Message)]:
            raise ConfigError(
                f"the algorithm's work returns {bare[0]!r} unmarked. Wrap it in Update, Mean, Sum or Gather"
            )
        if self.info.is_first_exchange and isinstance(update := messages.get(UPDATE), Update):
            _receive_what_is_updated(turns[0], update)
        received.clear()
        if self.reducer and self.reducer.waits:
            self._held.append((turns, self.reducer.hold(turns[-1], messages)))
        else:
            self._send(places, turns, messages)

    def _send(self, places: np.ndarray, turns: list[Pack], messages: dict[str, Message]) -> None:
        shares = to_device(self._shares[places], self.resources.device)
        if self.reducer:
            shares, messages = self.reducer.take(turns[-1], shares, messages)
        turns[-1].count(up=self._messages.add(places, shares, messages, turns[-1].diverged))
        for pack in turns if self.reducer else ():
            pack.state.save(self._readback, self._changes)
        self._readback.later(functools.partial(self._add_stats, places, turns))

    def _add_stats(self, places: np.ndarray, turns: list[Pack]) -> None:
        resources, seconds = self.resources, np.zeros(len(places))
        for pack in turns if self.reducer else ():
            seconds += pack.ledger.seconds(resources.planner, resources.sampler.clock, pack.cohort, self.info.now)
        stats = PackStats(
            [(places * len(turns) + turn, pack.losses) for turn, pack in enumerate(turns) if pack.losses is not None],
            sum(pack.taken_steps for pack in turns),
            sum(pack.skipped_steps for pack in turns),
            set().union(*(pack.events for pack in turns)),
            sum(pack.traffic.up for pack in turns),
            sum(pack.traffic.down for pack in turns),
            float(seconds.max()),
            [pack.ledger for pack in turns if self.reducer],
        )
        self._stats.append(stats)


def _receive_what_is_updated(pack: Pack, update: Update) -> None:
    """Clients that send a change to global weights have received those, however they came by their own start."""
    if isinstance(update.value, dict) and not pack.traffic.is_declared:
        model, shapes = pack.info.model, pack.resources.trainer.layout.shapes
        if names := (update.value.keys() & model.keys() & shapes.keys()) - pack.traffic.names:
            pack.traffic.receive({name: corner(model[name], shapes[name]) for name in names})


def _too_wide(clients: int, device: torch.device) -> RunError:
    if clients == 1:
        return RunError(f"{device} ran out of memory for one client. Lower local.batch_size or the model's size")
    return RunError(f"{device} ran out of memory for a pack of {clients} clients. Try pack_size={clients // 2}")
