"""Samples that stand several times, with the same features and label. No score should count one that was trained on.

A table with few distinct rows repeats itself by chance, and such repeats are fair to score. So a split is judged by
how often training repeats itself.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simulator.data import channels
from simulator.data.columns import Column, Ragged, Stored, Tree, columns_of, ranges
from simulator.data.federated import FederatedData, Split
from simulator.data.lazy import Features
from simulator.data.samples import Purpose, Samples
from simulator.errors import ConfigError
from simulator.notes import Notes

LEAST_SHARE, LEAST_COPIES = 0.02, 3
# Fewer distinct rows may be a few kinds of row, however many features they have.
MANY_KINDS = 50
CHUNK_BYTES = 2**21


def sample_keys(samples: FederatedData | Split | Samples, labels: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each sample, which is the same in any file. `labels` names the class numbers."""
    if samples.target is not None:
        return _keys(samples.x) + _keys(samples.target, seed=1)
    of_labels = np.array([zlib.crc32(str(label).encode(errors="replace")) for label in labels.tolist()], np.uint32)
    return _keys(samples.x) + _keys(of_labels[:, None], seed=1)[samples.y.clip(min=0)]  # Some may have no label.


def trained_keys(data: FederatedData) -> np.ndarray:
    return sample_keys(data, data.labels)[np.union1d(data.seen_rows, data.server_rows)]


def with_copies_grouped(samples: Samples, labels: np.ndarray, notes: Notes) -> Samples:
    """So that a split leaves all copies of a sample on one side, as it does a group's rows."""
    keys = sample_keys(samples, labels)
    distinct, group = np.unique(keys, return_inverse=True)
    if len(distinct) == len(keys) or not _are_unique(samples.x, keys):
        return samples
    notes.info(
        f"{len(keys) - len(distinct):,} samples are copies of others, so each stays in the split of its original"
    )
    if samples.group is not None:
        from scipy.sparse import coo_array, csgraph

        given = len(distinct) + np.unique(samples.group, return_inverse=True)[1]
        links = coo_array((np.ones(len(keys), bool), (group, given)), (given.max() + 1,) * 2)
        group = csgraph.connected_components(links, directed=False)[1][group]
    return replace(samples, group=group)


def without_copies(data: FederatedData, purpose: Purpose, notes: Notes) -> FederatedData:
    """Without the held-out samples that are also in training."""
    assert data.index is not None
    if not data.held_out:
        return data
    rows = np.union1d(data.seen_rows, data.server_rows)
    rows = rows[np.unique(data.index[rows], return_index=True)[1]]  # A partition may repeat a sample.
    trained, held_out = sample_keys(data, data.labels)[rows], dict(data.held_out)
    for name, split in data.held_out.items():
        copies = np.isin(sample_keys(split, data.labels), trained)
        if not copies.any() or not (_are_unique(data.x, trained, rows) or _are_too_many(copies, trained)):
            continue
        fault = f"{copies.sum():,} of the {len(copies):,} {name} samples are also in training"
        if purpose.mends(fault, "they are not scored", notes):
            held_out[name] = _rest(split, copies, name)
    return replace(data, held_out=held_out)


def without_trained(data: FederatedData, runs: Sequence[np.ndarray], notes: Notes) -> FederatedData:
    """Without the held-out samples that other runs have trained on, given each run's keys."""
    held_out = dict(data.held_out)
    for name, split in data.held_out.items():
        if (copies := np.any([among_trained(split, data.labels, keys) for keys in runs], 0)).any():
            notes.info(
                f"{copies.sum():,} of the {len(copies):,} {name} samples were trained on, so they are not scored"
            )
            held_out[name] = _rest(split, copies, name)
    return replace(data, held_out=held_out)


def among_trained(samples: Split | Samples, labels: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Which samples have these keys. Where samples repeat by chance, that takes all the keys, and each counts once."""
    keys = sample_keys(samples, labels)
    if not (copies := np.isin(keys, trained)).any() or _are_unique(samples.x, keys):
        return copies
    order, trained = np.argsort(keys, kind="stable"), np.sort(trained)
    earlier = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    copies[order] = earlier < np.searchsorted(trained, keys[order], "right") - np.searchsorted(trained, keys[order])
    return copies & (copies.sum() == len(trained))


def _rest(split: Split, copies: np.ndarray, name: str) -> Split:
    if copies.all():
        raise ConfigError(f"every {name} sample is also a training sample, so there is nothing to score. Give others")
    return split[~copies]


def _are_too_many(copies: np.ndarray, trained: np.ndarray) -> bool:
    """Whether more held-out samples equal a training sample than chance explains."""
    counts = np.unique(trained, return_counts=True)[1]
    chance = counts[counts > 1].sum() / len(trained)
    margin = max(LEAST_SHARE + chance * (1 - chance), 4 * math.sqrt(chance * (1 - chance) / len(copies)))
    return bool(copies.sum() >= LEAST_COPIES and copies.mean() >= chance + margin)


def _are_unique(x: Stored, keys: np.ndarray, rows: np.ndarray | None = None) -> bool:
    """Whether no two samples like these would be equal by chance. The `keys` are those of `rows`, or of all."""
    firsts = np.unique(keys, return_index=True)[1]
    if 4 * len(firsts) < len(keys) and len(firsts) < MANY_KINDS:
        return False
    chosen = firsts if rows is None else rows[firsts]
    return sum(_bits(column, chosen) for column in columns_of(x).values()) > 2 * math.log2(len(keys)) + 10


def _row_bytes(x: Features) -> int:
    return math.prod(x.shape[1:]) * x.dtype.itemsize


def _keys(x: Stored | Ragged, seed: int = 0) -> np.ndarray:
    """A 64-bit hash of each row: the sum of its words, each times an odd random number."""
    if isinstance(x, Tree):
        paths = {path: zlib.crc32(repr((seed, path)).encode()) for path in x.columns}
        return np.stack([_keys(x.columns[path], own) for path, own in paths.items()]).sum(0, np.uint64)
    if isinstance(x, Ragged):
        return np.concatenate([_ragged_keys(part, seed) for part in x.chunks()] or [np.zeros(0, np.uint64)])
    word = np.dtype(f"<u{math.gcd(_row_bytes(x), 4)}")
    factors = np.random.PCG64(seed).random_raw(_row_bytes(x) // word.itemsize) | np.uint64(1)
    keys, size = np.empty(len(x), np.uint64), CHUNK_BYTES // _row_bytes(x) + 1
    for start in range(0, len(x), size):
        chunk = np.asarray(x[start : start + size])
        chunk = np.ascontiguousarray(channels.moved_first(chunk) if channels.are_last(chunk) else chunk)
        keys[start : start + size] = chunk.reshape(len(chunk), -1).view(word) @ factors
    return keys


def _ragged_keys(x: Ragged, seed: int) -> np.ndarray:
    counts, values = x.sizes.prod(1), x.flat()
    factors = np.random.PCG64(seed).random_raw(counts.max()) | np.uint64(1)
    terms = values.view(f"<u{values.itemsize}") * factors[ranges(0 * counts, counts)]
    totals = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
    return np.diff(totals[np.cumsum([0, *counts])]) + _keys(x.sizes, seed + 1)


def _bits(x: Column, rows: np.ndarray) -> float:
    """How much it takes to tell these rows apart, in the features with many values. Flags and codes hang together."""
    size = math.prod(x.largest) * x.dtype.itemsize if isinstance(x, Ragged) else _row_bytes(x)
    part = x[rows[: min(1000, 16 + 4 * CHUNK_BYTES // size)]]
    some = part.padded(0) if isinstance(part, Ragged) else np.asarray(part)
    values = np.sort(np.nan_to_num(some.reshape(len(some), -1)), 0)
    starts = np.ones(values.shape, bool)
    starts[1:] = values[1:] != values[:-1]
    places = np.arange(len(values))[:, None]
    equal_before = places - np.maximum.accumulate(np.where(starts, places, 0), 0)
    agree = (2 * equal_before.sum(0) + 1) / (len(values) * (len(values) - 1) + 1)
    return float(-np.log2(agree[agree < 0.1]).sum())
