"""Features that repeat the label, under other codes or in other units. A strong predictor is no such thing."""

from collections.abc import Sequence

import numpy as np

from simulator.data.federated import FederatedData

AGREEMENT = 0.98
# With fewer rows, in a class or in all, a feature of a wide table may agree by chance.
LEAST_IN_CLASS, LEAST_ROWS = 10, 30
MOST_CLASSES, MOST_IN_CLASS, MOST_ROWS, MOST_CELLS = 50, 200, 2000, 2**22
Gaps = Sequence[tuple[int, slice]]
"""Each feature that stands for an empty cell, with the features of its column."""


def repeating_label(data: FederatedData, task: str, gaps: Gaps = ()) -> np.ndarray:
    """The numbers of such features."""
    if data.x.ndim != 2 or task not in ("classification", "regression") or len(data.seen_rows) < LEAST_ROWS:
        return np.zeros(0, int)
    rows = np.random.default_rng(0).permutation(data.seen_rows)
    return _repeating_classes(data, rows, gaps) if data.target is None else _repeating_targets(data, data.target, rows)


def _values(data: FederatedData, rows: np.ndarray, gaps: Gaps) -> tuple[np.ndarray, np.ndarray]:
    """Of one class, and which of them count. Gaps are passed over, unless most are: then that is a value too."""
    values = np.asarray(data.x[rows], np.float32)
    filled = ~np.isnan(values)
    for gap, column in gaps:
        filled[values[:, gap] == 1, column] = False
    filled[:, [gap for gap, _ in gaps]] = True
    filled[:, filled.sum(0) < max(len(rows) // 2 + 1, LEAST_IN_CLASS)] = True
    return np.nan_to_num(values, nan=float(np.finfo(np.float32).min)), filled


def _repeating_classes(data: FederatedData, rows: np.ndarray, gaps: Gaps) -> np.ndarray:
    """Features with a value of their own in each class, or else flags that stand for one class each."""
    y, steady = data.y[rows], np.arange(data.x.shape[1])
    counts = np.bincount(y)
    classes = np.argsort(-counts, kind="stable")[: min(MOST_CLASSES, (counts >= LEAST_IN_CLASS).sum())]
    if len(classes) < 2 or (len(classes) < MOST_CLASSES and counts[classes].sum() < 0.9 * len(y)):
        return steady[:0]
    size = np.clip(MOST_CELLS // len(steady), LEAST_ROWS, MOST_IN_CLASS)
    usual = np.zeros((0, len(steady)), np.float32)
    for label in classes:
        values, counted = (each[:, steady] for each in _values(data, rows[y == label][:size], gaps))
        middle = np.sort(values, 0)[len(values) // 2]
        holds = (values == middle).mean(0, where=counted) >= AGREEMENT
        steady, usual = steady[holds], np.vstack([usual, middle])[:, holds]
        if not len(steady):
            return steady
    if (codes := (np.diff(np.sort(usual, 0), axis=0) != 0).all(0)).any():
        return steady[codes]
    raised = usual > usual.min(0)
    flags = raised.sum(0) == 1
    return steady[flags] if raised[:, flags].any(1).sum() >= len(classes) - 1 else steady[:0]


def _repeating_targets(data: FederatedData, target: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Features that rise, or fall, with nearly every rise of a target."""
    rows = rows[: np.clip(MOST_CELLS // data.x.shape[1], 2 * LEAST_ROWS, MOST_ROWS)]
    values, found = np.asarray(data.x[rows], np.float64), np.zeros(data.x.shape[1], bool)
    for own in target[rows].T[:MOST_CLASSES]:
        steps = np.diff(values[np.argsort(own, kind="stable")], axis=0)
        fewer, more = np.sort([(steps > 0).sum(0), (steps < 0).sum(0)], 0)
        found |= (more >= max(LEAST_ROWS / 2, len(np.unique(own)) / 2)) & (fewer <= (1 - AGREEMENT) * more)
    return np.flatnonzero(found)
