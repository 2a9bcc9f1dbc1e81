"""Labels with an entry for each token, step or node of a sample, and others that are no single array."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from simulator.data.columns import Column, Ragged, Stored, Tree, TreePath, columns_of, name_of
from simulator.data.inputs import ATTENTION_MASK, DECODER_IDS, INPUT_IDS, Inputs
from simulator.data.labels import NO_LABEL
from simulator.data.samples import Samples, Source
from simulator.errors import ConfigError
from simulator.notes import Notes, counted

TASKS = ("next_token", "tagging")


def are_sequences(source: Source, wanted: str) -> bool:
    train = source.splits.get("train")
    if train is None or isinstance(train.target, Tree):
        return train is not None
    return train.y.ndim > 1 and (wanted in TASKS or (wanted == "auto" and _implied(source) == "next_token"))


def for_task(source: Source, wanted: str, notes: Notes) -> Source:
    """The labels become the targets of the task `wanted`, which may be `auto`."""
    splits = {name: samples for name, samples in source.splits.items() if len(samples.y)}
    source, wanted = replace(source, splits=splits, classes=None), _implied(source) if wanted == "auto" else wanted
    if wanted == "custom":
        return replace(source, task="custom", outputs=1)
    if wanted not in TASKS:
        raise ConfigError(
            "the labels are several tensors, or differ in size, and are not plainly a class for each token or node. "
            "Say task=tagging if they are, task=next_token for texts, or else task=custom"
        )
    if not all(_are_rows_of_whole_numbers(_labels(samples)) for samples in splits.values()):
        raise ConfigError(f"task={wanted}: needs a row of whole numbers as each sample's label, with -100 for none")
    if wanted == "next_token":
        source = _for_next_token(source)
    splits, most = {}, 0
    for name, samples in source.splits.items():
        labels = _labels(samples)
        known = [own[own != NO_LABEL] for own in _rows(labels)]
        if (least := min(own.min(initial=0) for own in known)) < 0:
            raise ConfigError(f"task={wanted}: the {name} labels include {least}. They go from 0, with -100 for none")
        most, is_kept = max(most, *(own.max(initial=0) for own in known)), np.array([len(own) > 0 for own in known])
        if not is_kept.any():
            raise ConfigError(f"task={wanted}: all the {name} labels are -100, so nothing is to be predicted")
        if not is_kept.all():
            notes.info(f"{counted(int((~is_kept).sum()), f'{name} sample')} with no label but -100 are left out")
        # A sample's stratum is its commonest tag besides 0.
        strata = [np.bincount(own[own > 0], minlength=1).argmax() if wanted == "tagging" else 0 for own in known]
        target = Tree({(): labels}) if isinstance(labels, Ragged) else np.asarray(labels, np.int64)
        splits[name] = replace(samples, y=np.array(strata, np.int64), target=target)[is_kept]
        if wanted == "next_token":
            most = max(most, *(own.max(initial=0) for own in _rows(columns_of(samples.x)[_ids_path(samples.x)])))
    return replace(source, splits=splits, task=wanted, outputs=int(most) + 1)


def _labels(samples: Samples) -> Column:
    """The first, if there are several."""
    return next(iter(columns_of(samples.y if samples.target is None else samples.target).values()))


def _rows(column: Column) -> Iterable[np.ndarray]:
    return column if isinstance(column, Ragged) else np.asarray(column)


def _lengths(column: Column) -> np.ndarray:
    """On each sample's first axis."""
    return column.sizes[:, 0] if isinstance(column, Ragged) else np.full(len(column), [*column.shape, 0][1])


def _are_rows_of_whole_numbers(column: Column) -> bool:
    return column.dtype.kind in "iu" and len(column.largest if isinstance(column, Ragged) else column.shape[1:]) == 1


def _ids_path(x: Stored) -> TreePath:
    return min(columns_of(x), key=lambda path: path[-1:] != (INPUT_IDS,))


def _implied(source: Source) -> str:
    train, language = source.splits["train"], source.purpose.language
    labels, ids = _labels(train), columns_of(train.x)[_ids_path(train.x)]
    if not _are_rows_of_whole_numbers(labels) or (isinstance(train.target, Tree) and len(train.target.columns) > 1):
        return ""
    has_decoder = language is not None and language.start is not None
    is_named = source.inputs is not None and (INPUT_IDS,) in [leaf.path for leaf in source.inputs.leaves]
    if is_named and (has_decoder or _repeat(labels, ids)):
        return "next_token"
    fits = (np.array_equal(_lengths(labels), _lengths(column)) for column in columns_of(train.x).values())
    return "tagging" if any(fits) else ""


def _repeat(labels: Column, ids: Column) -> bool:
    """Whether the labels are the tokens at their own places, as Hugging Face has them, and not the next ones."""
    return _are_rows_of_whole_numbers(ids) and all(
        own.shape == tokens.shape and ((own == tokens) | (own == NO_LABEL)).all()
        for own, tokens in zip(_rows(labels), _rows(ids), strict=True)
    )


def _for_next_token(source: Source) -> Source:
    """Each target becomes the token after its place. Padding that an attention mask marks is cut off."""
    train, language = source.splits["train"], source.purpose.language
    path, start = _ids_path(train.x), language.start if language else None
    if not _are_rows_of_whole_numbers(columns_of(train.x)[path]):
        raise ConfigError(f"task=next_token: needs a row of token ids in '{name_of(path)}'")
    shifts = start is None and all(_repeat(_labels(s), columns_of(s.x)[path]) for s in source.splits.values())
    splits: list[dict[TreePath | None, list[np.ndarray]]] = []
    for name, samples in source.splits.items():
        columns: dict[TreePath | None, Column] = {None: _labels(samples)}
        columns |= {key or (INPUT_IDS,): own for key, own in columns_of(samples.x).items()}
        if start is None and not np.array_equal(_lengths(columns[None]), _lengths(columns[path or (INPUT_IDS,)])):
            raise ConfigError(f"task=next_token: the {name} labels must be as long as their rows of token ids")
        rows = (
            _cut(dict(zip(columns, own, strict=True)), shifts, start)
            for own in zip(*map(_rows, columns.values()), strict=True)
        )
        splits.append({})
        for key, own in (each for row in rows for each in row.items()):
            splits[-1].setdefault(key, []).append(own)
    if start is None and not shifts and not isinstance(train.x, Tree):
        return source
    stored = {key: _column([split[key] for split in splits]) for key in splits[0]}
    targets, found = stored.pop(None), {}
    for place, (name, samples) in enumerate(source.splits.items()):
        x = Tree({key: own[place] for key, own in stored.items() if key is not None})
        found[name] = replace(samples, x=x, target=Tree({(): targets[place]}))
    return replace(source, splits=found, inputs=Inputs.of(x))


def _cut(
    sample: dict[TreePath | None, np.ndarray], shifts: bool, start: int | None
) -> dict[TreePath | None, np.ndarray]:
    """Its labels are under None. With a `start`, they are what a decoder writes after that token."""
    labels = sample.pop(None)
    shape = sample[min(sample, key=lambda path: path != (INPUT_IDS,))].shape
    real = sample.pop((ATTENTION_MASK,), np.ones(shape)) != 0
    x = {path: own[real][: -1 if shifts else None] if own.shape == shape else own for path, own in sample.items()}
    if start is None:
        return x | {None: labels[real][int(shifts) :]}
    labels = labels[labels != NO_LABEL]
    return x | {(DECODER_IDS,): np.append(start, labels)[:-1], None: labels}


def _column(splits: list[list[np.ndarray]]) -> list[Column]:
    first = splits[0][0]
    return [*Ragged.of(splits, first.dtype, (0,))] if first.ndim else [np.array(own) for own in splits]
