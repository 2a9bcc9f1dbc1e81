"""What every reader is given and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from simulator.choices import Choice
from simulator.data.augmentation import Augmentation
from simulator.errors import require

Step = Literal["crop", "flip", "erase", "mixup"]


@dataclass(frozen=True)
class Samples:
    """Features [N, ...], labels [N] and, if the source has them, client ids [N]."""

    x: np.ndarray
    y: np.ndarray
    client: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        return Samples(self.x[rows], self.y[rows], None if self.client is None else self.client[rows])


@dataclass(frozen=True)
class Source:
    splits: dict[str, Samples]
    """`train`, and any of `val` and `test`."""
    classes: int | None = None
    """The number of classes, if the source knows it; its labels are then 0 to classes - 1."""
    test_fraction: float = 0.0
    """The share of `train` to hold out if there is no `test`."""


@dataclass(frozen=True)
class Reader(Choice, ABC):
    val_fraction: float
    seed: int
    normalize: bool
    augment: tuple[Step, ...] | Step | Literal["none"]
    crop_padding: int
    mixup_alpha: float

    shared = ("test_fraction", "val_fraction", "seed", "normalize", "augment", "crop_padding", "mixup_alpha")

    def __post_init__(self) -> None:
        for key in ("test_fraction", "val_fraction"):
            value = getattr(self, key, 0)
            require(0 <= value < 1, f"data.{key}", value, "at least 0 and below 1")
        require(self.seed >= 0, "data.seed", self.seed, "at least 0")
        require(self.crop_padding >= 0, "data.crop_padding", self.crop_padding, "at least 0")
        require(self.mixup_alpha > 0, "data.mixup_alpha", self.mixup_alpha, "above 0")

    @property
    def augmentation(self) -> Augmentation:
        names = self.augment if isinstance(self.augment, tuple) else (self.augment,) * (self.augment != "none")
        return Augmentation(names, self.crop_padding, self.mixup_alpha)

    @abstractmethod
    def read(self) -> Source: ...
