"""CTPN's anchors and what each should predict, for a whole batch and with no shape that depends on the boxes.

Anchors are [rows, columns, heights]. A box is cut into strips that fill their columns, so the IoU of a strip and an
anchor of its column is that of their vertical extents.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from simulator.data.sources.scenes import IGNORED, STRIDE, TEXT
from simulator.models.networks.ctpn import HEIGHTS

POSITIVE_IOU, SIDE_REACH = 0.7, 32


class Targets(NamedTuple):
    """Each is [B, rows, columns, heights]."""

    positive: Tensor
    usable: Tensor
    """Whether the anchor may be a negative, or be regressed without being positive."""
    crossing: Tensor
    """Whether it crosses the canvas's border."""
    iou: Tensor
    centre: Tensor
    height: Tensor
    side: Tensor
    near_side: Tensor


def centres(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) * STRIDE


def anchors(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Their centres [rows, 1, 1] and heights [heights]."""
    return centres(rows, device).view(-1, 1, 1), _heights(device)


@functools.cache
def _heights(device: torch.device) -> Tensor:
    """Copied to the device once, since a captured step can't."""
    return torch.tensor(HEIGHTS, dtype=torch.float32).to(device)


def encode(top: Tensor, bottom: Tensor, centre: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
    return ((top + bottom) / 2 - centre) / height, ((bottom - top).clamp(min=1e-3) / height).log()


def decode(shift: Tensor, stretch: Tensor, centre: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
    """The top and the bottom."""
    middle, half = centre + shift * height, stretch.clamp(max=8).exp() * height / 2
    return middle - half, middle + half


def assign(y: Tensor, rows: int, columns: int) -> Targets:
    """For the targets [B, 1 + G, 5] of `data.scenes`."""
    # Until each anchor has its box, tensors are [B, G, rows, columns, heights].
    left, top, right, bottom, kind = y[:, 1:, :, None, None, None].unbind(2)
    (centre, height), x = anchors(rows, y.device), centres(columns, y.device).view(-1, 1)
    overlap = (torch.minimum(bottom, centre + height / 2) - torch.maximum(top, centre - height / 2)).relu()
    iou = overlap / (bottom - top + height - overlap)
    covered = (left < x + STRIDE / 2) & (right > x - STRIDE / 2)
    numbers = torch.arange(rows * len(HEIGHTS), device=y.device).view(rows, 1, -1)
    is_best = numbers == iou.flatten(2).argmax(2)[:, :, None, None, None]
    # A strip's best anchor is its own, whichever other strip overlaps that anchor more.
    claim, box = ((iou + 2 * is_best) * (covered & (kind == TEXT))).max(1)
    ignored = (covered & (kind == IGNORED) & (2 * overlap > torch.minimum(bottom - top, height))).any(1)

    left, top, right, bottom = (y[:, 1:, k].gather(1, box.flatten(1)).view_as(box) for k in range(4))
    frame_width, frame_height = y[:, 0, :2, None, None, None].unbind(1)
    in_picture = (x - STRIDE / 2 < frame_width) & (centre - STRIDE / 2 < frame_height)
    to_side = torch.where(x - left <= right - x, left - x, right - x)
    return Targets(
        claim > POSITIVE_IOU,
        in_picture & ~ignored,
        ((centre < height / 2) | (centre + height / 2 > rows * STRIDE)).expand_as(box),
        torch.where(claim >= 2, claim - 2, claim),
        *encode(top, bottom, centre, height),
        to_side / STRIDE,
        to_side.abs() <= SIDE_REACH,
    )
