"""Arrays that may not fit in memory. A large one is written to the user's cache, and mapped from there."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simulator.data.lazy import Features, Lazy
from simulator.errors import ConfigError, system_errors

IN_MEMORY = 2**30


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("FEDSTACK_CACHE") or pooch.os_cache("fedstack")).expanduser().absolute()


@dataclass(frozen=True)
class Mapped:
    """Raw samples in a file that is named by their hash."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def digest(self) -> str:
        return self.path.name

    def load(self, numbers: np.ndarray) -> np.ndarray:
        # Mapped anew each time, so that the pages which have been read don't pile up in this process.
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r").reshape(-1, *self.shape)[numbers])
        except (OSError, ValueError, IndexError) as error:
            raise ConfigError(f"{self.path}: the cached samples have been changed or removed ({error})") from None

    def features(self) -> Features:
        size = self.path.stat().st_size
        lazy = Lazy(self, np.arange(size // (self.dtype.itemsize * int(np.prod(self.shape)))))
        return lazy if size > IN_MEMORY else np.asarray(lazy)


def joined(chunks: Iterable[np.ndarray]) -> Features:
    """One or more chunks [n, ...] of samples of one shape and type, end to end."""
    found = stored(chunks)
    return found.features() if isinstance(found, Mapped) else found


def stored(chunks: Iterable[np.ndarray]) -> np.ndarray | Mapped:
    rest, held, size = iter(chunks), [], 0
    for chunk in rest:
        held.append(chunk)
        if (size := size + chunk.nbytes) > IN_MEMORY:
            return cached(_drained(held, rest))
    return held[0] if len(held) == 1 else np.concatenate(held)


def _drained(held: list[np.ndarray], rest: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    while held:
        yield held.pop(0)
    yield from rest


def cached(chunks: Iterable[np.ndarray]) -> Mapped:
    folder, digest = cache_folder() / "arrays", hashlib.sha256()
    with contextlib.ExitStack() as stack:
        with caching(folder):
            folder.mkdir(parents=True, exist_ok=True)
            partial = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="partial-", dir=folder))) / "samples"
            file = stack.enter_context(partial.open("wb"))
        for chunk in chunks:
            content: Any = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
            digest.update(content)
            with caching(folder):
                file.write(content)
        with caching(folder):
            file.flush()
            os.fsync(file.fileno())
            return Mapped(partial.replace(folder / digest.hexdigest()), chunk.shape[1:], chunk.dtype)


def caching(folder: Path) -> contextlib.AbstractContextManager[None]:
    return system_errors(f"can't write to {folder}", "Set FEDSTACK_CACHE to a folder with room", ConfigError)
