"""Stopping a rank: on a signal, when it hangs, or when its parent is gone.

A signal only raises a flag, which the ranks look at where they can stop together.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from simulator.errors import Interrupted, RunError

STOPPING: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
    STOPPING += (signal.SIGHUP,)
_TICKS = 16

_received: list[int] = []
_quiet_ticks = 0


class Hung(RunError):
    pass


@contextlib.contextmanager
def deferred(second_is_urgent: bool = True) -> Iterator[None]:
    """While in this block, a stopping signal is noted for `check`. A second Ctrl-C raises KeyboardInterrupt."""

    def note(number: int, _: FrameType | None) -> None:
        if second_is_urgent and number == signal.SIGINT and _received:
            raise KeyboardInterrupt
        _received.append(number)

    previous = {number: signal.signal(number, note) for number in STOPPING}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()


@contextlib.contextmanager
def immediate() -> Iterator[None]:
    """While in this block, where there is nothing to save, a stopping signal raises at once."""

    def stop(number: int, _: FrameType | None) -> None:
        _received.append(number)
        raise KeyboardInterrupt  # No library mistakes this for a failure of its own.

    previous = {number: signal.signal(number, stop) for number in STOPPING}
    try:
        check()
        yield
    except KeyboardInterrupt:
        check()
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Processes started in this block get no stopping signal until they enter `deferred`."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def received() -> int | None:
    return _received[0] if _received else None


def all_received() -> list[int]:
    return list(dict.fromkeys(_received))


def beat() -> None:
    """Tell the watchdog that this rank is making progress."""
    global _quiet_ticks
    _quiet_ticks = 0


def has_hung() -> bool:
    return _quiet_ticks >= _TICKS


@contextlib.contextmanager
def watchdog(seconds: float, rank: int) -> Iterator[None]:
    """Raise Hung wherever this rank is, after `seconds` without a beat.

    It counts ticks rather than reading a clock, so a pause (Ctrl-Z) is no hang. A rank that is stuck outside Python
    never handles a tick; the others' collectives time out instead.
    """

    def tick(_: int, frame: FrameType | None) -> None:
        global _quiet_ticks
        _quiet_ticks += 1
        if has_hung():
            where = "".join(traceback.format_stack(frame, limit=4)).rstrip()
            raise Hung(f"rank {rank} timed out: it has made no progress for timeout={seconds:g} s, in\n{where}")

    beat()
    previous = signal.signal(signal.SIGALRM, tick)
    timer = signal.setitimer(signal.ITIMER_REAL, *[min(seconds, 1e8) / _TICKS] * 2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, previous)


def check() -> None:
    """Raise Interrupted if a signal has come. Called at every step, so it also counts as a beat."""
    beat()
    if _received:
        raise Interrupted(_received[0])


def cause_of_death(code: int | None, count: str) -> str:
    """An exit code in words. `count` is the key that says how many processes there are."""
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with status {code}"
    if code == -signal.SIGKILL:
        how += f". If the system ran out of memory, lower {count}, pack_size or the model's size"
    return how


def die_with(parent: int) -> None:
    """End this process when its parent does, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":
        # The kernel's own watch also ends a process that is stuck outside Python.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    threading.Thread(target=watch, daemon=True).start()
