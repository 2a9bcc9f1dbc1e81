"""From a source to federated data: hold out a test set, partition, cut validation data, and fit the scaling."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simulator.data.checks.copies import with_copies_grouped, without_copies
from simulator.data.checks.leaks import repeating_label
from simulator.data.checks.spellings import check_held_out_labels
from simulator.data.columns import Tree
from simulator.data.federated import FederatedData, Split
from simulator.data.partitions.dominant import Dominant
from simulator.data.partitions.file import FromFile
from simulator.data.partitions.partition import Counted, Natural, PartitionChoice, rows_by_label, shuffled_by
from simulator.data.reader import Reader
from simulator.data.samples import Samples, Source, numbers_among
from simulator.data.standardising import scaled
from simulator.data.tables.columns import Columns
from simulator.errors import ConfigError
from simulator.notes import Notes, some
from simulator.randomness import generator


class _Layout(NamedTuple):
    """Client `owner[i]` trains on row `rows[i]` of `train`."""

    train: Samples
    rows: np.ndarray
    owner: np.ndarray
    held_out: dict[str, Split]
    names: np.ndarray


def federate(
    source: Source, reader: Reader, partition: PartitionChoice, seed: int, notes: Notes, mends: bool = True
) -> FederatedData:
    """`seed` draws the partition; `reader.seed` draws the rows that are held out. It `mends` copies of samples."""
    mends = mends and not reader.has_official_split
    splits = {name: samples for name, samples in source.splits.items() if len(samples.y)}
    if "train" not in splits:
        raise ConfigError(f"data={reader.name}: there are no samples to train on")
    labels = source.class_labels()
    splits = {name: replace(s, y=np.searchsorted(labels, s.y), index=np.arange(len(s.y))) for name, s in splits.items()}
    first, rng = splits["train"], generator(seed, "partition")
    if reader.augmentation.names and any(isinstance(each, Tree) for each in (first.x, first.target)):
        raise ConfigError("data.augment: needs samples that are one tensor each, and all of one size")
    if first.target is None:
        check_held_out_labels(splits, labels, notes)
    if source.has_cut_val:
        reader = replace(reader, val_fraction=0.0)
    if partition.by_label and len(labels) == 1 and first.target is not None:
        more = ", or name a column to skew by in data.label" if "template" in source.encoding else ""
        raise ConfigError(f"partition={partition.name}: data={reader.name} has no labels to skew; try quantity{more}")
    if first.client is not None and not isinstance(partition, Natural | FromFile):
        notes.info(f"partition={partition.name} ignores the data's own clients; partition=natural keeps them")
    if reader.val_fraction and "val" in splits:
        raise ConfigError(f"data.val_fraction={reader.val_fraction}: the data has a validation split of its own")
    fractions = {"test": 0 if "test" in source.splits else source.test_fraction, "val": reader.val_fraction}
    if mends and source.purpose.mends_data and any(fractions.values()):
        splits["train"] = first = with_copies_grouped(first, labels, notes)
    if source.cuts_each_client and isinstance(partition, Dominant):
        raise ConfigError("data.resplit: can't be combined with partition=dominant, whose clients share samples")
    is_held_out = _held_out(first, partition)
    if isinstance(partition, FromFile):
        layout, partition = _listed(splits, partition, rng, notes)
    else:
        cut = is_held_out
        if not source.cuts_each_client and (fraction := fractions.pop("test")):
            clients = first.y if first.client is None else np.unique(first.client, return_inverse=True)[1]
            cut = cut | _cut(clients, first.y, first.group, fraction, reader.seed, "test")
        if cut.any():
            tests = [first[cut], *([splits["test"]] if "test" in splits else [])]
            if is_held_out.any() and (val := splits.get("val")) and val.client is not None:
                is_its = val.client.astype(str) == str(partition.held_out)
                splits["val"], tests = val[~is_its], [*tests, val[is_its]]
            splits["train"], splits["test"] = first[~cut], _joined(tests)
        layout = _drawn(splits, len(labels), reader, partition, rng, notes)

    train, rows, owner, held_out, names = layout
    server_rows = givers = rows[:0]
    for name, fraction in (fractions | {"server": reader.server_fraction}).items():
        if fraction and name not in held_out and len(rows):
            group = None if train.group is None else train.group[rows]
            cut = _cut(owner, train.y[rows], group, fraction, reader.seed, name)
            if name == "server":
                server_rows, givers = rows[cut], owner[cut]
            else:
                held_out[name] = Split.of(train[rows[cut]], owner[cut])
            kept = ~np.isin(rows, rows[cut])
            rows, owner = rows[kept], owner[kept]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owner, minlength=len(names)))])
    unseen, set_aside = _unseen(names, np.diff(offsets), held_out, partition, seed, notes)
    data = FederatedData(
        train.x,
        train.y,
        rows[np.argsort(owner, kind="stable")],
        offsets,
        dict(sorted(held_out.items())),
        labels,
        names,
        None,
        augmentation=reader.augmentation.fitted(train.x, "data.augment"),
        unseen=unseen,
        set_aside=set_aside,
        server_rows=np.unique(server_rows[~np.isin(givers, unseen)]),
        target=train.target,
        outputs=source.outputs or len(labels),
        index=train.index,
        time=train.time,
        has_gaps=source.numeric is not None,
        encoding=source.encoding
        | ({"inputs": source.inputs.plain()} if source.inputs and source.inputs.is_tree else {}),
        inputs=source.inputs,
        padding=source.padding,
        positive=source.positive,
    )
    if not len(data.seen_rows):
        raise ConfigError(f"partition{'.unseen' if len(set_aside) else ''}: leaves no sample to train on")
    if reader.server_fraction and not len(data.server_rows):
        raise ConfigError(f"data.server_fraction={reader.server_fraction}: leaves the server no sample; raise it")
    if mends:
        data = without_copies(data, source.purpose, notes)
    _check_leaks(data, source, reader, notes)
    if data.augmentation.channels_last and data.augmentation.draws_for_images:
        notes.info(f"data.augment takes samples of shape {train.x.shape[1:]} for (height, width, channels)")
    return scaled(data, source, data.seen_rows, reader.normalize)


def _check_leaks(data: FederatedData, source: Source, reader: Reader, notes: Notes) -> None:
    """An array holds the features that the user chose, but a table's columns are taken unasked."""
    if source.purpose.encoding or data.encoding.keys() & {"characters", "words", "tokens", "window"}:
        return  # The features are a trained model's; or a text's, whose words may well tell the label; or its past.
    if source.unlabelled is not None and data.target is None:
        is_labelled = data.labels[data.y[data.seen_rows]] != source.unlabelled
        data = replace(data, rows=data.seen_rows[is_labelled], unseen=data.unseen[:0])
    found = repeating_label(data, source.task, source.gaps)
    if not (source.columns and isinstance(reader, Columns)):
        if len(found):
            listed = some(list(map(str, found)))
            notes.warn(f"feature {listed} repeats the label. Unless it is known before the label is, remove it from x")
        return
    for name in dict.fromkeys(source.columns[k] for k in found):
        if not reader.names_as_feature(name):
            is_number = source.numeric is not None and source.numeric[source.columns.index(name)]
            notes.ask(
                f"column {name} repeats the label, which would flatter every score. To leave it out, say "
                f"{reader.adding('ignore', name)}. If it is known before the label is, say "
                f"{reader.adding('numeric' if is_number else 'categorical', name)}, or list it in data.features"
            )


def _held_out(train: Samples, partition: PartitionChoice) -> np.ndarray:
    """Which samples are those of `partition.held_out`."""
    if partition.held_out is None:
        return np.zeros(len(train.y), bool)
    if not isinstance(partition, Natural) or train.client is None:
        raise ConfigError("partition.held_out: names one of the data's own clients, so it needs partition=natural")
    names, owners = np.unique(train.client, return_inverse=True)
    if len(names) < 2:
        raise ConfigError("partition.held_out: would leave no client to train")
    return np.isin(owners, numbers_among(names, [partition.held_out], "partition.held_out"))


def _joined(parts: list[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    columns = {name: [getattr(part, name) for part in parts] for name, own in vars(parts[0]).items() if own is not None}
    columns.pop("group", None)
    if not all(isinstance(own, np.ndarray) for each in columns.values() for own in each):
        raise ConfigError(
            "partition.held_out: can't join this source's own splits, unless they are arrays that name their clients. "
            "Give the data as one split, or use partition.unseen"
        )
    return Samples(**{name: np.concatenate(each) for name, each in columns.items()})


def _unseen(
    names: np.ndarray,
    sizes: np.ndarray,
    held_out: dict[str, Split],
    partition: PartitionChoice,
    seed: int,
    notes: Notes,
) -> tuple[np.ndarray, np.ndarray]:
    """All clients that never train, and those that the partition chose. The others have held-out samples only."""
    only_held_out = np.zeros(len(names), bool)
    for split in held_out.values():
        only_held_out[split.owner[split.owner >= 0]] = True
    only_held_out &= sizes == 0
    chosen = partition.choose_unseen(names, np.flatnonzero(~only_held_out), generator(seed, "unseen"))
    if len(chosen) and not ("test" in held_out and np.isin(held_out["test"].owner, chosen).any()):
        raise ConfigError("partition.unseen: these clients have no test data to be scored on")
    if only_held_out.any():
        notes.info(
            "clients with held-out samples only are never drawn, and their test scores are unseen/*: "
            + some(names[only_held_out].astype(str).tolist())
        )
    return np.union1d(chosen, np.flatnonzero(only_held_out)), chosen


def _drawn(
    splits: dict[str, Samples],
    classes: int,
    reader: Reader,
    partition: PartitionChoice,
    rng: np.random.Generator,
    notes: Notes,
) -> _Layout:
    train = splits.pop("train")
    if isinstance(partition, Dominant):
        train, owner, held_out = _pick(train, splits, classes, reader, partition, rng, notes)
        return _Layout(train, np.arange(len(owner)), owner, held_out, np.arange(partition.clients))
    if isinstance(partition, Counted):
        try:
            owner, names = partition.divide(train, rng), np.arange(partition.clients)
        except ConfigError as error:
            raise (
                error
                if train.client is None
                else ConfigError(f"{error}. partition=natural keeps the data's own clients")
            ) from None
        splits = {name: replace(samples, client=None) for name, samples in splits.items()}
    elif train.client is None:
        raise ConfigError(f"partition=natural: data={reader.name} has no client ids; try partition=iid or dirichlet")
    else:
        names = np.unique(np.concatenate([s.client for s in (train, *splits.values()) if s.client is not None]))
        owner = np.searchsorted(names, train.client)
    held_out = {
        name: Split.of(
            s, _deal_alike(s.y, train.y, owner, rng) if s.client is None else np.searchsorted(names, s.client)
        )
        for name, s in splits.items()
    }
    return _Layout(train, np.arange(len(owner)), owner, held_out, names)


def _listed(
    splits: dict[str, Samples], partition: FromFile, rng: np.random.Generator, notes: Notes
) -> tuple[_Layout, PartitionChoice]:
    found, size = partition.read(splits), len(splits["train"].y)
    from_train = [found.train.index, *(each.index for name, each in found.held_out.items() if name not in splits)]
    if spare := size - len(np.unique(np.concatenate(list(map(np.asarray, from_train))))):
        notes.info(f"{partition.path} leaves out {spare:,} of the {size:,} samples")
    for name in sorted(splits.keys() - found.held_out.keys() - {"train"}):
        owners = _deal_alike(splits[name].y, found.train.y[found.rows], found.owner, rng)
        found.held_out[name] = Split.of(splits[name], owners)
    layout = _Layout(found.train, found.rows, found.owner, found.held_out, found.names)
    return layout, replace(partition, unseen=partition.unseen or found.unseen)


def _pick(
    train: Samples,
    splits: dict[str, Samples],
    classes: int,
    reader: Reader,
    partition: Dominant,
    rng: np.random.Generator,
    notes: Notes,
) -> tuple[Samples, np.ndarray, dict[str, Split]]:
    """The training samples that the clients pick, the owner of each, and what they pick of the other splits."""
    if reader.val_fraction:
        # Before the clients pick, since a sample may then serve several of them.
        cut = _cut(train.y, train.y, train.group, reader.val_fraction, reader.seed, "val")
        train, splits["val"] = train[~cut], train[cut]
    for name, samples in {"train": train, **splits}.items():
        partition.check_room(samples.x, name, partition.size(name, reader.val_fraction))
    rows, owner = partition.pick(train.y, classes, partition.size("train", reader.val_fraction), rng)
    if repeats := len(rows) - len(np.unique(rows)):
        notes.info(f"some classes ran out, so {repeats:,} of the clients' training samples repeat others")
    picks = {
        name: (s, *partition.pick(s.y, classes, partition.size(name, reader.val_fraction), rng))
        for name, s in splits.items()
    }
    held_out = {name: Split.of(s[rows], owners) for name, (s, rows, owners) in picks.items()}
    return train[rows], owner, held_out


def _cut(
    parts: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, fraction: float, seed: int, split: str
) -> np.ndarray:
    """A mask that takes `fraction` of each part, to within one row, spread evenly over its labels. None is emptied.

    With `groups`, whole groups are taken instead, each by its row with the rarest label.
    """
    if groups is not None:
        rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
        names, firsts = np.unique(groups[rarest_first], return_index=True)
        leads = rarest_first[firsts]
        return _cut(parts[leads], labels[leads], None, fraction, seed, split)[np.searchsorted(names, groups)]
    rng, key = generator(seed, f"{split} split"), f"data.{split}_fraction"
    order = shuffled_by(parts * (labels.max() + 1) + labels, rng)
    taken = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    starts = np.flatnonzero(np.diff(parts[order], prepend=-1))
    taken[starts[np.logical_and.reduceat(taken, starts)]] = False
    if not taken.any():
        raise ConfigError(f"{key}={fraction}: leaves no sample to hold out from {len(order)}; raise it, or set it to 0")
    # Without a random turn, parts of one size would all give up the same quantiles of their labels.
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
    held_out, trained = rows_by_label(labels), rows_by_label(train_labels)
    for label in sorted(held_out.keys() & trained.keys()):
        holders, rows = np.sort(owner[trained[label]]), rng.permutation(held_out[label])
        dealt[rows] = holders[(np.arange(len(rows)) * len(holders) + rng.integers(len(holders))) // len(rows)]
    return dealt
