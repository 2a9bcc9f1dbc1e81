"""Ranks on this machine, which are kept for one job after another."""

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any

import torch.distributed as dist

from simulator.errors import ENDINGS, RunError, as_run_error
from simulator.runtime import signals
from simulator.runtime.group import Group, LostRank
from simulator.runtime.scratch import scratch_file
from simulator.runtime.sharing import Shared, share
from simulator.runtime.workers import Send, Worker

Work = Callable[[Any, Group], Any]


class LocalRanks:
    """Runs `work(job, group)` on every rank. A single rank runs in this process."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._rendezvous = contextlib.ExitStack()
        self._setting: object = None

    def __enter__(self) -> "LocalRanks":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def running(self) -> int:
        return len(self._workers)

    def keep_only_for(self, setting: object) -> None:
        """For a setting that a process can't change: if the last one was another, the next job gets new processes."""
        if self._setting not in (None, setting):
            self._stop()
        self._setting = setting

    def submit(self, size: int, work: Work, job: object) -> Callable[[], list[Any]]:
        """Hand the job over, so that the caller can free its copy, and give a function that waits for the end.

        That function returns each rank's result. Either call raises the first real error, as a RunError.
        """
        if size == 1:
            return self._guarded()(lambda: [work(job, Group())])
        with self._guarded():
            if len(self._workers) != size:
                self._stop()
                self._start(size)
            with share(job) as shared:
                for worker in self._workers:
                    worker.send(functools.partial(_do, work, shared, os.getcwd()))
                self._replies()
        return self._guarded()(self._replies)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except ENDINGS as error:
            failure = as_run_error(error, 0)
            if not failure.agreed:
                self._stop(patience=0)
            raise failure from None

    def _start(self, size: int) -> None:
        # A file needs no port, so runs can't collide, and nothing listens beyond loopback.
        _, store = self._rendezvous.enter_context(scratch_file())
        for rank in range(size):
            self._workers.append(Worker())
            self._workers[rank].send(functools.partial(_join, rank, size, store))
        self._replies()

    def _replies(self) -> list[Any]:
        replies: dict[int, Any] = {}
        forwarded = False
        give_up = float("inf")
        while len(replies) < len(self._workers) and time.monotonic() < give_up:
            if not forwarded and (number := signals.received()):
                forwarded = True
                for worker in self._workers:
                    worker.signal(number)
            waiting = {worker.pipe: rank for rank, worker in enumerate(self._workers) if rank not in replies}
            ready = wait(waiting, timeout=0.1)
            for pipe, rank in waiting.items():
                if pipe not in ready:
                    continue
                reply = replies[rank] = self._receive(rank)
                if isinstance(reply, LostRank):
                    # The rank at fault is about to give the better account.
                    give_up = min(give_up, time.monotonic() + 3)
                elif isinstance(reply, RunError) and not reply.agreed:
                    raise reply
        errors = [replies[rank] for rank in sorted(replies) if isinstance(replies[rank], RunError)]
        if silent := [str(rank) for rank in range(len(self._workers)) if rank not in replies]:
            raise LostRank(f"no answer from rank {', '.join(silent)}; {errors[0]}")
        if errors:
            raise errors[0]
        return [replies[rank] for rank in sorted(replies)]

    def _receive(self, rank: int) -> Any:
        worker = self._workers[rank]
        try:
            return worker.pipe.recv()
        except (EOFError, OSError):
            worker.signal(signal.SIGKILL)  # One that has ended keeps its own exit code.
            return RunError(f"rank {rank} {signals.cause_of_death(worker.stop(), 'nprocs')}")

    def _stop(self, patience: float = 10) -> None:
        if patience:
            for worker in self._workers:
                worker.send(_leave)
            for worker in self._workers:
                with contextlib.suppress(OSError):
                    worker.pipe.poll(patience)
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
        for worker in self._workers:
            worker.stop()
        self._rendezvous.close()
        self._workers = []


# What a rank's process keeps from one job to the next.
_membership, _group = contextlib.ExitStack(), Group()


def _join(rank: int, size: int, store: str, _: Send) -> None:
    global _group
    _group = _membership.enter_context(Group(rank, size, rank, size).joined(dist.FileStore(store, size)))


def _leave(_: Send) -> None:
    _membership.close()


def _do(work: Work, shared: Shared, directory: str, send: Send) -> Any:
    try:
        os.chdir(directory)
        job = shared.attach()
        send("attached")
        return work(job, _group)
    except ENDINGS as error:
        return as_run_error(error, _group.rank)
