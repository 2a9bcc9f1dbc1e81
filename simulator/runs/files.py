"""Writing files so that a crash or a full disk leaves the old version or the new one, never a part."""

import contextlib
import csv
import errno
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from simulator.errors import system_errors

LONGEST_NAME = 255  # Bytes, on the usual file systems.


def writing(path: Path) -> Any:
    return system_errors(f"can't write {path}")


def fitting_name(stem: str, suffix: str = "") -> str:
    """A name for a file. A stem that is too long is cut, and told from others by a hash of all of it."""
    encoded = os.fsencode(stem)
    if len(encoded) + len(suffix) > LONGEST_NAME:
        stem = f"{encoded[:180].decode(errors='ignore')}+{hashlib.sha256(encoded).hexdigest()[:16]}"
    return stem + suffix


def replace_file(path: Path, content: bytes | str, synced: bool = True) -> None:
    partial = path.with_name(fitting_name(f".{path.name}", f".{os.getpid()}.partial"))
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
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
    def safe(cell: object) -> object:
        # Python 3.10 can neither write nor read a NUL.
        return for_spreadsheets(cell.replace("\0", r"\x00")) if isinstance(cell, str) else cell

    # The writer quotes a cell for the characters of its own line ending only, so it is given both.
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n").writerows(map(safe, row) for row in rows)
    return "".join(f"{line[:-2]}\n" for line in lines)
