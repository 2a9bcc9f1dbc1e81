"""A NumPy archive with `x`, `y` and optionally `client`, and the same three with `_val` and `_test`."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simulator.data.reader import Reader, Samples, Source
from simulator.errors import ConfigError, nearest, one_line

SUFFIXES = {"train": "", "val": "_val", "test": "_test"}
KEYS = [stem + suffix for suffix in SUFFIXES.values() for stem in ("x", "y", "client")]


@dataclass(frozen=True)
class Npz(Reader):
    path: str
    test_fraction: float

    def read(self) -> Source:
        try:
            arrays = _arrays(Path(self.path).expanduser())
            splits = {
                split: _samples(arrays, suffix)
                for split, suffix in SUFFIXES.items()
                if split == "train" or any(stem + suffix in arrays for stem in ("x", "y", "client"))
            }
            _check_alike(splits)
        except ConfigError as error:
            raise ConfigError(f"data.path={self.path}: {error}") from None
        return Source(splits, test_fraction=self.test_fraction)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise ConfigError("is a folder, not a file" if path.is_dir() else "no such file")
    if not zipfile.is_zipfile(path):
        raise ConfigError("not a whole npz archive; write one with numpy.savez(path, x=..., y=...)")
    arrays = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in archive.files:
                if key not in KEYS:
                    raise ConfigError(f"unknown array '{key}'. {nearest(key.removesuffix('_train'), KEYS)}")
                arrays[key] = np.asarray(archive[key])
    except ConfigError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        if "allow_pickle" in str(error):
            raise ConfigError(f"'{key}' holds Python objects; save it as numbers or with .astype(str)") from None
        raise ConfigError(f"can't be read ({one_line(error)})") from None
    return arrays


def _samples(arrays: dict[str, np.ndarray], suffix: str) -> Samples:
    for stem in ("x", "y"):
        if stem + suffix not in arrays:
            raise ConfigError(f"the array '{stem}{suffix}' is missing")
    x = _features(arrays["x" + suffix], "x" + suffix)
    y, client = (
        _names(arrays[key], key, len(x)) if key in arrays else None for key in ("y" + suffix, "client" + suffix)
    )
    assert y is not None
    return Samples(x, y, client)


def _features(x: np.ndarray, key: str) -> np.ndarray:
    if x.dtype.kind not in "fiub" or x.ndim == 0 or 0 in x.shape[1:]:
        raise ConfigError(f"'{key}' must hold a row of numbers for each sample, not {x.dtype} of shape {x.shape}")
    if x.ndim == 1:
        x = x[:, None]
    if x.dtype.kind != "f":
        return np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.int64)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    if len(x) and not np.isfinite([x.min(), x.max()]).all():
        row = np.argmin(np.isfinite(x).reshape(len(x), -1).all(1))
        raise ConfigError(f"row {row} of '{key}' holds NaN, infinity or a value too large for float32")
    return x


def _names(values: np.ndarray, key: str, rows: int) -> np.ndarray:
    """Labels or client ids, as int64 or as text."""
    if values.shape not in ((rows,), (rows, 1)):
        raise ConfigError(f"'{key}' must hold one value for each of {rows} samples, not shape {values.shape}")
    values = values.reshape(rows)
    if values.dtype.kind in "SU":
        return np.char.decode(values, "utf-8", "backslashreplace") if values.dtype.kind == "S" else values
    if values.dtype.kind not in "fiub":
        raise ConfigError(f"'{key}' must hold whole numbers or text, not {values.dtype}")
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64, copy=False)
    if (wrong := np.flatnonzero(whole != values)).size:
        raise ConfigError(f"row {wrong[0]} of '{key}' is {values[wrong[0]]}, not a whole number or text")
    return whole


def _check_alike(splits: dict[str, Samples]) -> None:
    train = splits["train"]
    if not len(train.x):
        raise ConfigError("'x' holds no samples")
    for split, samples in splits.items():
        suffix = SUFFIXES[split]
        if samples.client is not None and train.client is None:
            raise ConfigError(f"there is 'client{suffix}' but no 'client'")
        for stem in ("x", "y", "client"):
            ours, theirs = getattr(train, stem), getattr(samples, stem)
            if theirs is not None and len(theirs) and _describe(ours) != _describe(theirs):
                raise ConfigError(f"'{stem}' holds {_describe(ours)}, but '{stem}{suffix}' holds {_describe(theirs)}")


def _describe(array: np.ndarray) -> str:
    kind = "text" if array.dtype.kind == "U" else str(array.dtype)
    return f"{kind} rows of shape {array.shape[1:]}" if array.ndim > 1 else kind
