"""Dealing whole jobs to workers, each of which trains one at a time on a single rank.

Under torchrun, each node's first rank keeps that node's workers. All ranks hear all news, and so deal alike.
"""

import collections
import contextlib
import functools
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait

from simulator.cli.commands import attempt
from simulator.cli.launchers import OnOneRank
from simulator.cli.sweeps.checking import Needs
from simulator.cli.sweeps.display import Display
from simulator.config.config import Config
from simulator.errors import Interrupted, RunError
from simulator.job.sources import Sources
from simulator.runs import progress
from simulator.runs.summary import record_death
from simulator.runtime import signals
from simulator.runtime.group import Group
from simulator.runtime.spawn import Send, Worker, spawn

LISTENING_SECONDS, NEWS_SECONDS = 0.05, 0.25


@dataclass(frozen=True)
class Ended:
    error: RunError | None


News = float | Ended
"""Of a job: the share of its work that is done, or how it has ended."""


def run_side_by_side(
    group: Group, count: int, jobs: dict[str, tuple[Config, Needs]], sources: Sources, display: Display
) -> None:
    """Run `count` jobs at a time. A signal to any process stops them all, each with a checkpoint."""
    # The seats go round the nodes, and then round a node's devices.
    ranks = sorted(group.gather((group.local_rank, group.rank - group.local_rank)))
    seats = [ranks[seat % group.size] if group.size > 1 else (seat, 0) for seat in range(count)]
    waiting, running, stop = collections.deque(jobs), dict[int, str](), None
    with contextlib.closing(_Crew(sources)) as crew, display.with_bar():
        while running or (waiting and not stop):
            for seat, (place, keeper) in enumerate(seats):
                if seat not in running and waiting and not stop:
                    running[seat] = name = waiting.popleft()
                    display.advance(name, 0)
                    if keeper == group.rank:
                        crew.give(seat, place, *jobs[name])
            for heard, number in group.gather((list(crew.listen()), signals.received())):
                for seat, news in heard:
                    if not isinstance(news, Ended):
                        display.advance(running[seat], news)
                    elif isinstance(news.error, Interrupted):
                        number = number or news.error.number
                        del running[seat]
                    else:
                        name = running.pop(seat)
                        display.end(name, news.error)
                        display.tell(name, jobs[name][0].folder)
                if number and not stop:
                    crew.signal(stop := number)
            display.refresh()
    if stop:
        raise Interrupted(stop).by_all()


class _Crew:
    """This process's workers, by their seats."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._workers: dict[int, Worker] = {}
        self._determinism: dict[int, bool | None] = {}
        self._busy: dict[int, Config] = {}

    def give(self, seat: int, place: int, config: Config, needs: Needs) -> None:
        if seat in self._workers and self._determinism[seat] != needs.is_deterministic:
            self._workers.pop(seat).stop()
        if seat not in self._workers:
            self._workers[seat], self._determinism[seat] = spawn(1, __name__)[0], needs.is_deterministic
        self._workers[seat].send(functools.partial(_train, config, place, self._sources.of(config.data)))
        self._busy[seat] = config

    def listen(self) -> Iterator[tuple[int, News]]:
        seats = {self._workers[seat].pipe: seat for seat in self._busy}
        ready = wait(seats, LISTENING_SECONDS) if seats else []
        for seat in (seat for pipe, seat in seats.items() if pipe in ready):
            try:
                news = self._workers[seat].pipe.recv()
            except (EOFError, OSError):
                error = RunError(
                    f"its process {signals.cause_of_death(self._workers.pop(seat).stop(), 'sweep.parallel')}"
                )
                if path := self._busy[seat].folder:
                    record_death(path, error)
                news = Ended(error)
            if isinstance(news, Ended):
                del self._busy[seat]
                if news.error and not news.error.agreed and seat in self._workers:
                    self._workers.pop(seat).stop()  # The failure may have spoilt the process, or its device.
            yield seat, news

    def signal(self, number: int) -> None:
        for seat in self._busy:
            self._workers[seat].signal(number)

    def close(self) -> None:
        for seat in self._busy.keys() & self._workers.keys():
            self._workers[seat].signal(signal.SIGKILL)
        for worker in self._workers.values():
            worker.stop()


def _train(config: Config, place: int, sources: Sources, send: Send) -> Ended:
    last = -math.inf

    def tell(share: float) -> None:
        nonlocal last
        if time.monotonic() > last + NEWS_SECONDS:
            last = time.monotonic()
            send(share)

    progress.hand_over(tell)
    return Ended(attempt(OnOneRank(place), config, sources))
