"""Held-out samples that are also in training.

A table with few distinct rows repeats itself by chance, so a split is judged by how often training repeats itself.
"""

import math

import numpy as np

from simulator.data.federated import FederatedData, Split
from simulator.data.lazy import Features
from simulator.notes import Notes

LEAST_SHARE, LEAST_COPIES = 0.02, 3
MOST_BYTES, CHUNK_BYTES = 2**31, 2**21


def check_copies(data: FederatedData, notes: Notes) -> None:
    train = _chosen(data, data.seen_rows)
    labels = _label_keys(data, train)
    for name, split in data.held_out.items():
        rows = _chosen(split, np.arange(len(split.y)))
        own = _label_keys(split, rows)
        # Where the labels tell the samples apart, no features need be read.
        ours, theirs = _among(own, labels), _among(labels, own)
        known = labels[theirs] + _keys(data.x, train[theirs])
        copies = int(_among(own[ours] + _keys(split.x, rows[ours]), known).sum())
        if copies < max(LEAST_COPIES, LEAST_SHARE * len(rows)):
            continue
        everything = np.concatenate([known, labels[~theirs] + _keys(data.x, train[~theirs])])
        chance = _chance(data.x, np.concatenate([train[theirs], train[~theirs]]), everything)
        margin = max(LEAST_SHARE + chance * (1 - chance), 4 * math.sqrt(chance * (1 - chance) / len(rows)))
        if (share := copies / len(rows)) >= chance + margin:
            notes.warn(
                f"{share:.0%} of the {name} samples ({copies:,} of {len(rows):,}) are also in training, "
                "with the same features and label, which flatters their scores"
            )


def _chosen(samples: FederatedData | Split, rows: np.ndarray) -> np.ndarray:
    """Each of the source's rows once, though a partition may repeat it; and of very large data, an even part."""
    assert samples.index is not None
    rows = rows[np.unique(samples.index[rows], return_index=True)[1]]
    return rows[:: 1 + len(rows) * _row_bytes(samples.x) // MOST_BYTES]


def _row_bytes(x: Features) -> int:
    return math.prod(x.shape[1:]) * x.dtype.itemsize


def _among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(others):
        return np.zeros(len(keys), bool)
    others = np.sort(others)
    return np.asarray(others[np.searchsorted(others, keys).clip(max=len(others) - 1)] == keys)


def _label_keys(samples: FederatedData | Split, rows: np.ndarray) -> np.ndarray:
    return _keys(samples.y if samples.target is None else samples.target, rows, seed=1)


def _keys(x: Features, rows: np.ndarray, seed: int = 0) -> np.ndarray:
    """A 64-bit hash of each row: the sum of its words, each times an odd random number."""
    word = np.dtype(f"u{math.gcd(_row_bytes(x), 4)}")
    factors = np.random.default_rng(seed).integers(2**63, size=_row_bytes(x) // word.itemsize, dtype=np.uint64) * 2 + 1
    keys, size = np.empty(len(rows), np.uint64), CHUNK_BYTES // _row_bytes(x) + 1
    for start in range(0, len(rows), size):
        chunk = np.ascontiguousarray(x[rows[start : start + size]])
        keys[start : start + size] = chunk.reshape(len(chunk), -1).view(word) @ factors
    return keys


def _chance(x: Features, rows: np.ndarray, keys: np.ndarray) -> float:
    """The share of fresh samples that would equal one of these training rows by chance."""
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    if 4 * len(firsts) >= len(keys) and _bits(x, rows[firsts]) > 2 * math.log2(len(keys)) + 10:
        return 0.0  # No two such rows are equal by chance: they were copied before the split.
    return float(counts[counts > 1].sum() / len(keys))


def _bits(x: Features, rows: np.ndarray) -> float:
    """How much it takes to tell these rows apart, in the features with many values. Flags and codes hang together."""
    some = np.asarray(x[rows[: min(1000, 16 + 4 * CHUNK_BYTES // _row_bytes(x))]])
    values = np.sort(np.nan_to_num(some.reshape(len(some), -1)), 0)
    starts = np.ones(values.shape, bool)
    starts[1:] = values[1:] != values[:-1]
    places = np.arange(len(values))[:, None]
    equal_before = places - np.maximum.accumulate(np.where(starts, places, 0), 0)
    agree = (2 * equal_before.sum(0) + 1) / (len(values) * (len(values) - 1) + 1)
    return float(-np.log2(agree[agree < 0.1]).sum())
