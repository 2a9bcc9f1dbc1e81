"""Handing an object to the other processes of a node, so that all of them map one copy of its arrays."""

import contextlib
import mmap
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from simulator.errors import RunError
from simulator.runtime.scratch import scratch_file

_ALIGNMENT = 64


@dataclass(frozen=True)
class Shared:
    """A small, picklable stand-in for the object."""

    path: str
    skeleton: bytes
    extents: list[tuple[int, int]]

    def attach(self) -> Any:
        """The object. It stays usable after the file is gone."""
        with open(self.path, "rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return pickle.loads(self.skeleton, buffers=[memory[start:end] for start, end in self.extents])


@contextlib.contextmanager
def share(value: object) -> Iterator[Shared]:
    """Write the arrays to a private temporary file that lasts for this block."""
    buffers: list[pickle.PickleBuffer] = []
    skeleton = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    with contextlib.ExitStack() as stack:
        try:
            file, path = stack.enter_context(scratch_file())
            extents = []
            while buffers:
                start = file.tell()
                extents.append((start, start + file.write(buffers.pop(0).raw())))
                file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(b"\0")  # An empty file can't be mapped.
            file.flush()
        except OSError as error:
            raise RunError(
                f"can't write the data that the processes share to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room"
            ) from None
        del value  # It may be the last reference to the private copy.
        yield Shared(path, skeleton, extents)
