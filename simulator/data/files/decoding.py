"""Text files as people save them: UTF-8, UTF-16 or Windows-1252, with any line ends."""

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from simulator.errors import ConfigError

# UTF-32's marks begin like UTF-16's, so they come first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
PACKED = {b"PK\3\4": "a zip archive or a spreadsheet", b"\x1f\x8b": "compressed", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
BLOCK = 2**22


def read_text(path: Path, limit: int) -> str:
    with opened_text(path, encoding_of(path, limit)) as file:
        return file.read()


@contextlib.contextmanager
def opened_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """It gives \\n for every line end."""
    with _reading(path), path.open(encoding=encoding) as file:
        yield file


def encoding_of(path: Path, limit: int) -> str:
    """The encoding in which the whole file is valid text. `limit` is in bytes."""
    with _reading(path):
        if not path.is_file():
            raise ConfigError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")
        if (size := path.stat().st_size) > limit:
            raise ConfigError(f"{path}: has {size / 2**20:,.0f} MB, and the limit is {limit / 2**20:,.0f} MB")
        with path.open("rb") as file:
            start = file.read(512)
        if packed := next((kind for mark, kind in PACKED.items() if start.startswith(mark)), None):
            raise ConfigError(f"{path}: is {packed}, not text. Unpack it, or save it as text")
        marked = next((name for mark, name in MARKS.items() if start.startswith(mark)), None)
        # UTF-16 without a mark has a zero in most of its odd or even places.
        for name, places in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
            marked = marked or (name if 2 * places.count(0) > len(places) else None)
        if not marked and _is_ascii(path):
            return "utf-8"
        line, has_other_letters = _first_fault(path, marked or "utf-8")
        if line is None:
            return marked or "utf-8"
        if marked:
            raise ConfigError(f"{path}, line {line}: not valid {marked.removesuffix('-sig').upper()}. Is it cut short?")
        if has_other_letters:
            raise ConfigError(f"{path}, line {line}: not valid UTF-8, though other lines are. Save it in one encoding")
        if (line := _first_fault(path, "cp1252")[0]) is not None:
            raise ConfigError(f"{path}, line {line}: neither UTF-8 nor Windows-1252. Save the file as UTF-8")
        return "cp1252"


def _is_ascii(path: Path) -> bool:
    """It is several times quicker to tell than whether a file decodes."""
    with path.open("rb") as file:
        return all(block.isascii() and 0 not in block for block in iter(lambda: file.read(2**18), b""))


def _first_fault(path: Path, encoding: str) -> tuple[int | None, bool]:
    """The first line that doesn't decode, and whether valid letters beyond ASCII outnumber the faults."""
    lines, first, balance = 1, None, 0
    with path.open(encoding=encoding, errors="fedstack") as file:
        while text := file.read(BLOCK):
            if "\0" in text:
                line = lines + text.count("\n", 0, text.index("\0"))
                raise ConfigError(f"{path}, line {line}: holds a zero byte, so it is not text")
            if not text.isascii():
                balance += len(text) - len(text.encode("ascii", "ignore")) - 2 * text.count(_FAULT)
                if first is None and _FAULT in text:
                    first = lines + text.count("\n", 0, text.index(_FAULT))
            lines += text.count("\n")
    return first, balance >= 0


# No valid text holds a lone surrogate.
_FAULT = "\udfff"
codecs.register_error("fedstack", lambda error: (_FAULT, error.end))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None
