"""Ranks on this machine, started by `torch.multiprocessing.spawn` and kept for one job after another."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from simulator.errors import ENDINGS, RunError, as_run_error
from simulator.runtime import signals
from simulator.runtime.group import Group, LostRank
from simulator.runtime.scratch import scratch_file
from simulator.runtime.sharing import share

Work = Callable[[Any, Group], Any]


class LocalRanks:
    """Runs `work(job, group)` on every rank. A single rank runs in this process."""

    def __init__(self) -> None:
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._rendezvous = contextlib.ExitStack()
        self._setting: object = None

    def __enter__(self) -> "LocalRanks":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def running(self) -> int:
        return len(self._processes)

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
            if len(self._processes) != size:
                self._stop()
                self._start(size)
            with share(job) as shared:
                for pipe in self._pipes:
                    with contextlib.suppress(OSError):  # A dead rank is reported below.
                        pipe.send((work, shared, os.getcwd()))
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
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(size)), strict=True)
        arguments = (theirs, store, os.getpid())
        resource_tracker.ensure_running()  # Starting it unblocks signals.
        with signals.blocked():
            self._processes = torch.multiprocessing.spawn(_serve, arguments, nprocs=size, join=False).processes
        self._pipes = list(ours)
        for pipe in theirs:
            pipe.close()
        self._replies()

    def _replies(self) -> list[Any]:
        replies: dict[int, Any] = {}
        forwarded = False
        give_up = float("inf")
        while len(replies) < len(self._pipes) and time.monotonic() < give_up:
            if not forwarded and (number := signals.received()):
                forwarded = True
                for process in self._processes:
                    if process.is_alive():
                        os.kill(process.pid, number)
            waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in replies}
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
        if silent := [str(rank) for rank in range(len(self._pipes)) if rank not in replies]:
            raise LostRank(f"no answer from rank {', '.join(silent)}; {errors[0]}")
        if errors:
            raise errors[0]
        return [replies[rank] for rank in sorted(replies)]

    def _receive(self, rank: int) -> Any:
        try:
            return self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(5)
            return RunError(f"rank {rank} {signals.cause_of_death(self._processes[rank].exitcode, 'nprocs')}")

    def _stop(self, patience: float = 10) -> None:
        if patience:
            for pipe in self._pipes:
                pipe.close()
            for process in self._processes:
                process.join(patience)
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._rendezvous.close()
        self._processes, self._pipes = [], []


def _serve(rank: int, pipes: tuple[Connection, ...], store: str, parent: int) -> None:
    signals.die_with(parent)
    pipe, size = pipes[rank], len(pipes)
    for other in pipes:
        if other is not pipe:
            other.close()
    # Ctrl-C comes both from the terminal and from the parent, which alone decides on stopping at once.
    group = Group(rank, size, rank, size)
    with signals.deferred(False), group.joined(dist.FileStore(store, size)), contextlib.suppress(EOFError):
        pipe.send("joined")
        while True:
            pipe.send(_do(pipe, group, *pipe.recv()))
    # Unloading torch takes half a second, and nothing is left to clean up.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(0)


def _do(pipe: Connection, group: Group, work: Work, shared: Any, directory: str) -> Any:
    try:
        os.chdir(directory)
        job = shared.attach()
        pipe.send("attached")
        return work(job, group)
    except ENDINGS as error:
        return as_run_error(error, group.rank)
