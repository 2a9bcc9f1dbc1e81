"""Data that changes: a run has stages, and each stage says which samples exist and what their labels are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

from simulator.choices import Choice, Count, Range, Share, option
from simulator.custom import CustomComponent
from simulator.errors import ConfigError, nearest, require

MOST_STAGES = 1000


@dataclass(frozen=True)
class StreamSamples:
    """What a stream knows of N training or held-out samples."""

    y: np.ndarray
    """Class numbers [N], which are negative for no label."""
    client: np.ndarray
    """[N]; -1 for a held-out sample of none."""
    age: np.ndarray
    """The share of its client's training samples that come before each [N], by time or else in the source."""
    classes: list[Any]
    """Their names. Empty if there are none."""
    lots: np.ndarray
    """For each client, a number from 0 up to 1. They are evenly spaced, and dealt by the run's seed."""


class Stream:
    """How the clients' data changes during a run. Stages count from 0."""

    def starts(self, rounds: int) -> Sequence[int]:
        """The first round of each stage, beginning with 1, in a run of so many."""
        raise NotImplementedError

    def exists(self, stage: int, samples: StreamSamples) -> np.ndarray:
        """Which training samples the clients hold in a stage [N]."""
        return np.ones(len(samples.y), bool)

    def labels(self, stage: int, samples: StreamSamples) -> np.ndarray:
        """The class of each training or held-out sample in a stage [N]."""
        return samples.y

    def belongs(self, stage: int, samples: StreamSamples) -> np.ndarray:
        """Which test samples make a stage's own score [N]."""
        return self.exists(stage, samples)


@option("stream=none")
class StreamChoice(Choice, Stream):
    """None."""

    shared = ("stages",)
    changes: ClassVar[bool] = False


@dataclass(frozen=True)
class EvenStages(StreamChoice):
    stages: Annotated[int, Range(2, MOST_STAGES)]

    changes = True

    def starts(self, rounds: int) -> Sequence[int]:
        require(self.stages <= rounds, "stream.stages", self.stages, f"at most the {rounds} rounds of schedule.rounds")
        return [1 + stage * rounds // self.stages for stage in range(self.stages)]


@option("stream=classes")
class ByClasses(EvenStages):
    def exists(self, stage: int, samples: StreamSamples) -> np.ndarray:
        classes = len(samples.classes)
        require(self.stages <= classes, "stream.stages", self.stages, f"at most the data's {classes} classes")
        # A sample without a label is there throughout.
        return (samples.y < 0) | np.isin(samples.y, np.array_split(np.arange(classes), self.stages)[stage])


@option("stream=time")
class ByTime(EvenStages):
    column: str | None
    window: Count | None
    """How many stages a row stays."""

    def exists(self, stage: int, samples: StreamSamples) -> np.ndarray:
        waited = stage - self._arrival(samples)
        return np.asarray((waited >= 0) & (waited < (self.window or self.stages)))

    def belongs(self, stage: int, samples: StreamSamples) -> np.ndarray:
        return np.asarray(self._arrival(samples) == stage)

    def _arrival(self, samples: StreamSamples) -> np.ndarray:
        return np.minimum(np.floor(samples.age * self.stages + 1e-9), self.stages - 1)


@option("stream=labels")
class SwappedLabels(StreamChoice):
    """At each of the `rounds`, the same clients swap the labels of each pair. So a second time swaps them back."""

    rounds: tuple[int, ...]
    fraction: Share
    pairs: tuple[tuple[str | int, ...], ...]

    changes = True

    def __post_init__(self) -> None:
        rises = self.rounds and (np.diff([1, *self.rounds]) > 0).all()
        require(rises, "stream.rounds", list(self.rounds), "rounds from 2, in ascending order")
        named = [str(label) for pair in self.pairs for label in pair]
        are_pairs = set(map(len, self.pairs)) == {2} and len(set(named)) == len(named)
        require(
            are_pairs, "stream.pairs", list(map(list, self.pairs)), "pairs of different labels, as in [[0,1],[2,3]]"
        )

    def starts(self, rounds: int) -> Sequence[int]:
        require(self.rounds[-1] <= rounds, "stream.rounds", list(self.rounds), f"within schedule.rounds={rounds}")
        return [1, *self.rounds]

    def labels(self, stage: int, samples: StreamSamples) -> np.ndarray:
        names, swapped = list(map(str, samples.classes)), np.arange(len(samples.classes))
        require(names, "stream", self.name, "given data with classes")
        for pair in self.pairs:
            if unknown := [str(label) for label in pair if str(label) not in names]:
                raise ConfigError(
                    f"stream.pairs: there is no class {unknown[0]}. {nearest(unknown[0], names, names[:20])}"
                )
            numbers = [names.index(str(label)) for label in pair]
            swapped[numbers] = numbers[::-1]
        drifts = samples.lots < self.fraction
        require(drifts.any(), "stream.fraction", self.fraction, f"large enough for one of the {len(drifts)} clients")
        is_swapped = (stage % 2 == 1) & (samples.y >= 0) & (samples.client >= 0) & drifts[samples.client]
        return np.where(is_swapped, swapped[samples.y.clip(min=0)], samples.y)


@option("stream=custom")
class CustomStream(CustomComponent, StreamChoice):
    group, base, required = "stream", Stream, ("starts",)
    changes = True

    def starts(self, rounds: int) -> Sequence[int]:
        found = np.asarray(given := self.call("starts", self.key(), rounds))
        is_sound = found.ndim == 1 and found.dtype.kind in "iu" and 0 < len(found) <= MOST_STAGES
        if not (is_sound and found[0] == 1 and (np.diff([*found, rounds + 1]) > 0).all()):
            raise self.misfit("starts", f"ascending rounds that begin with 1, up to {rounds}", given)
        return list(found.tolist())

    def exists(self, stage: int, samples: StreamSamples) -> np.ndarray:
        return self._for_each("exists", stage, samples, "b", "true or false")

    def belongs(self, stage: int, samples: StreamSamples) -> np.ndarray:
        return self._for_each("belongs", stage, samples, "b", "true or false")

    def labels(self, stage: int, samples: StreamSamples) -> np.ndarray:
        found = self._for_each("labels", stage, samples, "iu", "a class's number")
        if not ((found == samples.y) | ((found >= 0) & (found < len(samples.classes)))).all():
            raise ConfigError(f"{self.setting}: labels gave a class that is none of the data's {len(samples.classes)}")
        return found.astype(np.int64)

    def _for_each(self, method: str, stage: int, samples: StreamSamples, kinds: str, wanted: str) -> np.ndarray:
        found = np.asarray(self.call(method, self.key(stage), stage, samples))
        if found.shape != samples.y.shape or found.dtype.kind not in kinds:
            raise self.misfit(method, f"{wanted} for each of the {len(samples.y):,} samples", found)
        return found
