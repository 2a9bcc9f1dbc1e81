"""Text files as people save them: UTF-8, UTF-16 or Windows-1252, with any line ends."""

import contextlib
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from simulator.errors import ConfigError, system_errors

PACKED = (b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")


def read_text(path: Path, limit: int) -> str:
    with opened_text(path, encoding_of(path, limit)) as file:
        return file.read()


@contextlib.contextmanager
def opened_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """It gives \\n for every line end."""
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ConfigError(f"{path}, line {line}: is not valid {encoding}. Save the whole file as UTF-8") from None


def encoding_of(path: Path, limit: int) -> str:
    """`limit` is in bytes. Libraries that guess by statistics take some small UTF-8 tables for Windows-1252."""
    if not path.is_file():
        raise ConfigError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")
    if (size := path.stat().st_size) > limit:
        raise ConfigError(f"{path}: has {size / 2**20:,.0f} MB, and the limit is {limit / 2**20:,.0f} MB")
    letters = faults = 0
    with system_errors(f"{path}: can't be read", kind=ConfigError), path.open("rb") as file:
        if (marked := json.detect_encoding(file.peek(4))) != "utf-8":
            return marked
        while block := file.read(2**20) + file.readline(2**20):
            if 0 in block or (file.tell() == len(block) and block.startswith(PACKED)):
                raise ConfigError(f"{path}: is not text. If it is an archive or a spreadsheet, unpack or export it")
            if not block.isascii():
                valid = block.decode(errors="ignore")
                letters += len(valid) - len(valid.encode("ascii", "ignore"))
                faults += len(block) - len(valid.encode())
    return "windows-1252" if faults > letters else "utf-8"


def plain_name(name: str) -> str:
    if name.isascii():
        return " ".join(name.lower().split())
    return " ".join(unicodedata.normalize("NFKC", name).replace("\u200b", "").replace("\ufeff", "").casefold().split())
