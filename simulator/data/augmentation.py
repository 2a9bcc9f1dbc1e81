"""Augmenting images as batched tensors. All draws are made on the host, from a key for each sample."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.randomness import uniform

# Random erasing (Zhong et al., arXiv 1708.04896): its chance, and the range of a box's area and aspect ratio.
ERASING, AREAS, ASPECTS = 0.5, (0.02, 1 / 3), (0.3, 1 / 0.3)


@dataclass(frozen=True)
class Augmentation:
    names: tuple[str, ...] = ()
    padding: int = 0
    mixup_alpha: float = 1.0

    @property
    def changes_images(self) -> bool:
        return bool(set(self.names) - {"mixup"})

    def draw(self, keys: np.ndarray, height: int, width: int) -> np.ndarray:
        """For each key, whole numbers [..., 7]: the crop's top and left, whether to flip, and the box to erase."""
        top, left, flip, erase, area, aspect, y, x = np.moveaxis(uniform(keys[..., None], np.arange(8)), -1, 0)
        area = (AREAS[0] + area * (AREAS[1] - AREAS[0])) * height * width * (erase < ERASING)
        aspect = ASPECTS[0] * (ASPECTS[1] / ASPECTS[0]) ** aspect
        rows, columns = np.sqrt(area * aspect).round().clip(0, height), np.sqrt(area / aspect).round().clip(0, width)
        y, x = np.floor(y * (height - rows + 1)), np.floor(x * (width - columns + 1))
        shifts = 2 * self.padding + 1
        return np.stack([top * shifts, left * shifts, flip < 0.5, y, y + rows, x, x + columns], -1).astype(np.int64)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Images [N, C, H, W] and their draws [N, 7]. What a crop or an erasure uncovers is zero."""
        top, left, flip, first_row, end_row, first_column, end_column = draws[:, :, None, None, None].unbind(1)
        count, channels, height, width = images.shape
        rows, columns = torch.arange(height, device=draws.device)[:, None], torch.arange(width, device=draws.device)
        if "crop" in self.names:
            padded = F.pad(images, [self.padding] * 4)
            places = ((top + rows) * padded.shape[3] + left + columns).view(count, 1, -1)
            images = padded.flatten(2).gather(2, places.expand(-1, channels, -1)).view(images.shape)
        if "flip" in self.names:
            images = torch.where(flip > 0, images.flip(3), images)
        if "erase" in self.names:
            box = ((rows >= first_row) & (rows < end_row)) & ((columns >= first_column) & (columns < end_column))
            images = images.masked_fill(box, 0)
        return images

    def coefficients(self, keys: np.ndarray) -> np.ndarray:
        """Mixup's share for a sample itself (Zhang et al., arXiv 1710.09412), from Beta(alpha, alpha)."""
        from scipy.special import betaincinv

        return betaincinv(self.mixup_alpha, self.mixup_alpha, uniform(keys)).astype(np.float32)
