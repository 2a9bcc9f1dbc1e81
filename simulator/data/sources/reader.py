"""What every reader is given and what it returns."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np

from simulator.choices import Choice
from simulator.data.augment.augmentation import Augmentation, Steps, listed
from simulator.data.lazy import Features
from simulator.errors import require

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val", "dev": "val"}


@dataclass(frozen=True)
class Samples:
    """Features [N, ...], labels [N] and, if the source has them, client ids [N]."""

    x: Features
    y: np.ndarray
    client: np.ndarray | None = None
    target: np.ndarray | None = None
    """What to predict [N, ...], if that is not the label. The label then serves only to partition and to stratify."""
    group: np.ndarray | None = None
    """Samples with the same value [N] stay in one split."""
    index: np.ndarray | None = None
    """Each one's row in the source's split [N]."""

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        others = (None if each is None else each[rows] for each in (self.client, self.target, self.group, self.index))
        return Samples(self.x[rows], self.y[rows], *others)


@dataclass(frozen=True)
class Source:
    splits: dict[str, Samples]
    """`train`, and any of `val` and `test`."""
    classes: int | None = None
    """The number of classes, if the source knows it; its labels are then 0 to classes - 1."""
    test_fraction: float = 0.0
    """The share of `train` to hold out if there is no `test`."""
    task: str = "classification"
    """What the samples are for. Labels that may be numbers to predict count as classes, until `labels.for_task`."""
    outputs: int | None = None
    """How many outputs a model needs, if not one for each class."""
    notes: tuple[str, ...] = ()
    encoding: dict[str, Any] = field(default_factory=dict)
    """What the features stand for, to be saved with the run."""
    numeric: np.ndarray | None = None
    """For a table: which features are numbers, and so may be scaled or missing."""
    positive: str | None = None
    """The label that the user has called positive."""


@dataclass(frozen=True)
class Reader(Choice, ABC):
    val_fraction: float
    seed: int
    normalize: bool
    augment: Steps
    crop_padding: int
    crop_area: float
    mixup_alpha: float

    shared = (
        "test_fraction",
        "val_fraction",
        "seed",
        "normalize",
        "augment",
        "crop_padding",
        "crop_area",
        "mixup_alpha",
    )
    task: ClassVar[str] = "auto"
    """What `task=auto` means, if that is known before anything is read."""
    has_clients: ClassVar[bool] = False
    """Whether it is always read for its own clients."""

    def __post_init__(self) -> None:
        for key in ("test_fraction", "val_fraction"):
            value = getattr(self, key, 0)
            require(0 <= value < 1, f"data.{key}", value, "at least 0 and below 1")
        require(self.seed >= 0, "data.seed", self.seed, "at least 0")
        require(self.crop_padding >= 0, "data.crop_padding", self.crop_padding, "at least 0")
        require(0 < self.crop_area <= 1, "data.crop_area", self.crop_area, "above 0 and at most 1")
        require(self.mixup_alpha > 0, "data.mixup_alpha", self.mixup_alpha, "above 0")

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(listed(self.augment), self.crop_padding, self.mixup_alpha, self.crop_area)

    @abstractmethod
    def read(self) -> Source: ...


def split_named_in(path: PurePath) -> str | None:
    """The split that a word of the path names, as in Challenge2_Test_Task1_GT. The innermost counts."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path)).lower())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)
