"""Loading the compiled library, and calling it."""

import ctypes
import functools
import hashlib
import importlib.util
import platform
from pathlib import Path

import torch

_LANES = {"AVX2": 8, "AVX512": 16}
_FAULTS = {1: MemoryError, 2: IndexError}


def sources_hash() -> int:
    """The build puts the same into the library, so that one from older sources is never called."""
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    return int(hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:7], 16)


@functools.cache
def _library() -> ctypes.CDLL | str:
    """Or why there is none."""
    lanes = _LANES.get(torch.backends.cpu.get_cpu_capability()) if platform.machine() == "x86_64" else 4
    if lanes is None:
        return "this processor lacks AVX2"
    if not ((spec := importlib.util.find_spec(f"{__package__}._lanes{lanes}")) and spec.origin):
        return "they were not built. Install GCC or Clang, and then fedstack again"
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return f"they can't be loaded: {error}"
    if ctypes.c_int.in_dll(library, "sources_hash").value != sources_hash():
        return "they were built from other sources. Install fedstack again"
    return library


def missing_because() -> str | None:
    return found if isinstance(found := _library(), str) else None


def address_of(kernel: str) -> int:
    return ctypes.cast(getattr(_library(), kernel), ctypes.c_void_p).value or 0


def call(name: str, *words: int) -> None:
    """Each argument is an address or a count, so the caller answers for types and layouts."""
    if fault := getattr(_library(), name)(*map(ctypes.c_int64, words)):
        raise _FAULTS[fault]("in a compiled kernel")
