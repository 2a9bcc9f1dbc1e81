"""Changes of colour, on images [N, C, H, W] from 0 to 1 with one channel or three. Amounts are [N, 1, 1, 1]."""

import torch
from torch import Tensor

# ITU-R BT.601.
RED, GREEN, BLUE = 0.299, 0.587, 0.114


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
