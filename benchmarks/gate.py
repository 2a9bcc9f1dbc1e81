"""Taking turns from inside a contender.

A signal takes longer to arrive than a GPU may take for a round, and work that is already queued on the device runs on
in a paused process. So a contender stops itself after a fixed number of rounds, waits for the device, reports the
time by its own clock and then waits for a word on its input. Within a turn, the gate never waits for the device.
"""

import json
import sys
import time
from collections.abc import Callable

STOPPED = "stopped "


def next_word(report: str) -> str:
    print(f"{STOPPED}{report}", flush=True)
    if not (word := sys.stdin.readline().strip()):
        raise RuntimeError("the gate's input is closed: the benchmark has ended, or this is not its first process")
    return word


class Gate:
    """`settle` waits for the device and gives its memory. `ask` hands a report over and waits for the answer."""

    def __init__(
        self, turn: int, settle: Callable[[], dict[str, float]], ask: Callable[[str], str] = next_word
    ) -> None:
        self._turn, self._settle, self._ask = turn, settle, ask
        self._rounds, self._is_open, self._started = 0, False, time.perf_counter()

    def round_ended(self) -> None:
        self._rounds += 1
        if self._is_open or (self._rounds - 1) % self._turn:
            return
        memory = self._settle()
        seconds = (time.perf_counter() - self._started) / self._turn
        self._is_open = self._ask(json.dumps({"seconds": seconds, "memory": memory})) == "finish"
        self._started = time.perf_counter()
