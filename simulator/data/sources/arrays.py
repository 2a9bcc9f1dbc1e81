"""The user's arrays, checked: `x`, `y` and optionally `client`, and the same three with `_val` and `_test`."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from simulator.data.columns import Stored, Tree
from simulator.data.lazy import Lazy
from simulator.data.samples import Samples
from simulator.errors import ConfigError, nearest

SUFFIXES = {"train": "", "val": "_val", "test": "_test"}
KEYS = [stem + suffix for suffix in SUFFIXES.values() for stem in ("x", "y", "client")]


def check_key(key: str) -> None:
    """`x.NAME` is one of several tensors in `x`, and `y.NAME` in `y`."""
    if (key.partition(".")[0] if key[:1] in "xy" else key) not in KEYS:
        raise ConfigError(f"unknown array '{key}'. {nearest(key.removesuffix('_train'), KEYS)}")


def splits_of(arrays: Mapping[str, Stored]) -> dict[str, Samples]:
    """Trees have been checked already. Labels that are one are targets."""
    for key in arrays:
        check_key(key)
    splits = {split: _samples(arrays, suffix) for split, suffix in suffixes_in(arrays).items()}
    check_alike(splits)
    return splits


def suffixes_in(keys: Collection[str]) -> dict[str, str]:
    """Of each split that these arrays hold, which must have features and labels."""
    found = {
        split: suffix
        for split, suffix in SUFFIXES.items()
        if split == "train" or any(stem + suffix in keys for stem in ("x", "y", "client"))
    }
    if missing := [stem + suffix for suffix in found.values() for stem in ("x", "y") if stem + suffix not in keys]:
        raise ConfigError(f"the array '{missing[0]}' is missing")
    return found


def _samples(arrays: Mapping[str, Stored], suffix: str) -> Samples:
    x, of_y, of_client = arrays["x" + suffix], "y" + suffix, "client" + suffix
    x = x if isinstance(x, Lazy | Tree) else features(x, "x" + suffix)
    client = names(np.asarray(arrays[of_client]), of_client, len(x)) if of_client in arrays else None
    if isinstance(y := arrays[of_y], Tree):
        if len(y) != len(x):
            raise ConfigError(f"'{of_y}' must hold one value for each of {len(x)} samples, not for {len(y)}")
        return Samples(x, np.zeros(len(x), np.int64), client, y)
    return Samples(x, labels(np.asarray(y), of_y, len(x)), client)


def labels(values: np.ndarray, key: str, rows: int) -> np.ndarray:
    """Text, or one or more numbers for each sample, such as a mask. Whole numbers stay whole."""
    is_several = values.dtype.kind in "fiub" and values.shape[:1] == (rows,) and math.prod(values.shape[1:]) > 1
    if not is_several:
        if values.dtype.kind != "f" or values.shape not in ((rows,), (rows, 1)):
            return names(values, key, rows)
        values = values.reshape(rows)
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype.kind == "b" else values
    if (wrong := np.argwhere(~np.isfinite(values))).size:
        raise ConfigError(f"row {wrong[0, 0]} of '{key}' is {values[tuple(wrong[0])]}, not a finite number")
    return values.astype(np.float64) if values.ndim < 3 else values


def features(x: np.ndarray, key: str, first_row: int = 0) -> np.ndarray:
    if x.dtype.kind not in "fiub" or x.ndim == 0 or 0 in x.shape[1:]:
        raise ConfigError(f"'{key}' must hold a row of numbers for each sample, not {x.dtype} of shape {x.shape}")
    if x.ndim == 1:
        x = x[:, None]
    if x.dtype == np.uint64 and x.max(initial=0) >= 2**63:
        raise ConfigError(f"'{key}' holds {x.max()}, and torch's whole numbers end below 2^63")
    if x.dtype.kind != "f":
        return np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.int64)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    if len(x) and not np.isfinite([x.min(), x.max()]).all():
        row = np.argmin(np.isfinite(x).reshape(len(x), -1).all(1))
        raise ConfigError(f"row {first_row + row} of '{key}' holds NaN, infinity or a value too large for float32")
    return x


def names(values: np.ndarray, key: str, rows: int) -> np.ndarray:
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


def check_alike(splits: dict[str, Samples]) -> None:
    if (train := splits.get("train")) is None or not len(train.x):
        raise ConfigError("'x' holds no samples")
    for split, samples in splits.items():
        suffix = SUFFIXES[split]
        if samples.client is not None and train.client is None:
            raise ConfigError(f"there is 'client{suffix}' but no 'client'")
        for stem in ("x", "y", "client"):
            ours, theirs = getattr(train, stem), getattr(samples, stem)
            if theirs is not None and len(theirs) and describe(ours, stem == "x") != describe(theirs, stem == "x"):
                raise ConfigError(f"'{stem}' holds {describe(ours)}, but '{stem}{suffix}' holds {describe(theirs)}")


def describe(array: Stored, exact: bool = True) -> str:
    kind = "text" if array.dtype.kind == "U" else str(array.dtype) if exact else "numbers"
    return f"{kind} rows of shape {array.shape[1:]}" if array.ndim > 1 else kind
