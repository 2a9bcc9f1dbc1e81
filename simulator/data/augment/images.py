"""Changes of a batch of images [N, C, H, W]: stretching a window of each, as two matrix products, and of colour.

Colours are from 0 to 1, in one channel or three, and each image has its own amount [N, 1, 1, 1].
"""

import torch
from torch import Tensor

# ITU-R BT.601.
RED, GREEN, BLUE = 0.299, 0.587, 0.114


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


def grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    return RED * images[:, :1] + GREEN * images[:, 1:2] + BLUE * images[:, 2:]


def jittered(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    """Three factors, and a turn of the hue as a share of the circle."""
    images = (images * brightness).clamp(0, 1)
    images = torch.lerp(grey(images).mean((2, 3), keepdim=True), images, contrast).clamp(0, 1)
    if images.shape[1] == 1:
        return images
    return _turned(torch.lerp(grey(images), images, saturation).clamp(0, 1), hue)


def _turned(images: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-12) + 6 * turn
    places = (sixths + torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)) % 6
    return value - chroma * torch.minimum(places, 4 - places).clamp(0, 1)
