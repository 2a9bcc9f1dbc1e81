"""One exchange: a cohort is cut into packs, each rank works on its own, and all get the combined messages."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from simulator.errors import ConfigError, RunError
from simulator.federation.client_state import PackState, Records
from simulator.federation.messages import Message, MessageReducer
from simulator.federation.pack import Pack
from simulator.federation.packing import Packer, deal
from simulator.federation.pipeline import UpdateReducer
from simulator.population.cohort import Cohort
from simulator.runtime.transfers import Readback, to_device

if TYPE_CHECKING:
    from simulator.federation.federation import Federation

Work = Callable[..., dict[str, Message]]
"""Takes a pack. For a cohort of clusters, it takes one for each place in a cluster, and speaks for the clusters."""


class PackStats(NamedTuple):
    """What a pack has done."""

    losses: list[tuple[np.ndarray, np.ndarray]]
    """Its clients' places in the flattened cohort, and their mean losses."""
    skipped_steps: int
    bytes_up: int
    bytes_down: int
    seconds: float
    """What its slowest client or cluster takes on the virtual clock."""


class Exchange:
    """Every rank makes one, and runs it once. Without a `reducer` it is a survey, in which no client is changed."""

    def __init__(
        self,
        fed: "Federation",
        cohort: Cohort,
        weights: np.ndarray,
        key: int,
        reducer: UpdateReducer | None,
        with_state: bool,
    ) -> None:
        """`weights` say how much each client or cluster counts in a mean."""
        self._fed, self._cohort, self._key, self._updates, self._with_state = fed, cohort, key, reducer, with_state
        self._shares, self._readback = (weights / max(weights.sum(), 1)).astype(np.float32), Readback(fed.device)
        self._messages = MessageReducer(fed.device, self._readback)
        self._accounts: list[PackStats] = []
        self._records: Records = {}
        self._changes: Records = {}

    def run(self, work: Work, packer: Packer) -> tuple[dict[str, Any], list[PackStats]]:
        """The combined messages, and every pack's account."""
        fed, cohort, group, reducer = self._fed, self._cohort, self._fed.group, self._updates
        packs, seconds = packer.cut(fed.planner, cohort)
        ranks = deal(seconds, group.size)
        if self._with_state and fed.clients.in_use and packs:
            destinations = np.repeat(ranks, [cohort.clients[places].size for places in packs])
            self._records = fed.clients.fetch(cohort.clients[np.concatenate(packs)].ravel(), destinations)

        def run_own_packs() -> tuple[Any, ...]:
            for places in (places for places, rank in zip(packs, ranks, strict=True) if rank == group.rank):
                try:
                    self._run_pack(work, places)
                except torch.OutOfMemoryError:
                    raise _too_wide(len(places), fed.device) from None
            self._readback.wait()
            notes = fed.trainer.capture.notes
            return self._messages.header, self._accounts, bool(self._changes), reducer and reducer.names, notes

        headers, accounts, changed, names, notes = zip(*group.together(run_own_packs), strict=True)
        fed.notes |= dict.fromkeys(line for own in notes for line in own)
        out = self._messages.total(group, list(headers))
        if any(changed):
            fed.clients.stage(self._changes)
        return reducer.finish(out, list(names)) if reducer else out, [each for own in accounts for each in own]

    def _run_pack(self, work: Work, places: np.ndarray) -> None:
        fed, shares = self._fed, to_device(self._shares[places], self._fed.device)
        received: dict[int, torch.Tensor] = {}
        turns = []
        for turn in self._cohort[places].turns():
            state = PackState(turn.clients, self._records) if self._with_state else None
            turns.append(Pack(fed, turn, places, self._key, state, received, self._readback))
        with fed.stopwatch.phase("train"):
            messages = work(*turns)
        if not isinstance(messages, dict):
            raise ConfigError(f"the algorithm's work must return a dictionary, not a {type(messages).__name__}")
        if bare := [key for key, message in messages.items() if not isinstance(message, Message)]:
            raise ConfigError(
                f"the algorithm's work returns {bare[0]!r} unmarked. Wrap it in Update, Mean, Sum or Gather"
            )
        if self._updates:
            shares, messages = self._updates.take(turns[-1], shares, messages)
        turns[-1].count(up=self._messages.add(places, shares, messages, turns[-1].diverged))
        received.clear()
        for pack in turns if self._updates else ():
            pack.state.save(self._readback, self._changes)
        self._readback.later(functools.partial(self._account, places, turns))

    def _account(self, places: np.ndarray, turns: list[Pack]) -> None:
        fed, seconds = self._fed, np.zeros(len(places))
        for pack in turns if self._updates else ():
            seconds += fed.sampler.clock.seconds(pack.clients, pack.samples, pack.traffic, fed.now)
        account = PackStats(
            [(places * len(turns) + turn, pack.losses) for turn, pack in enumerate(turns) if pack.losses is not None],
            sum(pack.skipped_steps for pack in turns),
            sum(pack.bytes_up for pack in turns),
            sum(pack.bytes_down for pack in turns),
            float(seconds.max()),
        )
        self._accounts.append(account)


def _too_wide(clients: int, device: torch.device) -> RunError:
    if clients == 1:
        return RunError(f"{device} ran out of memory for one client. Try a lower local.batch_size, or precision=bf16")
    return RunError(f"{device} ran out of memory for a pack of {clients} clients. Try pack_size={clients // 2}")
