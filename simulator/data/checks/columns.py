"""Columns by which a model could know a row's label without learning anything: ids, groups and dates.

All are judged by their values. Rows come as a sample of runs, each in the table's order.
"""

import numpy as np

# Fewer rows, or fewer values, may all differ or agree by chance.
ROWS_TO_TELL = 20
# A run of whole numbers this short may be years or ages, unless it starts at 0 or 1.
LONGEST_SCALE = 300
SURE = 5
"""Standard deviations above chance."""
MOST_CLASSES, SMALL_GROUP = 20, 50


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
    if labels.dtype.kind == "U" or len(names) <= MOST_CLASSES:
        chance = np.square(np.bincount(codes) / len(codes)).sum()
        likeness = ((first == second).mean() - chance) / (1 - chance)
    else:
        likeness = 1 - np.square(first - second).mean() / (2 * codes.var())
    return float(likeness) if likeness * np.sqrt(len(ones)) >= SURE else 0.0
