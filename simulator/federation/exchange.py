"""One exchange: a cohort is cut into packs, each rank works on its own, and all get the combined messages."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from simulator.errors import ConfigError, RunError, is_out_of_memory
from simulator.federation.client_state import PackState, Records
from simulator.federation.messages import Message, MessageReducer
from simulator.federation.pack import Pack
from simulator.federation.packing import Packer, deal
from simulator.federation.pipeline import UpdateReducer
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.stats import PackStats
from simulator.population.cohort import Cohort
from simulator.runtime.transfers import Readback, to_device

Work = Callable[..., dict[str, Message]]
"""Takes a pack. For a cohort of clusters, it takes one for each place in a cluster, and speaks for the clusters."""


class Exchange:
    """Every rank makes one, and runs it once. Without a `reducer` it is a survey, in which no client is changed."""

    def __init__(
        self,
        resources: Resources,
        info: RoundInfo,
        cohort: Cohort,
        weights: np.ndarray,
        key: int,
        reducer: UpdateReducer | None,
        with_state: bool,
    ) -> None:
        """`weights` say how much each client or cluster counts in a mean."""
        self._resources, self._cohort, self._key, self._updates, self._with_state = (
            resources,
            cohort,
            key,
            reducer,
            with_state,
        )
        self._shares, self._readback = (weights / max(weights.sum(), 1)).astype(np.float32), Readback(resources.device)
        self._messages = MessageReducer(resources.device, self._readback)
        self._stats: list[PackStats] = []
        self._info = info
        self._records: Records = {}
        self._changes: Records = {}
        self._held: list[tuple[list[Pack], dict[str, Message]]] = []
        """The packs that have worked, while attackers wait to see all updates."""

    def run(self, work: Work, packer: Packer) -> tuple[dict[str, Any], list[PackStats]]:
        """The combined messages, and every pack's stats."""
        resources, cohort, group, reducer = self._resources, self._cohort, self._resources.group, self._updates
        packs, seconds = packer.cut(resources.planner, cohort)
        ranks = deal(seconds, group.size)
        if self._with_state and resources.clients.in_use and packs:
            destinations = np.repeat(ranks, [cohort.clients[places].size for places in packs])
            self._records = resources.clients.fetch(cohort.clients[np.concatenate(packs)].ravel(), destinations)

        def run_own_packs(task: Callable[[np.ndarray], None]) -> tuple[Any, ...]:
            for places in (places for places, rank in zip(packs, ranks, strict=True) if rank == group.rank):
                try:
                    task(places)
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    raise _too_wide(len(places), resources.device) from None
            self._readback.wait()
            notes = resources.trainer.capture.notes
            return self._messages.header, self._stats, bool(self._changes), reducer and reducer.names, notes

        results = group.together(lambda: run_own_packs(functools.partial(self._run_pack, work)))
        if reducer and reducer.waits:
            reducer.forge([names for _, _, _, names, _ in results])
            results = group.together(lambda: run_own_packs(lambda places: self._send(places, *self._held.pop(0))))
        headers, stats, changed, names, notes = zip(*results, strict=True)
        resources.notes.extend(line for own in notes for line in own if line not in resources.notes)
        out = self._messages.total(group, list(headers))
        if any(changed):
            resources.clients.stage(self._changes)
        return reducer.finish(out, list(names)) if reducer else out, [each for own in stats for each in own]

    def _run_pack(self, work: Work, places: np.ndarray) -> None:
        resources = self._resources
        received: dict[int, torch.Tensor] = {}
        turns = []
        for turn in self._cohort[places].turns():
            state = PackState(turn.clients, self._records) if self._with_state else None
            turns.append(Pack(resources, self._info, turn, places, self._key, state, received, self._readback))
        with resources.stopwatch.phase("train"):
            messages = work(*turns)
        if not isinstance(messages, dict):
            raise ConfigError(f"the algorithm's work must return a dictionary, not a {type(messages).__name__}")
        if bare := [key for key, message in messages.items() if not isinstance(message, Message)]:
            raise ConfigError(
                f"the algorithm's work returns {bare[0]!r} unmarked. Wrap it in Update, Mean, Sum or Gather"
            )
        received.clear()
        if self._updates and self._updates.waits:
            self._held.append((turns, self._updates.hold(turns[-1], messages)))
        else:
            self._send(places, turns, messages)

    def _send(self, places: np.ndarray, turns: list[Pack], messages: dict[str, Message]) -> None:
        shares = to_device(self._shares[places], self._resources.device)
        if self._updates:
            shares, messages = self._updates.take(turns[-1], shares, messages)
        turns[-1].count(up=self._messages.add(places, shares, messages, turns[-1].diverged))
        for pack in turns if self._updates else ():
            pack.state.save(self._readback, self._changes)
        self._readback.later(functools.partial(self._add_stats, places, turns))

    def _add_stats(self, places: np.ndarray, turns: list[Pack]) -> None:
        resources, seconds = self._resources, np.zeros(len(places))
        for pack in turns if self._updates else ():
            seconds += resources.sampler.clock.seconds(pack.clients, pack.samples, pack.traffic, self._info.now)
        stats = PackStats(
            [(places * len(turns) + turn, pack.losses) for turn, pack in enumerate(turns) if pack.losses is not None],
            sum(pack.taken_steps for pack in turns),
            sum(pack.skipped_steps for pack in turns),
            set().union(*(pack.events for pack in turns)),
            sum(pack.bytes_up for pack in turns),
            sum(pack.bytes_down for pack in turns),
            float(seconds.max()),
        )
        self._stats.append(stats)


def _too_wide(clients: int, device: torch.device) -> RunError:
    if clients == 1:
        return RunError(f"{device} ran out of memory for one client. Lower local.batch_size or the model's size")
    return RunError(f"{device} ran out of memory for a pack of {clients} clients. Try pack_size={clients // 2}")
