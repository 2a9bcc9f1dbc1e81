"""A job's labels: the task that they imply, and who gets the samples that have none."""

from dataclasses import replace
from typing import Any

import numpy as np

from simulator.choices import Custom
from simulator.config.config import Config
from simulator.data import labels, masks, sequences
from simulator.data.federated import FederatedData
from simulator.data.partitions.spoiling import with_spoilt_labels
from simulator.data.samples import Source
from simulator.errors import ConfigError, require
from simulator.notes import Notes, counted
from simulator.tasks.implied import implied_task
from simulator.tasks.pooled_scores import ONE_SIDED, usual_positive
from simulator.tasks.segmentation import Segmentation
from simulator.tasks.task import TaskChoice


def with_labels_read(config: Config, source: Source, wanted: str) -> tuple[TaskChoice, Source]:
    """The task that the labels imply, and the source with its targets for that. What is `wanted` may be `auto`."""
    task, notes, typed = config.task, Notes(source.notes), str(config.data.unlabelled)
    are_pictures = any(samples.y.ndim > 2 for samples in source.splits.values())
    if source.task == "classification" and sequences.are_sequences(source, wanted):
        source = sequences.for_task(source, wanted, notes)
    elif source.task == "classification" and (wanted == "segmentation" or (wanted == "auto" and are_pictures)):
        if (ignored := getattr(task, "ignore_label", "auto")) == "auto":
            is_label = typed.removeprefix("-").isdecimal()
            require(is_label or typed in ("auto", "none"), "data.unlabelled", typed, "a whole number for masks")
            ignored = typed if source.purpose.mends_data else masks.IGNORED
        source = masks.for_segmentation(source, ignored, wanted == "auto", notes)
    elif source.task == "classification":
        source = labels.for_task(source, wanted, typed, getattr(task, "loss", None), notes)
    if isinstance(task := implied_task(task, source.task), Segmentation):
        task = replace(task, ignore_label="none" if source.unlabelled is None else int(source.unlabelled))
    return task, replace(source, notes=tuple(notes))


def with_old_positive(data: FederatedData, saved: dict[str, Any], notes: Notes) -> FederatedData:
    """For a run before revision 3, whose config is `saved`. It took the later of two labels for the positive one."""
    names = list(map(str, data.class_names))
    if data.positive is not None or len(names) != 2 or ONE_SIDED.isdisjoint(saved["eval"].get("metrics", ())):
        return data
    if usual_positive(names) != 1:
        notes.warn(f"this run began with {names[1]} for the positive class, since that is later in the alphabet")
    return replace(data, positive=names[1])


def with_final_classes(config: Config, data: FederatedData, source: Source, notes: Notes) -> FederatedData:
    """The split data, whose classes are its sorted labels, with the classes as the model numbers them."""
    data, names = _without_unlabelled(config, data, source, notes), list(source.order)
    data = data if data.target is not None or not set(data.class_names) <= set(names) else _in_order(data, names)
    spoilt = with_spoilt_labels(data, config.partition, seed_of_partition(config), notes)
    if spoilt is data or _uses_unlabelled(config):
        return spoilt
    return replace(spoilt, y=np.where(spoilt.y < 0, data.y, spoilt.y)).keeping(spoilt.y[data.rows] >= 0)


def seed_of_partition(config: Config) -> int:
    return config.seed if config.partition.seed is None else config.partition.seed


def _uses_unlabelled(config: Config) -> bool:
    return bool(config.task.views) or isinstance(config.algorithm, Custom) or config.algorithm.uses_unlabelled


def _in_order(data: FederatedData, names: list[str]) -> FederatedData:
    numbers = np.array([names.index(label) for label in data.class_names])
    held_out = {name: replace(split, y=numbers[split.y]) for name, split in data.held_out.items()}
    y = np.where(data.y < 0, data.y, numbers[data.y.clip(min=0)])
    return replace(data, y=y, held_out=held_out, labels=np.array(names), outputs=len(names))


def _without_unlabelled(config: Config, data: FederatedData, source: Source, notes: Notes) -> FederatedData:
    """The label that stands for none is no class, and its samples are never scored.

    Whatever has a use for them gets them with a negative class.
    """
    if source.unlabelled is None or data.target is not None:
        return data
    number = int(np.searchsorted(data.labels, source.unlabelled))
    keeps = _uses_unlabelled(config)
    mark = source.unlabelled if isinstance(source.unlabelled, int) and source.unlabelled < 0 else labels.NO_LABEL
    is_labelled, held_out = data.y != number, {}
    for name, split in data.held_out.items():
        if not (kept := split.y != number).any():
            raise ConfigError(f"no {name} sample has a label; raise data.{name}_fraction")
        held_out[name] = replace(split, y=split.y - (split.y > number))[kept]
    fate = f"batch.y is {mark} for them, and they count in no supervised loss" if keeps else "they count in no loss"
    lacking = counted(int((~is_labelled[data.rows]).sum()), "training sample")
    notes.info(f"the label {source.unlabelled} of {lacking} stands for none: {fate} and no score")
    y = np.where(is_labelled, data.y - (data.y > number), mark if keeps else 0)
    data = replace(data, y=y, held_out=held_out, labels=np.delete(data.labels, number), outputs=data.outputs - 1)
    if not is_labelled[data.seen_rows].any():
        raise ConfigError(f"no training sample has a label, since {source.unlabelled} stands for none")
    if keeps:
        return data
    return replace(data.keeping(is_labelled[data.rows]), server_rows=data.server_rows[is_labelled[data.server_rows]])
