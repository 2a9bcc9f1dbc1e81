"""Columns that give the label away: ids, groups, dates, and its copies under other codes or in other units.

All are judged by their values, and a strong predictor is none of them. A table's rows come as a sample of runs.
"""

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
    if data.target is None:
        return _repeating_classes(data, rows, gaps)
    return _repeating_targets(data, np.asarray(data.target), rows)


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


# Fewer rows, or fewer values, may all differ or agree by chance.
ROWS_TO_TELL = 20
# A run of whole numbers this short may be years or ages, unless it starts at 0 or 1.
LONGEST_SCALE = 300
SURE = 5
"""Standard deviations above chance."""
FEW_CLASSES, SMALL_GROUP = 20, 50


def is_counter(values: np.ndarray, rows: np.ndarray, parts: np.ndarray) -> bool:
    """Whether whole numbers count the `rows`: through the table, or afresh in each of its `parts`."""
    if len(values) < ROWS_TO_TELL or (values.min() > 1 and rows[-1] < LONGEST_SCALE):
        return False
    counts = np.diff(values) == np.diff(rows)
    restarts = (parts[1:] != parts[:-1]) & ((values[1:] <= 1) | (np.diff(rows) > 1))
    return bool((counts | restarts).all() and values.max() >= ROWS_TO_TELL - 1)


def may_be_id(values: np.ndarray) -> bool:
    """Whether whole numbers all differ, and either run in the table's order or lie too close for that to be chance."""
    if len(values) < ROWS_TO_TELL or not (gaps := np.diff(np.sort(values))).all():
        return False
    steps = np.diff(values)
    ties_by_chance = len(values) / (2 * np.median(gaps))
    return bool((steps > 0).all() or (steps < 0).all() or ties_by_chance >= ROWS_TO_TELL)


def may_be_group(values: np.ndarray, labels: np.ndarray, are_numbers: bool) -> bool:
    """Whether rows that share a value share their label, as a patient's do. A quantity does so with near values too."""
    if (distinct := len(np.unique(values))) < ROWS_TO_TELL:
        return False
    order, size = _sorting(values), -(-len(values) // distinct)
    same = values[order[1:]] == values[order[:-1]]
    within = _likeness(labels, order[1:][same], order[:-1][same])
    if within < (0.3 if size <= SMALL_GROUP else 0.9):
        return False
    stand_together = np.count_nonzero(np.diff(values)) < distinct
    if not are_numbers or (within > 0.95 and stand_together):
        return True
    apart = values[order[size:]] != values[order[:-size]]
    return _likeness(labels, order[size:][apart], order[:-size][apart]) < within / 2


def drifts(times: np.ndarray, labels: np.ndarray) -> bool:
    """Whether rows that are near in time have like labels."""
    order = _sorting(times)
    return _likeness(labels, order[1:], order[:-1]) > 0.1


def _sorting(values: np.ndarray) -> np.ndarray:
    """Equal values come in random order, since the table may be sorted by its label."""
    return np.lexsort([np.random.default_rng(0).permutation(len(values)), values])


def _likeness(labels: np.ndarray, ones: np.ndarray, others: np.ndarray) -> float:
    """How alike the labels of these pairs of rows are: 1 if equal, and 0 if it may be chance."""
    names, codes = np.unique(labels[np.concatenate([ones, others])], return_inverse=True)
    if len(names) < 2:
        return 0.0
    first, second = codes.reshape(2, -1)
    if labels.dtype.kind == "U" or len(names) <= FEW_CLASSES:
        chance = np.square(np.bincount(codes) / len(codes)).sum()
        likeness = ((first == second).mean() - chance) / (1 - chance)
    else:
        likeness = 1 - np.square(first - second).mean() / (2 * codes.var())
    return float(likeness) if likeness * np.sqrt(len(ones)) >= SURE else 0.0
