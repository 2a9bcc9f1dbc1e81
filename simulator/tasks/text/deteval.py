"""DetEval (Wolf and Jolion, 2006), by the rules of the ICDAR 2013 competition's script."""

from typing import NamedTuple

import numpy as np

from simulator.tasks.text.lines import area, intersections

RECALL, PRECISION, SPLIT_CREDIT = 0.8, 0.4, 0.8


class Tally(NamedTuple):
    recalled: float
    precise: float
    truths: int
    detections: int


def tally(truths: np.ndarray, ignored: np.ndarray, detections: np.ndarray) -> Tally:
    """The credits of one picture. Boxes are [N, 4], with right and bottom inside."""
    truths, ignored, detections = (np.reshape(boxes, (-1, 4)) + [0, 0, 1, 1] for boxes in (truths, ignored, detections))  # noqa: RUF005
    detections = detections[~(intersections(ignored, detections) > PRECISION * area(detections)).any(0)]
    common = intersections(truths, detections)
    r, p, touching = common / area(truths)[:, None], common / area(detections), common > 0

    middles, diagonals = (
        [function(boxes[:, :2], boxes[:, 2:]) for boxes in (truths, detections)]
        for function in (lambda a, b: (a + b) / 2, lambda a, b: np.hypot(*(b - a).T))
    )
    near = 2 * np.linalg.norm(middles[0][:, None] - middles[1], axis=2) < diagonals[0][:, None] + diagonals[1]
    alone = (touching.sum(1, keepdims=True) == 1) & (touching.sum(0) == 1)
    pairs = (r >= RECALL) & (p >= PRECISION) & alone & near
    free_truths, free_detections = ~pairs.any(1), ~pairs.any(0)
    recalled = precise = float(pairs.sum())

    for truth in np.flatnonzero(free_truths & (touching.sum(1) >= 2)):
        parts = free_detections & (p[truth] >= PRECISION)
        if round(r[truth, parts].sum(), 4) >= RECALL:
            credit = 1 if parts.sum() == 1 else SPLIT_CREDIT
            recalled, precise = recalled + credit, precise + credit * parts.sum()
            free_truths[truth] = free_detections[parts] = False
    for detection in np.flatnonzero(free_detections & (touching.sum(0) >= 2)):
        parts = free_truths & (r[:, detection] >= RECALL)
        if round(p[parts, detection].sum(), 4) >= PRECISION:
            recalled, precise = recalled + parts.sum(), precise + 1
            free_truths[parts] = False
    return Tally(recalled, precise, len(truths), len(detections))


def rates(totals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From a `Tally`'s fields, added up or averaged over pictures."""

    def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return above / np.where(below > 0, below, 1)

    precision, recall = ratio(totals["precise"], totals["detections"]), ratio(totals["recalled"], totals["truths"])
    return {"precision": precision, "recall": recall, "f1": ratio(2 * precision * recall, precision + recall)}
