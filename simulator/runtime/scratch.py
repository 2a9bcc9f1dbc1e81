"""Temporary files that other processes of this node can open, and that no kill leaves behind."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def scratch_file() -> Iterator[tuple[IO[bytes], str]]:
    """A private file in TMPDIR that lasts for this block, and a path to it.

    It has no name in that folder, so the system frees it with its last user. Only without /proc does it need one.
    """
    with tempfile.TemporaryFile(prefix="fedstack-") as file:
        path = f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"
        if os.access(path, os.R_OK | os.W_OK):
            yield file, path
            return
    with tempfile.TemporaryDirectory(prefix="fedstack-") as folder, open(f"{folder}/file", "w+b") as named:
        yield named, named.name
