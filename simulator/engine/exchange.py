"""One exchange: a cohort is cut into packs, each rank works on its own, and all get the combined messages."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from simulator.engine.client_state import PackState, Records
from simulator.engine.messages import BadMessage, Inbox, Message
from simulator.engine.pack import Pack
from simulator.engine.packs import deal
from simulator.engine.updates import Merger
from simulator.errors import ConfigError
from simulator.population.cohort import Cohort

if TYPE_CHECKING:
    from simulator.engine.federation import Federation

Work = Callable[..., dict[str, Message]]
"""Takes a pack. For a cohort of clusters, it takes one for each place in a cluster, and speaks for the clusters."""


class Account(NamedTuple):
    """What a pack has done."""

    losses: list[tuple[np.ndarray, np.ndarray]]
    """Its clients' places in the flattened cohort, and their mean losses."""
    skipped_steps: int
    bytes_up: int
    bytes_down: int
    seconds: float
    """What its slowest client or cluster takes on the virtual clock."""


class Exchange:
    """Every rank makes one, and runs it once. Without a `merger` it is a survey, in which no client is changed."""

    def __init__(
        self, fed: "Federation", cohort: Cohort, weights: np.ndarray, key: int, merger: Merger | None, with_state: bool
    ) -> None:
        """`weights` say how much each client or cluster counts in a mean."""
        self._fed, self._cohort, self._key, self._merger, self._with_state = fed, cohort, key, merger, with_state
        self._shares, self._inbox = weights / max(weights.sum(), 1), Inbox(fed.device)
        self._records: Records = {}
        self._changes: Records = {}

    def run(self, work: Work) -> tuple[dict[str, Any], list[Account]]:
        """The combined messages, and every pack's account."""
        fed, cohort, group, merger = self._fed, self._cohort, self._fed.group, self._merger
        packs, seconds = fed.packer.cut(fed.planner, cohort)
        ranks = deal(seconds, group.size)
        if self._with_state and fed.clients.in_use and packs:
            destinations = np.repeat(ranks, [cohort.clients[places].size for places in packs])
            self._records = fed.clients.fetch(cohort.clients[np.concatenate(packs)].ravel(), destinations)

        def run_own_packs() -> tuple[Any, ...]:
            own = [
                self._run_pack(work, places) for places, rank in zip(packs, ranks, strict=True) if rank == group.rank
            ]
            return self._inbox.header, own, bool(self._changes), merger and merger.names

        headers, accounts, changed, names = zip(*group.together(run_own_packs), strict=True)
        out = self._inbox.total(group, list(headers))
        if any(changed):
            fed.clients.stage(self._changes)
        return merger.finish(out, list(names)) if merger else out, [each for own in accounts for each in own]

    def _run_pack(self, work: Work, places: np.ndarray) -> Account:
        fed, shares = self._fed, self._shares[places]
        received: dict[int, torch.Tensor] = {}
        turns = []
        for turn in self._cohort[places].turns():
            state = PackState(turn.clients, self._records) if self._with_state else None
            turns.append(Pack(fed, turn, places, self._key, state, received))
        with fed.stopwatch.phase("train"):
            messages = work(*turns)
        if not isinstance(messages, dict):
            raise ConfigError(f"the algorithm's work must return a dictionary, not a {type(messages).__name__}")
        if bare := [key for key, message in messages.items() if not isinstance(message, Message)]:
            raise ConfigError(
                f"the algorithm's work returns {bare[0]!r} unmarked. Wrap it in Update, Mean, Sum or Gather"
            )
        try:
            if self._merger:
                shares, messages = self._merger.take(turns[-1], shares, messages)
            turns[-1].count(up=self._inbox.add(places, shares, messages))
        except BadMessage as error:
            raise turns[-1].diverged(error.args[0], f"what it sends for {error.args[1]}") from None
        seconds = np.zeros(len(places))
        for pack in turns if self._merger else ():
            self._changes |= pack.state.changes()
            seconds += fed.sampler.clock.seconds(pack.clients, pack.samples, pack.traffic, fed.now)
        return Account(
            [(places * len(turns) + turn, pack.losses) for turn, pack in enumerate(turns) if pack.losses is not None],
            sum(pack.skipped_steps for pack in turns),
            sum(pack.bytes_up for pack in turns),
            sum(pack.bytes_down for pack in turns),
            float(seconds.max()),
        )
