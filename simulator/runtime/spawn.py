"""Ranks on this machine, started by `torch.multiprocessing.spawn` and kept for one job after another."""

import contextlib
import functools
import importlib
import multiprocessing.resource_tracker
import os
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from simulator.errors import ENDINGS, RunError, as_run_error
from simulator.runtime import signals
from simulator.runtime.autoload import importing
from simulator.runtime.group import Group, LostRank
from simulator.runtime.pinned import pinned, pinning
from simulator.runtime.sharing import attach, scratch_path, share

Work = Callable[[Any, Group], Any]
Send = Callable[[Any], None]


@dataclass
class Worker:
    """A process that calls each function that comes through `pipe`, with a `Send` for news, and sends its result."""

    process: Any
    pipe: Connection

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # A death shows when the pipe is read.
            self.pipe.send(message)

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def stop(self) -> int:
        """Give the exit code, once the work at hand is done."""
        self.pipe.close()
        self.process.join()
        return int(self.process.exitcode)


def spawn(count: int, module: str) -> list[Worker]:
    """Each imports `module` first."""
    if multiprocessing.current_process().daemon:
        raise RunError("a daemon, such as a worker of multiprocessing.Pool, can't start processes. Use nprocs=1")
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
    multiprocessing.resource_tracker.ensure_running()  # Starting it would unblock the signals.
    # A new process runs the caller's script again, if it can find it. The script's objects travel by value instead.
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        with signals.blocked():
            started = torch.multiprocessing.spawn(_serve, (theirs, os.getpid(), module), count, join=False)
    except OSError as error:
        raise RunError(f"can't start another process: {error.strerror}. Lower nprocs or sweep.parallel") from None
    finally:
        sys.modules["__main__"] = script
        for pipe in theirs:
            pipe.close()
    workers = list(map(Worker, started.processes, ours))
    for worker in workers:
        worker.send(pinned())
    return workers


def _serve(index: int, pipes: list[Connection], parent: int, module: str) -> None:
    signals.die_with(parent)
    pipe = pipes[index]
    for other in (*pipes[:index], *pipes[index + 1 :]):
        other.close()
    # Ctrl-C comes both from the terminal and from the command, which alone decides on stopping at once.
    try:
        with signals.deferred(False), pinning(pipe.recv()):
            with importing():
                importlib.import_module(module)
            while True:
                result = pipe.recv()(pipe.send)
                with contextlib.suppress(OSError):
                    sys.stdout.flush()
                pipe.send(result)
    except (EOFError, ConnectionError):
        os._exit(0)  # An orderly end would take torch half a second.
    except BaseException:
        traceback.print_exc()
        os._exit(1)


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
                self._start(size, work.__module__)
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

    def _start(self, size: int, module: str) -> None:
        # A file needs no port, so runs can't collide, and nothing listens beyond loopback.
        store, self._workers = self._rendezvous.enter_context(scratch_path()), spawn(size, module)
        for rank, worker in enumerate(self._workers):
            worker.send(functools.partial(_join, rank, size, store))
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


def _do(work: Work, shared: str, directory: str, send: Send) -> Any:
    try:
        os.chdir(directory)
        job = attach(shared)
        send("attached")
        return work(job, _group)
    except ENDINGS as error:
        return as_run_error(error, _group.rank)
