"""The settings of every source, and the call that reads one."""

import functools
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Annotated, Any, ClassVar

import numpy as np

from simulator.choices import Choice, Fraction, Range, Reasons, Whole
from simulator.data.augment.augmentation import Augmentation, Steps, listed
from simulator.data.checks.spellings import look_alikes, shown
from simulator.data.files.decoding import plain_name
from simulator.data.samples import NEW_RUN as NEW_RUN, Purpose as Purpose, Source
from simulator.data.scaling import Normalize
from simulator.errors import require
from simulator.notes import Notes, typed

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val", "dev": "val"}
Names = tuple[str, ...] | str | None


@dataclass(frozen=True)
class Reader(Choice, ABC):
    val_fraction: Fraction
    seed: Whole
    normalize: Normalize
    augment: Steps
    crop_padding: Whole
    crop_area: Annotated[float, Range(above=0, most=1)]
    mixup_alpha: Annotated[float, Range(above=0, most=1e9)]
    server_fraction: Fraction = field(default=0.0, kw_only=True)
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
    is_generated: ClassVar[bool] = False

    @property
    def has_official_split(self) -> bool:
        """Whether its test set is a benchmark's, which stays whole so that scores compare with published ones."""
        return False

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(listed(self.augment), self.crop_padding, self.mixup_alpha, self.crop_area)

    @abstractmethod
    def read(self, purpose: Purpose = NEW_RUN) -> Source: ...

    def without_effect(self, run: Any) -> Reasons:
        config, is_split = run.config, "test" in run.splits
        steps = {
            step for part in (self, config.task, config.probe) for step in listed(getattr(part, "augment", "none"))
        }
        needs = {"crop_padding": "crop", "crop_area": "resized_crop", "mixup_alpha": "mixup"}
        draws = self.val_fraction or self.server_fraction or (not is_split and getattr(self, "test_fraction", 0))
        has_positive = {"auroc", "auprc", "f1"} & {*config.eval.metrics, *config.task.pooled}
        return {
            **{f"data.{key}": f"data.augment has no {step}" for key, step in needs.items() if step not in steps},
            "data.test_fraction": is_split and "the data has a test split of its own",
            "data.seed": not (draws or self.is_generated) and "no samples are generated or held out at random",
            "data.positive": not has_positive and "no score in eval.metrics uses it",
            "data.size data.channels": run.data.x.ndim != 4 and "the data has no pictures",
        }


@dataclass(frozen=True)
class OwnData(Reader):
    """A source of the user's, whose labels and clients have names that people typed."""

    classes: tuple[str | int, ...] | None = field(default=None, kw_only=True)
    merge: Names = field(default=None, kw_only=True)
    distinct: Names = field(default=None, kw_only=True)

    has_columns: ClassVar[bool] = False

    def __post_init__(self) -> None:
        classes = list(map(str, self.classes or ()))
        require(len(set(classes)) == len(classes), "data.classes", classes, "a list of different labels")
        for key in () if self.has_columns else ("merge", "distinct"):
            require({*self.named(key)} <= {"label", "client"}, f"data.{key}", list(self.named(key)), "label or client")

    def named(self, key: str) -> tuple[str, ...]:
        names = getattr(self, key) or ()
        return (names,) if isinstance(names, str) else tuple(map(str, names))

    def lists(self, key: str, name: str) -> bool:
        return plain_name(name) in self._lists[key]

    @functools.cached_property
    def _lists(self) -> dict[str, set[str]]:
        keys = [key for key, value in vars(self).items() if isinstance(value, tuple | str | dict | None)]
        return {key: set(map(plain_name, self.named(key))) for key in keys}

    def adding(self, key: str, name: str) -> str:
        """The words that add a name to a list."""
        return typed(f"data.{key}", [*self.named(key), name])

    def unified(self, source: Source) -> Source:
        """With one spelling for each label, client and group."""
        notes, splits, positive = Notes(source.notes), source.splits, source.positive
        for role, attribute in (("label", "y"), ("client", "client"), ("group", "group")):
            own = {name: getattr(samples, attribute) for name, samples in splits.items()}
            own = {name: each for name, each in own.items() if each is not None and each.dtype.kind == "U"}
            if not own or (role == "label" and self.classes):
                continue
            # A play's speakers are written in capitals or not as the printer liked.
            names, by_case = np.unique(np.concatenate(list(own.values()))), source.task != "next_token"
            merged = self.spellings(
                names.tolist(), f"{role}s", getattr(self, role, None) or role, source.purpose, notes, by_case
            )
            if merged:
                kept = np.array([merged.get(name, name) for name in names.tolist()])
                changed = {name: {attribute: kept[np.searchsorted(names, each)]} for name, each in own.items()}
                splits = {name: replace(samples, **changed.get(name, {})) for name, samples in splits.items()}
                positive = merged.get(positive, positive) if role == "label" and positive else positive
        return replace(source, splits=splits, positive=positive, notes=tuple(notes))

    def spellings(
        self, names: list[str], what: str, column: str, purpose: Purpose, notes: Notes, by_case: bool = True
    ) -> dict[str, str]:
        """The spelling that each of a column's look-alikes becomes. `what` says in the plural what they are."""
        clear, doubtful = look_alikes(names, by_case)
        if self.lists("merge", column):
            clear += doubtful
        elif doubtful and not self.lists("distinct", column):
            notes.ask(
                f"these {what} look alike: {shown(doubtful)}. If they mean one thing, say "
                f"{self.adding('merge', column)}. If they differ, say {self.adding('distinct', column)}"
            )
        if not clear or self.lists("distinct", column):
            return {}
        if not purpose.mends(f"these {what} are spelled in several ways: {shown(clear)}", "they are merged", notes):
            return {}
        return {name: group[0] for group in clear for name in group}


def split_named_in(path: PurePath) -> str | None:
    """The split that a word of the path names, as in Challenge2_Test_Task1_GT. The innermost counts."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path)).lower())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)
