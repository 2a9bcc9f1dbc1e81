"""Where a round's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from simulator.runtime.platforms import platform_of


class Stopwatch:
    """Seconds by phase. Time in a phase that is inside another counts for the inner one only."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._platform = device, platform_of(device)
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: list[tuple[str, bool]] = []
        self._since = 0.0
        self._tracing = False

    @contextlib.contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """A `whole` phase also keeps the time of the phases inside it."""
        self._charge()
        self._open.append(self._open[-1] if self._open and self._open[-1][1] else (name, whole))
        try:
            with torch.profiler.record_function(name) if self._tracing else contextlib.nullcontext():
                yield
                self._charge()
        finally:
            self._open.pop()

    @contextlib.contextmanager
    def tracing(self, file: Path) -> Iterator[None]:
        """Write a Chrome trace of this block, with the phases marked."""
        self._tracing = True
        try:
            with self._platform.profiler() as profile:
                yield
        finally:
            self._tracing = False
        file.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(file))

    def lap(self) -> dict[str, float]:
        """The times since the last lap."""
        seconds = {f"time/{name}": round(value, 6) for name, value in self._seconds.items()}
        self._seconds.clear()
        return seconds

    def _charge(self) -> None:
        self._platform.synchronize(self._device)
        now = time.perf_counter()
        if self._open:
            self._seconds[self._open[-1][0]] += now - self._since
        self._since = now
