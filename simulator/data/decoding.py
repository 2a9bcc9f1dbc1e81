"""Text files as people save them: UTF-8, UTF-16 or Windows-1252, with any line ends."""

import codecs
from pathlib import Path

from simulator.errors import ConfigError

# UTF-32's marks begin like UTF-16's, so they come first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path, limit: int) -> str:
    """The file's text, with \\n for every line end. `limit` is in bytes."""
    try:
        if (size := path.stat().st_size) > limit:
            raise ConfigError(f"{path}: has {size / 2**20:,.0f} MB, and the limit is {limit / 2**20:,.0f} MB")
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: can't be read: {error.strerror}") from None
    text = _decoded(content, path).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}: holds a zero byte, so it is not text")
    return text


def _decoded(content: bytes, path: Path) -> str:
    encoding = next((name for mark, name in MARKS.items() if content.startswith(mark)), None)
    # UTF-16 without a mark has a zero in most of its odd or even places.
    for name, zeros in (("utf-16-le", content[1:512:2]), ("utf-16-be", content[:512:2])):
        if encoding is None and 2 * zeros.count(0) > len(zeros):
            encoding = name
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        fault = f"{path}, line {line}: not valid {error.encoding.upper()}"
    # Windows-1252 text all but never holds a valid sequence of UTF-8.
    if encoding is None and not content.decode("utf-8", "ignore").isascii():
        raise ConfigError(f"{fault}, though other lines are. Save the file in one encoding")
    try:
        return content.decode(encoding or "cp1252")
    except UnicodeDecodeError:
        raise ConfigError(f"{fault}{'' if encoding else ' or Windows-1252'}. Save the file as UTF-8") from None
