"""Handing an object to the other processes of a node, so that all of them map one copy of its arrays."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import joblib

from simulator.errors import system_errors


@contextlib.contextmanager
def scratch_path() -> Iterator[str]:
    """A private file in TMPDIR that lasts for this block. Where there is /proc it has no name, so no kill leaves it."""
    with tempfile.TemporaryFile() as file:
        if os.access(path := f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}", os.R_OK | os.W_OK):
            yield path
            return
    with tempfile.TemporaryDirectory(prefix="fedstack-") as folder:
        yield f"{folder}/file"


@contextlib.contextmanager
def share(value: object) -> Iterator[str]:
    """Gives a path for `attach`, which holds for this block."""
    with contextlib.ExitStack() as stack:
        with system_errors(
            f"can't write the data that the processes share to {tempfile.gettempdir()}",
            "Set TMPDIR to a folder with room",
        ):
            joblib.dump(value, path := stack.enter_context(scratch_path()))
        del value  # It may be the last reference to the private copy.
        yield path


def attach(path: str) -> Any:
    """The object that was shared. It stays usable after the file is gone, and writes to its arrays stay private."""
    return joblib.load(path, mmap_mode="c")
