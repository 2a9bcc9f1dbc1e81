"""From a source to federated data: hold out a test set, partition, cut validation data, and fit the scaling."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simulator.data.dominant import Dominant
from simulator.data.federated import FederatedData, Split
from simulator.data.lazy import Features
from simulator.data.partitions import Drawn, Natural, Partition, shuffled_by
from simulator.data.reader import Reader, Samples, Source
from simulator.errors import ConfigError
from simulator.randomness import generator


def federate(
    source: Source, reader: Reader, partition: Partition, seed: int, note: Callable[[str], None]
) -> FederatedData:
    """`seed` draws the partition; `reader.seed` draws the rows that are held out."""
    splits = {name: samples for name, samples in source.splits.items() if len(samples.y)}
    if "train" not in splits:
        raise ConfigError(f"data={reader.name}: there are no samples to train on")
    labels = np.arange(source.classes) if source.classes else np.unique(np.concatenate([s.y for s in splits.values()]))
    splits = {name: replace(s, y=np.searchsorted(labels, s.y)) for name, s in splits.items()}
    train = splits.pop("train")
    for name, samples in splits.items():
        if len(unseen := np.setdiff1d(samples.y, train.y)):
            note(f"warning: the {name} split has labels that training lacks: {', '.join(map(str, labels[unseen[:5]]))}")
    if "test" not in source.splits and source.test_fraction:
        groups = train.y if train.client is None else np.unique(train.client, return_inverse=True)[1]
        cut = _cut(groups, train.y, source.test_fraction, generator(reader.seed, "test split"), "data.test_fraction")
        train, splits["test"] = train[~cut], train[cut]

    if reader.val_fraction and "val" in splits:
        raise ConfigError(f"data.val_fraction={reader.val_fraction}: the data has a validation split of its own")
    rng = generator(seed, "partition")
    if partition.by_label and len(labels) == 1 and train.target is not None:
        raise ConfigError(
            f"partition={partition.name}: data={reader.name} has no labels to skew; try partition=quantity"
        )
    if train.client is not None and not isinstance(partition, Natural):
        note(f"warning: partition={partition.name} ignores the data's own clients; partition=natural keeps them")
    if isinstance(partition, Dominant):
        train, owner, held_out = _pick(train, splits, len(labels), reader, partition, rng, note)
        names = np.arange(partition.clients)
    elif isinstance(partition, Drawn):
        owner = partition.assign(train.y, rng)
        names = np.arange(partition.clients)
        held_out = {name: _owned(s, _deal_alike(s.y, train.y, owner, rng)) for name, s in splits.items()}
    elif train.client is None:
        raise ConfigError(f"partition=natural: data={reader.name} has no client ids; try partition=iid or dirichlet")
    else:
        names = np.unique(np.concatenate([s.client for s in (train, *splits.values()) if s.client is not None]))
        owner = np.searchsorted(names, train.client)
        held_out = {
            name: _owned(
                s,
                _deal_alike(s.y, train.y, owner, rng) if s.client is None else np.searchsorted(names, s.client),
            )
            for name, s in splits.items()
        }

    rows = np.argsort(owner, kind="stable")
    if reader.val_fraction and "val" not in held_out:
        cut = _cut(owner, train.y, reader.val_fraction, generator(reader.seed, "val split"), "data.val_fraction")
        held_out["val"] = _owned(train[cut], owner[cut])
        rows = rows[~cut[rows]]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owner[rows], minlength=len(names)))])
    unseen = partition.choose_unseen(names, generator(seed, "unseen"))
    if len(unseen) and not ("test" in held_out and np.isin(held_out["test"].owner, unseen).any()):
        raise ConfigError("partition.unseen: these clients have no test data to be scored on")
    held_out, augmentation = dict(sorted(held_out.items())), reader.augmentation.fitted(train.x, "data.augment")
    data = FederatedData(
        train.x, train.y, rows, offsets, held_out, labels, names, None, False, augmentation, unseen, train.target
    )
    if not len(data.seen_rows):
        raise ConfigError("partition.unseen: leaves no sample to train on")
    return replace(data, scaling=_scaling(train.x, data.seen_rows, reader.normalize))


def _owned(samples: Samples, owner: np.ndarray) -> Split:
    return Split(samples.x, samples.y, owner, samples.target)


def _pick(
    train: Samples,
    splits: dict[str, Samples],
    classes: int,
    reader: Reader,
    partition: Dominant,
    rng: np.random.Generator,
    note: Callable[[str], None],
) -> tuple[Samples, np.ndarray, dict[str, Split]]:
    """The training samples that the clients pick, the owner of each, and what they pick of the other splits."""
    if reader.val_fraction:
        # Before the clients pick, since a sample may then serve several of them.
        cut = _cut(train.y, train.y, reader.val_fraction, generator(reader.seed, "val split"), "data.val_fraction")
        train, splits["val"] = train[~cut], train[cut]
    rows, owner = partition.pick(train.y, classes, partition.size("train", reader.val_fraction), rng)
    if repeats := len(rows) - len(np.unique(rows)):
        note(f"warning: some classes ran out, so {repeats:,} of the clients' training samples repeat others")
    picks = {
        name: (s, *partition.pick(s.y, classes, partition.size(name, reader.val_fraction), rng))
        for name, s in splits.items()
    }
    held_out = {name: _owned(s[rows], owners) for name, (s, rows, owners) in picks.items()}
    return train[rows], owner, held_out


def _cut(groups: np.ndarray, labels: np.ndarray, fraction: float, rng: np.random.Generator, key: str) -> np.ndarray:
    """A mask that takes `fraction` of each group, to within one row, spread evenly over its labels. None is emptied."""
    order = shuffled_by(groups * (labels.max() + 1) + labels, rng)
    taken = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    taken[starts[np.logical_and.reduceat(taken, starts)]] = False
    if not taken.any():
        raise ConfigError(f"{key}={fraction}: leaves no sample to hold out from {len(order)}; raise it, or set it to 0")
    # Without a random turn, groups of one size would all give up the same quantiles of their labels.
    sizes = np.diff(starts, append=len(order))
    first, size, turn = (values.repeat(sizes) for values in (starts, sizes, rng.integers(sizes)))
    mask = np.empty(len(order), bool)
    mask[order[first + (np.arange(len(order)) - first + turn) % size]] = taken
    return mask


def _deal_alike(
    labels: np.ndarray, train_labels: np.ndarray, owner: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Clients for held-out samples: each gets the share of every class that it has in training, to within one row."""
    dealt = np.full(len(labels), -1)
    for label in np.intersect1d(labels, train_labels):
        holders = np.sort(owner[train_labels == label])
        rows = rng.permutation(np.flatnonzero(labels == label))
        dealt[rows] = holders[(np.arange(len(rows)) * len(holders) + rng.integers(len(holders))) // len(rows)]
    return dealt


def _scaling(x: Features, rows: np.ndarray, normalize: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """Standardise each channel or feature by the training rows, if asked. Otherwise only map pixels to 0..1."""
    if not normalize:
        is_image = x.dtype == np.uint8 and x.ndim >= 3
        return (np.array(0, np.float32), np.array(255, np.float32)) if is_image else None
    axes = {3: (0, 1, 2), 4: (0, 2, 3)}.get(x.ndim, (0,))
    chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * math.prod(x.shape[1:]) // 2**22))
    mean = sum(np.mean(np.asarray(x[chunk]), axes, np.float64, keepdims=True) * len(chunk) for chunk in chunks) / len(
        rows
    )
    variance = sum(
        np.square(np.asarray(x[chunk]) - mean).mean(axes, keepdims=True) * len(chunk) for chunk in chunks
    ) / len(rows)
    shift, deviation = np.asarray(mean, np.float32)[0], np.sqrt(variance).astype(np.float32)[0]
    # A constant feature has only rounding error for a deviation.
    return shift, np.where(deviation > 1e-7 * np.abs(shift), deviation, np.float32(1))
