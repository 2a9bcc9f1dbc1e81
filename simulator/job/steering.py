"""Ending a run whose callbacks change what its training reads.

Callbacks run on one rank, and neither on the rounds before a resume nor in `fedstack eval`. So such a result would
depend on all of those.
"""

import contextlib
import functools
from collections.abc import Iterator

from simulator.errors import ConfigError
from simulator.record.python_state import PythonState
from simulator.runs.callbacks import EVENTS


class Steering:
    def __init__(self, trained: list[object]) -> None:
        """`trained` are the user's objects that train or score."""
        self._now = functools.partial(PythonState, *trained, without=EVENTS)
        self._first = self._latest = self._now()
        self._changed: list[str] = []
        self._logs: set[str] = set()
        """What training itself changes, such as a tally that a callback reads and clears."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a block that calls the callbacks."""
        if not self._latest.is_as_it_was():
            self._logs.update(self._latest.changed())
            self._latest = self._now()
        yield
        if not self._latest.is_as_it_was():
            self._changed += self._latest.changed(only_values=True)
            self._latest = self._now()

    def check(self) -> None:
        """Only after a round, which shows what the logs are."""
        changed, self._changed = [path for path in self._changed if path not in self._logs], []
        if changed:
            self._first.undo()  # A sweep's next job may run in this process.
            raise ConfigError(
                f"callbacks: one has changed {changed[0]}, which training can read. Callbacks run on one rank alone, "
                "so the result would vary with nprocs and on resume. Work the value out from fed.round in an "
                "algorithm, or from a count in one of the model's buffers. If training doesn't read it, "
                "add accept_changes=true"
            )
