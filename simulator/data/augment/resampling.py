"""Stretching a window of each image of a batch, as two matrix products."""

import torch
from torch import Tensor


def resampled(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Bilinear, and antialiased where it shrinks. Images are [N, C, H, W], and so is the result.

    For each axis [N, 3]: the window's two ends, and the length that it gets from the result's edge on. Swapped ends
    mirror it. What lies beyond that length is zero.
    """
    height, width = images.shape[2:]
    across = images.flatten(1, 2) @ _weights(columns, width).mT
    return _weights(rows, height).unsqueeze(1) @ across.view(images.shape)


def _weights(windows: Tensor, size: int) -> Tensor:
    """What each pixel of the result takes from each of the source [N, size, size]."""
    start, end, length = windows[:, :, None, None].unbind(1)
    centres = torch.arange(size, device=windows.device) + 0.5
    step = (end - start) / length
    distances = (start + centres[:, None] * step - centres).abs() / step.abs().clamp(min=1)
    weights = (1 - distances).relu() * ((centres - start) * (centres - end) < 0)
    return weights * ((centres[:, None] < length) / weights.sum(2, keepdim=True).clamp(min=1e-6))
