"""A sweep as the user watches it: a bar on a terminal, and plain lines in a log."""

import contextlib
import copy
import datetime
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simulator.errors import RunError, warn
from simulator.runs import folder
from simulator.runs.progress import bar, say, shown_scores

QUIET_SECONDS = 60  # A log gets a line at least so often.


class Display:
    """Every rank keeps one, and one of them shows it."""

    def __init__(self, jobs: int, done: int, is_shown: bool) -> None:
        self._jobs, self._done_before, self._done, self._is_shown = jobs, done, done, is_shown
        self.failures: dict[str, RunError] = {}
        self._running: dict[str, float] = {}
        self._started = self._last_line = time.monotonic()
        self._bar: Any = None

    @property
    def number(self) -> int:
        """Of the next job to start, from 1."""
        return self._done + len(self.failures) + len(self._running) + 1

    def advance(self, name: str, share: float) -> None:
        """A job is running, and has done this share of its work."""
        self._running[name] = share

    def end(self, name: str, error: RunError | None) -> None:
        self._running.pop(name, None)
        if error:
            # A copy has no traceback and no cause, whose frames hold the job's data and its memory on the device.
            self.failures[name] = copy.copy(error)
        else:
            self._done += 1

    def tell(self, name: str, path: Path | None, is_news: bool = True) -> None:
        """Show how a job has ended; and how the sweep stands, if that was just now."""
        if not self._is_shown:
            return
        if error := self.failures.get(name):
            warn(f"error: job {name}: {error}")
            line = f"{error.status}: {name}"
        else:
            assert path is not None
            summary = folder.summary_of(path)
            line = f"finished: {name}  {shown_scores(summary.get('best') or summary, summary.get('task', ''))}"
        self._say(f"{line}  [{self.tally()}]" if is_news and not self._bar else line)

    def refresh(self) -> None:
        if self._bar:
            self._bar(completed=self._done_before + self._work, description=self.tally())
        elif self._is_shown and time.monotonic() > self._last_line + QUIET_SECONDS:
            self._say(self.tally())

    def tally(self) -> str:
        text = f"{self._done} of {self._jobs} jobs done, {len(self._running)} running, {len(self.failures)} failed"
        left = self._jobs - self._done_before - self._work
        if self._work and left:
            seconds = round((time.monotonic() - self._started) * left / self._work)
            text += f"; about {datetime.timedelta(seconds=seconds)} left"
        return text

    @contextlib.contextmanager
    def with_bar(self) -> Iterator[None]:
        has_bar = self._is_shown and sys.stdout.isatty()
        with bar(self._jobs, self._done) if has_bar else contextlib.nullcontext() as self._bar:
            try:
                self.refresh()
                yield
            finally:
                self._bar = None

    @property
    def _work(self) -> float:
        """In jobs, since this command began."""
        return self._done - self._done_before + len(self.failures) + sum(self._running.values())

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        say(line)
