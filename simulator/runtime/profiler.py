"""Where a round's time goes."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from simulator.runtime.platforms import platform_of


class Stopwatch:
    """Seconds by phase. Time in a phase that is inside another counts for the inner one only.

    On an accelerator a phase ends when the device gets there, which its own events tell without a wait.
    """

    def __init__(self, device: torch.device) -> None:
        self._platform = platform_of(device)
        self._marks: list[tuple[Any, str | None]] = []
        """Each moment at which the phase has changed, and the phase that began."""
        self._open: list[tuple[str, bool]] = []
        self._tracing = False

    @contextlib.contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """A `whole` phase also keeps the time of the phases inside it."""
        self._open.append(self._open[-1] if self._open and self._open[-1][1] else (name, whole))
        self._mark()
        try:
            with torch.profiler.record_function(name) if self._tracing else contextlib.nullcontext():
                yield
        except BaseException:
            self._open.pop()  # With no mark, since the device may be what has failed.
            raise
        self._open.pop()
        self._mark()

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
        seconds: dict[str, float] = defaultdict(float)
        for (start, name), (end, _) in itertools.pairwise(self._marks):
            if name is not None:
                seconds[f"time/{name}"] += self._platform.seconds_between(start, end)
        self._marks.clear()
        return {key: round(value, 6) for key, value in seconds.items()}

    def _mark(self) -> None:
        name = self._open[-1][0] if self._open else None
        if not self._marks or self._marks[-1][1] != name:
            self._marks.append((self._platform.mark_time(), name))
