"""What a source is told of its run, and the samples that it gives, before any partition."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from simulator.data.columns import Stored, Tree
from simulator.data.inputs import Inputs
from simulator.errors import ConfigError, nearest
from simulator.notes import FAULT, Notes


@dataclass(frozen=True)
class Language:
    """How a pretrained model reads."""

    tokenizer: str
    longest: int | None
    """The most tokens that it takes."""
    start: int | None
    """If it has an encoder and a decoder, the token with which the decoder begins."""
    labels: tuple[str, ...] = ()
    """The names of its outputs, if it is a classifier."""


@dataclass(frozen=True)
class Purpose:
    count_inputs: Callable[[], int] = field(default=functools.partial(int, 1), compare=False)
    """How many arguments the model needs. Finding out builds it."""
    mends_data: bool = True
    """False for an old run that is resumed or scored, whose data must stay as it was read then."""
    task: str = "auto"
    """The task that the config asks for."""
    encoding: dict[str, Any] = field(default_factory=dict)
    """What a trained model's features stand for, if the data is read for one."""
    is_private: bool = False
    """Whether the model's form must tell nothing of the clients' data."""
    takes_ids: bool = True
    """Whether the model may look tokens up. Any other needs them counted."""
    language: Language | None = None
    """Of a pretrained model."""
    time: str | None = None
    """The column by which a stream releases a table's rows."""

    def mends(self, fault: str, remedy: str, notes: Notes) -> bool:
        """Whether to mend a fault in the data, which is noted either way. An older run has trained with it."""
        notes.append(f"{fault}, so {remedy}" if self.mends_data else FAULT + fault)
        return self.mends_data


NEW_RUN = Purpose()


@dataclass(frozen=True)
class Samples:
    """Features [N, ...], labels [N] and, if the source has them, client ids [N]."""

    x: Stored
    y: np.ndarray
    client: np.ndarray | None = None
    target: np.ndarray | Tree | None = None
    """What to predict [N, ...], if that is not the label. The label then serves only to partition and to stratify."""
    group: np.ndarray | None = None
    """Samples with the same value [N] stay in one split."""
    index: np.ndarray | None = None
    """Each one's row in the source's split [N]."""
    time: np.ndarray | None = None
    """Numbers in the order of their times [N]."""

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        return replace(self, **{name: own[rows] for name, own in vars(self).items() if own is not None})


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
    gaps: Sequence[tuple[int, slice]] = ()
    """Each feature that stands for a missing category, with the features of its column."""
    columns: tuple[str, ...] = ()
    """For a table: the column that each feature comes from."""
    has_cut_val: bool = False
    """Whether its validation split is what `data.val_fraction` asks for."""
    inputs: Inputs | None = None
    """What a sample holds, if it is not simply the model's one argument."""
    padding: int | None = None
    """The token id that fills up short texts, and that an attention mask should hide."""
    labels: np.ndarray | None = None
    """The label of each class, in sorted order, if the user or a trained model has fixed them."""
    order: tuple[str, ...] = ()
    """The labels of text in the order of the model's outputs, if the source or a trained model has numbered them."""
    unlabelled: int | str | None = None
    """The label that stands for none. Until the samples are split, it counts among the classes."""
    purpose: Purpose = NEW_RUN
    """What it was read for."""
    cuts_each_client: bool = False
    """Whether `test_fraction` is cut after the partition, from each client."""

    def class_labels(self) -> np.ndarray:
        if self.labels is not None:
            return self.labels
        if self.classes:
            return np.arange(self.classes)
        return np.unique(np.concatenate([samples.y for samples in self.splits.values() if len(samples.y)]))


def with_samples(source: Source, samples: Samples, rows: np.ndarray | None = None) -> Source:
    """For a source whose features are the numbers of a table's rows: the samples that those have given, in their place.

    `rows` has each sample's, in ascending order, unless each row has given one.
    """
    rows, splits = np.arange(len(samples.y)) if rows is None else rows, {}
    for name, of_rows in source.splits.items():
        inside = np.isin(rows, numbers := np.asarray(of_rows.x))
        owners = of_rows[np.searchsorted(numbers, rows[inside])]
        splits[name] = replace(samples[inside], client=owners.client, group=owners.group, time=owners.time)
    return replace(source, splits=splits)


def numbers_among(names: np.ndarray, ids: Sequence[object], key: str) -> np.ndarray:
    """The places among the clients' `names` of those that the setting `key` lists, in ascending order."""
    known, wanted = names.astype(str), np.array(list(map(str, ids)), str)
    if len(unknown := np.setdiff1d(wanted, known)):
        raise ConfigError(f"{key}: there is no client {unknown[0]}. {nearest(unknown[0], known, known[:8])}")
    return np.flatnonzero(np.isin(known, wanted))
