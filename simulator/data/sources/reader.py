"""The settings of every source, and the call that reads one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar

from simulator.choices import Choice
from simulator.data.augment.augmentation import Augmentation, Steps, listed
from simulator.data.samples import Source
from simulator.errors import require

REVISION = 3
"""Of how data is read. 2 added headerless tables and attention masks; 3 mends leaks, spellings and labels."""
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val", "dev": "val"}


@dataclass(frozen=True)
class Purpose:
    """What a source may need to know of the run that it is read for."""

    count_inputs: Callable[[], int] = lambda: 1
    """How many arguments the model needs. Finding out builds it."""
    revision: int = REVISION
    """That of the run which is resumed or scored: it goes on with the data as it was read then."""
    task: str = "auto"
    """The task that the config asks for."""


@dataclass(frozen=True)
class Reader(Choice, ABC):
    val_fraction: float
    seed: int
    normalize: bool
    augment: Steps
    crop_padding: int
    crop_area: float
    mixup_alpha: float
    server_fraction: float = field(default=0.0, kw_only=True)
    public: bool = field(default=False, kw_only=True)
    unlabelled: str | int = field(default="auto", kw_only=True)
    """`auto`, `none`, or the label that stands for no label. It is compared as text."""

    shared = (
        "test_fraction",
        "val_fraction",
        "server_fraction",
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
        for key in ("test_fraction", "val_fraction", "server_fraction"):
            value = getattr(self, key, 0)
            require(0 <= value < 1, f"data.{key}", value, "at least 0 and below 1")
        require(self.seed >= 0, "data.seed", self.seed, "at least 0")
        require(self.crop_padding >= 0, "data.crop_padding", self.crop_padding, "at least 0")
        require(0 < self.crop_area <= 1, "data.crop_area", self.crop_area, "above 0 and at most 1")
        require(0 < self.mixup_alpha <= 1e9, "data.mixup_alpha", self.mixup_alpha, "above 0 and at most 1e9")

    @classmethod
    def names_clients(cls, values: dict[str, Any]) -> bool:
        """Whether it is read for its own clients with these settings, which are yet to be checked."""
        return cls.has_clients or bool(values.get("client"))

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(listed(self.augment), self.crop_padding, self.mixup_alpha, self.crop_area)

    @abstractmethod
    def read(self) -> Source: ...

    def read_for(self, purpose: Purpose) -> Source:
        return self.read()


def split_named_in(path: PurePath) -> str | None:
    """The split that a word of the path names, as in Challenge2_Test_Task1_GT. The innermost counts."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path)).lower())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)
