"""For runs up to version 0.3, which kept a sample of several tensors as one row of float32.

Each tensor was flattened, padded with NaN to the largest, and followed by its size on each ragged axis.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from simulator.data.columns import SAMPLES_A_CHUNK, Ragged, Tree, name_of
from simulator.data.inputs import Inputs, Leaf
from simulator.errors import ConfigError


def _places(x: Tree) -> Iterator[tuple[Leaf, int]]:
    start = 0
    for leaf in Inputs.of(x).leaves:
        yield leaf, start
        start += leaf.size + len(leaf.ragged)


def width_of(x: Tree) -> int:
    return sum(leaf.size + len(leaf.ragged) for leaf, _ in _places(x))


def layout_of(x: Tree) -> list[dict[str, Any]]:
    return [vars(leaf) | {"start": start} for leaf, start in _places(x)]


def scaling_by_tensor(saved: dict[str, Any], x: Tree, source: str) -> dict[str, Any]:
    if len(saved["shift"]) != width_of(x):
        raise ConfigError(f"{source}: its scaling is for samples with other tensors, or of other sizes")
    found: dict[str, Any] = {"shift": {}, "divisor": {}}
    for leaf, start in (each for each in _places(x) if each[0].kind in ("float", "pixels")):
        first = tuple(slice(1 if axis in leaf.pooled_axes else None) for axis in range(len(leaf.shape)))
        for key, by_name in found.items():
            by_name[name_of(leaf.path)] = np.reshape(saved[key][start : start + leaf.size], leaf.shape)[first]
    return found


def hash_of_rows(*splits: Tree) -> str:
    digest = hashlib.sha256()
    for part in (x[start : start + SAMPLES_A_CHUNK] for x in splits for start in range(0, len(x), SAMPLES_A_CHUNK)):
        blocks: list[Any] = []
        for own in part.columns.values():
            blocks += [own.padded(np.nan, own.largest), own.sizes[:, own.axes]] if isinstance(own, Ragged) else [own]
        digest.update(np.hstack([np.asarray(each, np.float32).reshape(len(part), -1) for each in blocks]).data)
    return digest.hexdigest()[:16]
