"""A NumPy archive with `x`, `y` and optionally `client`, and the same three with `_val` and `_test`."""

import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from simulator.data.files import cache
from simulator.data.lazy import Features
from simulator.data.samples import Source
from simulator.data.sources import arrays
from simulator.data.sources.reader import Reader
from simulator.errors import ConfigError, one_line


@dataclass(frozen=True)
class Npz(Reader):
    path: str
    positive: str | None
    test_fraction: float

    def read(self) -> Source:
        try:
            splits = arrays.splits_of(_arrays(Path(self.path).expanduser()))
        except ConfigError as error:
            raise ConfigError(f"data.path={self.path}: {error}") from None
        return Source(splits, test_fraction=self.test_fraction, positive=self.positive)


def _arrays(path: Path) -> dict[str, Features]:
    if not path.is_file():
        raise ConfigError("is a folder, not a file" if path.is_dir() else "no such file")
    if not zipfile.is_zipfile(path):
        raise ConfigError("not a whole npz archive; write one with numpy.savez(path, x=..., y=...)")
    found: dict[str, Features] = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in archive.files:
                arrays.check_key(key)
                if key[0] == "x" and archive.zip and archive.zip.getinfo(f"{key}.npy").file_size > cache.IN_MEMORY:
                    with archive.zip.open(f"{key}.npy") as member:
                        found[key] = cache.joined(_chunks(member, key))
                else:
                    found[key] = np.asarray(archive[key])
    except ConfigError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        if "allow_pickle" in str(error):
            raise ConfigError(f"'{key}' holds Python objects; save it as numbers or with .astype(str)") from None
        raise ConfigError(f"can't be read ({one_line(error)})") from None
    return found


def _chunks(member: IO[bytes], key: str) -> Iterator[np.ndarray]:
    """The rows of a large array, a few at a time."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    (rows, *shape), by_columns, dtype = read_header(member)
    if by_columns or dtype.hasobject:
        raise ConfigError(f"'{key}' is large, so it must hold numbers by rows; save numpy.ascontiguousarray({key})")
    size = 2**25 // (math.prod(shape) * dtype.itemsize) + 1
    for start in range(0, rows, size):
        count = min(size, rows - start)
        chunk = np.frombuffer(member.read(count * math.prod(shape) * dtype.itemsize), dtype)
        yield arrays.features(chunk.reshape(count, *shape), key, start)
