"""A NumPy archive with `x`, `y` and optionally `client`, and the same three with `_val` and `_test`."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from simulator.choices import Fraction, option
from simulator.data.files import cache
from simulator.data.lazy import Features
from simulator.data.reader import NEW_RUN, OwnData, Purpose
from simulator.data.samples import Source
from simulator.data.sources import arrays
from simulator.data.sources.trees import with_trees
from simulator.errors import ConfigError, naming, refusing

# As Keras and MedMNIST name their arrays.
ALIASES = {f"{stem}_train": stem for stem in ("x", "y", "client")} | {
    f"{split}_{name}": stem + suffix
    for split, suffix in arrays.SUFFIXES.items()
    for name, stem in (("images", "x"), ("labels", "y"))
}
PFLLIB = (
    "In PFLlib's form, train/0.npz and so on each hold a pickled dictionary, and pickles can run code, so they are not "
    "read. If you trust them, load each with numpy.load(file, allow_pickle=True)['data'].item(), and save all in one "
    "file as x, y, client, x_test, y_test and client_test. docs/formats.md has the lines for that"
)
MOST_SAMPLES = 250_000_000
MOST_BYTES = 2**31
"""Of what must be in memory whole: one sample, or an array of labels or ids."""


@option("data=npz")
class Npz(OwnData):
    path: str
    positive: str | None
    test_fraction: Fraction

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        with naming(f"data.path={self.path}"):
            found, inputs = with_trees(_arrays(Path(self.path).expanduser()))
            splits = arrays.splits_of(found)
        return Source(splits, test_fraction=self.test_fraction, positive=self.positive, inputs=inputs)


class _Header(NamedTuple):
    name: str
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _arrays(path: Path) -> dict[str, Features]:
    if any((path / "train").glob("*.npz")):
        raise ConfigError(f"is a folder, not a file. {PFLLIB}")
    if not path.is_file():
        raise ConfigError("is a folder, not a file" if path.is_dir() else "no such file")
    if not zipfile.is_zipfile(path):
        raise ConfigError("not a whole npz archive; write one with numpy.savez(path, x=..., y=...)")
    found: dict[str, Features] = {}
    with refusing("can't be read"), zipfile.ZipFile(path) as archive:
        for key, (member, header) in _members(archive).items():
            with archive.open(member) as file:
                if key[0] == "x" and member.file_size > cache.IN_MEMORY:
                    found[key] = cache.joined(_chunks(file, header.name))
                else:
                    found[key] = np.lib.format.read_array(file, allow_pickle=False)
    return found


def _members(archive: zipfile.ZipFile) -> dict[str, tuple[zipfile.ZipInfo, _Header]]:
    """By our name for each array. Whatever their headers show to be wrong is refused before any is unpacked."""
    members: dict[str, tuple[zipfile.ZipInfo, _Header]] = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name == "data" and len(archive.infolist()) == 1:
            with archive.open(member) as file:
                if _header(file, name).dtype.hasobject:
                    raise ConfigError(f"holds Python objects. {PFLLIB}")
        stem, dot, path = name.partition(".")
        arrays.check_key(key := ALIASES.get(stem, stem) + dot + path)
        if key in members:
            raise ConfigError(f"holds both '{members[key][1].name}' and '{name}', which stand for the same array")
        with archive.open(member) as file:
            header = _header(file, name)
            if header.dtype.hasobject:
                raise ConfigError(f"'{name}' holds Python objects; save it as numbers or with .astype(str)")
            if file.tell() + math.prod(header.shape) * header.dtype.itemsize > member.file_size:
                raise ConfigError(f"can't be read ('{name}' is shorter than its shape {header.shape} says)")
        members[key] = member, header
    _check_shapes({key: header for key, (_, header) in members.items()})
    return members


def _header(file: IO[bytes], name: str) -> _Header:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return _Header(name, *read(file))


def _check_shapes(headers: dict[str, _Header]) -> None:
    arrays.suffixes_in({key.partition(".")[0] for key in headers})
    for key, x in ((key, header) for key, header in headers.items() if key[0] == "x"):
        suffix, dot, path = key[1:].partition(".")
        first = headers.get("x" + dot + path, x)
        if not x.shape:
            raise ConfigError(f"'{x.name}' must hold a row of numbers for each sample, not {x.dtype} of shape ()")
        rows = x.shape[0]
        for own in (headers[stem + suffix] for stem in ("y", "client") if stem + suffix in headers):
            if own.shape[:1] != (rows,):
                raise ConfigError(f"'{own.name}' must hold one value for each of {rows} samples, not shape {own.shape}")
            _check_size(f"'{own.name}'", rows * own.row_bytes)
        if rows and (x.shape[1:] or (1,)) != (first.shape[1:] or (1,)):
            shapes = f"rows of shape {first.shape[1:]}, but '{x.name}' holds {x.dtype} rows of shape {x.shape[1:]}"
            raise ConfigError(f"'{first.name}' holds {first.dtype} {shapes}")
        if rows > MOST_SAMPLES:
            raise ConfigError(f"'{x.name}' has {rows:,} samples, and the limit is {MOST_SAMPLES:,}")
        _check_size(f"one sample of '{x.name}'", x.row_bytes)


def _check_size(what: str, size: int) -> None:
    if size > MOST_BYTES:
        raise ConfigError(f"{what} unpacks to {size / 2**30:,.1f} GB, and the limit is {MOST_BYTES // 2**30} GB")


def _chunks(file: IO[bytes], name: str) -> Iterator[np.ndarray]:
    """The rows of a large array, a few at a time."""
    header = _header(file, name)
    if header.by_columns:
        raise ConfigError(f"'{name}' is large, so it must hold numbers by rows; save numpy.ascontiguousarray({name})")
    (rows, *shape), size = header.shape, 2**25 // header.row_bytes + 1
    for start in range(0, rows, size):
        count = min(size, rows - start)
        chunk = np.frombuffer(file.read(count * header.row_bytes), header.dtype)
        yield arrays.features(chunk.reshape(count, *shape), name, start)
