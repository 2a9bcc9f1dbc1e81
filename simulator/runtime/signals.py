"""Signals only raise a flag, which the ranks look at where they can stop together."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from simulator.errors import Interrupted

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received: list[int] = []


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


def check() -> None:
    if _received:
        raise Interrupted(_received[0])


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
