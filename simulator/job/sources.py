"""Sources that have been read, kept for the other jobs of a sweep in files that a node's processes map."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass, field, replace

from simulator.choices import Custom, locate
from simulator.data.columns import bytes_in_memory
from simulator.data.reader import Purpose, Reader
from simulator.data.samples import Source
from simulator.runtime.memory import host_memory
from simulator.runtime.sharing import attach, share

MOST_FILES = 100  # Each stays open.


@dataclass(frozen=True)
class _Kept:
    purpose: Purpose
    inputs: int | None
    """How many arguments the model takes, if the reader has asked."""
    source: str
    """Where it is shared."""

    def serves(self, purpose: Purpose) -> bool:
        return self.purpose == purpose and (self.inputs is None or self.inputs == purpose.count_inputs())


@dataclass
class Sources:
    """New ones are kept for as long as `files` is open. Without it, or without room, each job reads its own."""

    files: contextlib.ExitStack | None = None
    _kept: dict[str, list[_Kept]] = field(default_factory=dict)
    _bytes: int = 0

    def read(self, reader: Reader, purpose: Purpose) -> Source:
        """Each call gives a private view, so that no job can change another's data."""
        for kept in self._kept.get(repr(reader), ()):
            if kept.serves(purpose):
                if isinstance(reader, Custom):
                    locate(reader._target_, "data._target_")  # Only code that is loaded gets a hash.
                source: Source = attach(kept.source)
                return source
        answers: list[int] = []

        def count_inputs() -> int:
            answers.append(purpose.count_inputs())
            return answers[0]

        source = reader.read(replace(purpose, count_inputs=count_inputs))
        if shared := self._shared(source):
            kept = _Kept(replace(purpose, count_inputs=int), answers[0] if answers else None, shared)
            self._kept.setdefault(repr(reader), []).append(kept)
        return source

    def of(self, reader: Reader) -> "Sources":
        """What a job with this reader needs, to be sent to another process."""
        return Sources(None, {repr(reader): self._kept.get(repr(reader), [])})

    def _shared(self, source: Source) -> str | None:
        if self.files is None or sum(map(len, self._kept.values())) >= MOST_FILES:
            return None
        size = self._bytes + sum(bytes_in_memory(each.x) for each in source.splits.values())
        # TMPDIR may be memory too. And a user's own data set may refuse to be pickled, in any way.
        with contextlib.suppress(Exception):
            if size < min(shutil.disk_usage(tempfile.gettempdir()).free / 2, host_memory() / 4):
                shared, self._bytes = self.files.enter_context(share(source)), size
                return shared
        return None
