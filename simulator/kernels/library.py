"""Loading the compiled library, and calling it."""

import ctypes
import functools
import hashlib
import importlib.util
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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


def call(name: str, *arguments: Tensor | ctypes.Structure | ctypes.Array[Any] | int | None) -> None:
    """A tensor goes as the address of its first number, so the caller answers for its type and layout."""
    if fault := getattr(_library(), name)(*map(_for_c, arguments)):
        raise _FAULTS[fault](f"in the kernel {name}")


def _for_c(value: Any) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_int64(value) if isinstance(value, int) else value if value is None else ctypes.byref(value)
