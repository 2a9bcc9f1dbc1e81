"""Writing files so that a crash or a full disk leaves the old version or the new one, never a part."""

import contextlib
import csv
import errno
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from simulator.errors import RunError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"can't write {path}: {error.strerror or error}") from None


def replace_file(path: Path, content: bytes | str, synced: bool = True) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                if synced:
                    os.fsync(file.fileno())
            partial.replace(path)
            if synced:
                sync(path.parent)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def sync(path: Path) -> None:
    """Put a file's content, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems can't sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


class Appender:
    """A file that grows by whole records, each of which reaches the system at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            self._file = path.open("ab", buffering=0)

    def write(self, record: bytes) -> None:
        with writing(self._path):
            rest = memoryview(record)
            while rest:
                rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def for_spreadsheets(text: str) -> str:
    """A cell that a spreadsheet won't take for a formula."""
    is_number = re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", text)
    return f"'{text}" if re.match(r"\s*[-+=@]|[\t\r]", text) and not is_number else text


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    cells = ([for_spreadsheets(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()
