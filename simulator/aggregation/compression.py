"""Making a client's update smaller. Both methods see the d trainable parameters as one vector.

Top-k with error feedback: Stich et al., arXiv 1809.07599. QSGD: Alistarh et al., arXiv 1610.02132.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import Choice
from simulator.errors import require
from simulator.runtime.platforms import platform_of
from simulator.runtime.transfers import to_device


@dataclass(frozen=True)
class Compression(Choice):
    """None."""

    is_lossy: ClassVar[bool] = False

    @property
    def keeps_error(self) -> bool:
        """Whether a client adds what it could not send to its next update."""
        return False

    def compressed(self, updates: Tensor, generators: Iterable[np.random.Generator]) -> Tensor:
        """What the server decodes [K, d]. Each client has a generator of its own."""
        return updates

    def size(self, numbers: int) -> int:
        """The bytes of one update."""
        return 4 * numbers


@dataclass(frozen=True)
class TopK(Compression):
    """The ceil(fraction * d) largest entries, each as a float32 and an index of ceil(log2 d) bits."""

    fraction: float
    error_feedback: bool

    is_lossy = True

    def __post_init__(self) -> None:
        require(0 < self.fraction <= 1, "compression.fraction", self.fraction, "above 0 and at most 1")

    @property
    def keeps_error(self) -> bool:
        return self.error_feedback

    def compressed(self, updates: Tensor, generators: Iterable[np.random.Generator]) -> Tensor:
        return platform_of(updates.device).only_largest(updates, self._kept(updates.shape[1]))

    def size(self, numbers: int) -> int:
        return -(-self._kept(numbers) * (32 + (numbers - 1).bit_length()) // 8)

    def _kept(self, numbers: int) -> int:
        return max(math.ceil(round(self.fraction * numbers, 6)), 1)


@dataclass(frozen=True)
class Qsgd(Compression):
    """Each entry is rounded at random, without bias, to a multiple of its bucket's norm / levels.

    A bucket takes a float32, and an entry ceil(log2(2 * levels + 1)) bits; the paper's Elias code is left out.
    """

    levels: int
    bucket: int | None

    is_lossy = True

    def __post_init__(self) -> None:
        require(1 <= self.levels < 2**23, "compression.levels", self.levels, f"from 1 to {2**23 - 1}")
        require(self.bucket is None or self.bucket >= 1, "compression.bucket", self.bucket, "null or at least 1")

    def compressed(self, updates: Tensor, generators: Iterable[np.random.Generator]) -> Tensor:
        numbers = updates.shape[1]
        width = min(self.bucket or numbers, numbers)
        buckets = F.pad(updates, (0, -numbers % width)).view(len(updates), -1, width)
        luck = to_device(np.stack([each.random(buckets.shape[1:], np.float32) for each in generators]), updates.device)
        unit = buckets.norm(dim=2, keepdim=True) / self.levels
        exact = (buckets.abs() / torch.where(unit > 0, unit, 1)).clamp(max=self.levels)
        rounded = exact.floor() + (luck < exact.frac())
        return (buckets.sign() * rounded * unit).flatten(1)[:, :numbers]

    def size(self, numbers: int) -> int:
        return 4 * -(-numbers // (self.bucket or numbers or 1)) + -(-numbers * (2 * self.levels).bit_length() // 8)


COMPRESSIONS = {"none": Compression, "topk": TopK, "qsgd": Qsgd}
