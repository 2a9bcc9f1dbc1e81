"""Exchanges that only the experimenter makes. They change no client's state, and count in no metric."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from simulator import randomness
from simulator.errors import require
from simulator.federation.exchange import Exchange, Work
from simulator.federation.messages import Gather, Mean, Message
from simulator.federation.pack import Pack
from simulator.federation.packing import ENOUGH_PACKS, Packer
from simulator.federation.rounds import Rounds, Widths
from simulator.population.cohort import Cohort
from simulator.torch_internals import tree_map


def survey(
    fed: Rounds,
    cohort: Cohort,
    work: Work,
    with_state: bool = True,
    packer: Packer | None = None,
    widths: Widths | None = None,
) -> dict[str, Any]:
    """Work that doesn't use `pack.state` can spare it the journey."""
    key, sizes = randomness.key(fed.seed, "survey", fed.round), fed.data.sizes(cohort.clients)
    exchange = Exchange(fed, fed.info, [cohort], sizes, key, None, with_state, **fed.at_widths(cohort, widths))
    return exchange.run(work, packer or fed.packer)[0]


def survey_in_chunks(
    fed: Rounds, clients: np.ndarray, work: Work, trains: bool = False, widths: Widths | None = None
) -> Iterator[dict[str, Any]]:
    """Survey any number of clients, with about as much of their state in memory at a time as a round has."""
    packer = fed.packer if trains or not fed.trainer.stacks_passes else fed.packer.for_scoring(len(clients))
    is_wider = packer.size > fed.packer.size
    size = max(fed.sampler.clients_per_round, 16, ENOUGH_PACKS * packer.size if is_wider else 0)
    for start in range(0, len(clients), size):
        yield survey(fed, Cohort.without_stragglers(clients[start : start + size]), work, True, packer, widths)


def survey_all(fed: Rounds, work: Work, widths: Widths | None = None) -> dict[str, Any]:
    """A survey of `all_clients`, whose `work` returns messages marked `Sum` or `Gather`."""
    kinds: dict[str, bool] = {}

    def checking(pack: Pack) -> dict[str, Message]:
        messages = work(pack)
        for key, message in messages.items() if isinstance(messages, dict) else ():
            require(not isinstance(message, Mean), "fed.survey_all: message", key, "a Sum or a Gather, not a Mean")
            kinds[key] = isinstance(message, Gather)
        return messages

    total: dict[str, Any] = {}
    for out in survey_in_chunks(fed, fed.data.trainers, checking, True, widths):
        gathers = {key for own in fed.group.gather(kinds) for key, is_gather in own.items() if is_gather}
        for key, value in out.items():
            join = (lambda *two: torch.cat(two)) if key in gathers else torch.add
            total[key] = tree_map(join, total[key], value) if key in total else value
    return total
