"""From CTPN's output for one picture to lines of text. Boxes are left, top, right and bottom, half-open."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.data.sources.scenes import STRIDE
from simulator.tasks.text import anchors

PROPOSAL_SCORE, NMS_IOU, NARROWEST = 0.7, 0.3, 32


class Linking(NamedTuple):
    likeness: float
    """The least vertical overlap, and ratio of heights, of two proposals of one line."""
    gap: int
    score: float
    aspect: float


def text_lines(output: Tensor, size: tuple[float, float], linking: Linking, refine: bool) -> np.ndarray:
    """Boxes and scores [L, 5], given the output [rows, columns, heights, 5] and the picture's size on the canvas."""
    boxes, scores, sides = _proposals(output.float().cpu(), size)
    lines = np.array(
        [
            _line(boxes[chain], scores[chain], sides[chain] if refine else None)
            for chain in chains(boxes, scores, linking)
        ]
    ).reshape(-1, 5)
    lines[:, :4] = lines[:, :4].clip(0, np.tile(size, 2))
    widths, heights = (lines[:, 2:4] - lines[:, :2]).T
    lines = lines[
        (lines[:, 4] > linking.score) & (widths > linking.aspect * heights) & (widths > NARROWEST) & (heights > 0)
    ]
    return lines[suppress(lines[:, :4], lines[:, 4])]


def _proposals(output: Tensor, size: tuple[float, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those that are left after NMS: their boxes, their scores, and where each puts the side of its line."""
    scores = output[..., :2].softmax(3)[..., 1]
    top, bottom = anchors.decode(output[..., 2], output[..., 3], *anchors.anchors(len(output), output.device))
    x = anchors.centres(output.shape[1], output.device).view(-1, 1).expand_as(top)
    fields = [x - STRIDE / 2, top.clamp(0, size[1]), x + STRIDE / 2, bottom.clamp(0, size[1])]
    table = torch.stack([*fields, scores, x + STRIDE * output[..., 4]], 3).double().numpy()
    table = table[(table[..., 4] > PROPOSAL_SCORE) & (table[..., 0] < size[0]) & (table[..., 3] > table[..., 1])]
    # Proposals of different columns never overlap.
    columns = [table[table[:, 0] == left] for left in np.unique(table[:, 0])]
    table = np.concatenate([table[:0], *(column[suppress(column[:, :4], column[:, 4])] for column in columns)])
    return table[:, :4], table[:, 4], table[:, 5]


def suppress(boxes: np.ndarray, scores: np.ndarray) -> list[int]:
    """Greedy non-maximum suppression: the boxes to keep, best first."""
    common, areas = intersections(boxes, boxes), area(boxes)
    clashes = common > NMS_IOU * (areas[:, None] + areas - common)
    kept, alive = [], np.ones(len(boxes), bool)
    for best in np.argsort(-scores, kind="stable").tolist():
        if alive[best]:
            kept.append(best)
            alive &= ~clashes[best]
    return kept


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def intersections(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    extents = np.minimum(some[:, None, 2:], others[:, 2:]) - np.maximum(some[:, None, :2], others[:, :2])
    return extents.clip(min=0).prod(2)


def chains(boxes: np.ndarray, scores: np.ndarray, linking: Linking) -> list[list[int]]:
    """The proposals of each line, from left to right."""
    if len(boxes) < 2:
        return []
    left, top, _, bottom = boxes.T
    smaller, larger = (each.outer(bottom - top, bottom - top) for each in (np.minimum, np.maximum))
    overlap = np.minimum.outer(bottom, bottom) - np.maximum.outer(top, top)
    ahead = left - left[:, None]
    follows = (
        (np.minimum(overlap / smaller, smaller / larger) >= linking.likeness) & (ahead > 0) & (ahead <= linking.gap)
    )
    distances = np.where(follows, ahead, np.inf)
    successors, predecessors = (follows & (distances == distances.min(axis, keepdims=True)) for axis in (1, 0))
    best = np.where(successors, scores, -1).argmax(1)
    linked = follows.any(1) & (scores >= np.where(predecessors, scores[:, None], -1).max(0)[best])
    found = [[start] for start in np.setdiff1d(np.flatnonzero(linked), best[linked]).tolist()]
    for chain in found:
        while linked[chain[-1]]:
            chain.append(int(best[chain[-1]]))
    return found


def _line(boxes: np.ndarray, scores: np.ndarray, sides: np.ndarray | None) -> list[float]:
    """Straight lines are fitted to the tops and to the bottoms, and read at the middles of the two end strips."""
    x = boxes[:, 0] - boxes[:, 0].mean()
    edges = boxes[:, [1, 3]]
    tops, bottoms = (edges.mean(0) + x[[0, -1], None] * (x @ edges) / (x @ x)).T
    left, right = (boxes[0, 0], boxes[-1, 2]) if sides is None else sides[[0, -1]]
    return [left, tops.min(), right, bottoms.max(), scores.mean()]
