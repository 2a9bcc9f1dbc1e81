"""What a source's labels are for: classes, flags, masks, numbers to predict, or the user's own task."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simulator.data.samples import Source
from simulator.errors import ConfigError
from simulator.notes import Notes, counted

NO_LABEL = -100
"""torch's own `ignore_index`."""
# So many whole numbers are always classes; in a table, more than twice as many never plainly are.
FEW = 10
# Whole numbers can't be classes if there are more than so many, with fewer than two samples each.
MANY = 50
STRATA = 10
ON_FLAGS = ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits")


def for_task(source: Source, wanted: str, unlabelled: str, loss: str | None, notes: Notes) -> Source:
    """The source for the task `wanted`, which may be `auto`, if its labels allow that. They are no masks.

    `unlabelled` and `loss` are the settings `data.unlabelled` and `task.loss`.
    """
    y = _all_labels(source)
    is_text = y.dtype.kind == "U"
    if is_text and wanted == "regression":
        raise ConfigError(f"task=regression: the labels must be numbers, but one is {str(y[0])!r}")
    if wanted == "auto":
        wanted = "classification" if is_text or source.classes else _implied(source, y, unlabelled, loss, notes)
    if wanted == "multi_label":
        return _for_flags(source, y, unlabelled, notes)
    if wanted in ("regression", "custom"):
        y = _all_labels(source := _without(source, unlabelled, notes))
        if wanted == "regression":
            return _with_targets(source, "regression", (y[0].size,), _float32(y), _deciles(y))
        return replace(source, task="custom") if is_text or source.classes else _left_alone(source, y)
    if not is_text:
        _check_classes(y)
        source = replace(source, splits={name: replace(s, y=s.y.astype(np.int64)) for name, s in source.splits.items()})
    return _with_unlabelled(source, unlabelled, notes)


def _all_labels(source: Source) -> np.ndarray:
    return np.concatenate([samples.y for samples in source.splits.values() if len(samples.y)] or [np.zeros(0, int)])


def _are(y: np.ndarray, label: str) -> np.ndarray:
    """Which of the labels are the one that a setting spells."""
    if y.dtype.kind == "U":
        return (y == label) & (label not in ("auto", "none"))
    try:
        return y == float(label)
    except ValueError:
        return np.zeros(y.shape, bool)


def _implied(source: Source, y: np.ndarray, unlabelled: str, loss: str | None, notes: Notes) -> str:
    """What numbers are for. Where they leave that open, the user is asked."""
    if y.ndim == 2 and np.isin(y, (NO_LABEL, -1, 0, 1)).all():
        return _implied_by_flags(y, unlabelled, loss, notes)
    if not _are_whole(y):
        return "regression"
    y = y[~_are(y, unlabelled)]
    if np.isin(y[y < 0], (NO_LABEL, -1)).all():
        y = y[y >= 0]
    values, counts = np.unique(y, return_counts=True)
    if len(values) <= FEW or (_are_numbered(values, counts) and (len(values) <= 2 * FEW or not source.columns)):
        return "classification"
    found = f"the labels are {len(values):,} whole numbers from {values[0]:.0f} to {values[-1]:.0f}"
    if (values[0] < 0 and len(values) > 2 * FEW) or len(values) > max(MANY, len(y) / 2):
        notes.info(f"{found}, so the task is regression")
        return "regression"
    notes.ask(f"{found}. For a quantity, say task=regression; for classes, task=classification")
    return "classification"


def _are_numbered(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether they run from 0 or 1, as classes do, without the gaps and the thin upper end of a quantity."""
    if values[0] not in (0, 1) or len(values) < 0.8 * values[-1] or counts.mean() < 2:
        return False
    return bool(counts[-(len(counts) // 5) :].mean() >= np.median(counts) / 2)


def _check_not_one_hot(y: np.ndarray) -> None:
    if _are_flags(y) and (y.sum(1) == 1).all():
        raise ConfigError(
            "the labels are one-hot rows. Give each sample's class number, or say task=multi_label or regression"
        )


def _implied_by_flags(y: np.ndarray, unlabelled: str, loss: str | None, notes: Notes) -> str:
    _check_not_one_hot(y)
    if (y == -1).any() and unlabelled != "-1":
        notes.ask(
            "the labels are columns of flags with -1 among them. If that is unknown, say task=multi_label "
            "data.unlabelled=-1; if it is no, task=multi_label data.unlabelled=none; for numbers, task=regression"
        )
        return "regression"
    if loss and not loss.endswith(ON_FLAGS):
        notes.ask(
            "the labels are columns of 0 and 1. If task.loss takes a logit for each, say task=multi_label; "
            "if the model predicts them as numbers, task=regression"
        )
        return "regression"
    return "multi_label"


def _check_classes(y: np.ndarray) -> None:
    _check_not_one_hot(y)
    if not _are_whole(y):
        odd = f"have shape {y.shape[1:]}" if y.ndim > 1 else f"include {y[np.argmax(y != np.round(y))]}"
        fitting = "segmentation" if y.ndim > 2 else "multi_label" if _are_flags(y) else "regression"
        raise ConfigError(f"the labels {odd}, so they are not classes. Use task={fitting} or task=custom")


def _with_unlabelled(source: Source, typed: str, notes: Notes) -> Source:
    """Samples without a class keep their label, so that they are split and partitioned like the others."""
    values = np.unique(_all_labels(source))
    is_typed, is_usual, is_doubtful = (_are(values, label) for label in (typed, str(NO_LABEL), "-1"))
    others = values[~(is_typed | is_usual | is_doubtful)]
    # In a scale with other negative steps, and beside one other class, these two are classes.
    may_be_none = typed != "none" and (others.dtype.kind == "U" or (others >= 0).all())
    is_none = is_typed | (is_usual & (may_be_none and len(others) + is_doubtful.sum() > 1))
    if typed == "auto" and may_be_none and is_doubtful.any() and len(others) > 1:
        notes.ask(
            "some labels are -1. If those samples have no label, say data.unlabelled=-1; "
            "if it is a class, data.unlabelled=none"
        )
    if not is_none.any():
        if typed not in ("auto", "none") and values.dtype.kind != "U":
            notes.warn(f"data.unlabelled={typed} has no effect, since no sample has that label")
        return source
    if not (source.purpose.mends_data or is_typed.any()):
        notes.trained_wrongly(f"it took the label {NO_LABEL} for a class")
        return source
    label, splits = values[is_typed if is_typed.any() else is_none][0], {}
    for name, samples in source.splits.items():
        lacking = np.isin(samples.y, values[is_none])
        if name == "train" or not (len(lacking) and lacking.all()):
            splits[name] = replace(samples, y=np.where(lacking, label, samples.y))
        else:
            notes.info(f"the {name} split has no labels, so it is left out")
    if (splits["train"].y == label).all():
        raise ConfigError(f"no training sample has a label, since {label} stands for none")
    return replace(source, splits=splits, unlabelled=label.item())


def _without(source: Source, unlabelled: str, notes: Notes) -> Source:
    """Without the samples that lack a target, or a part of it."""
    marked = {name: _are(samples.y, unlabelled) for name, samples in source.splits.items()}
    lacking = {name: np.asarray(own.any(tuple(range(1, own.ndim)))) for name, own in marked.items()}
    if not (count := sum(int(own.sum()) for own in lacking.values())):
        return source
    if lacking["train"].all():
        raise ConfigError(f"no training sample has a label, since {unlabelled} stands for none")
    notes.info(f"{counted(count, 'sample')} with the label {unlabelled} count in no loss and no score")
    return replace(source, splits={name: s[~lacking[name]] for name, s in source.splits.items()})


def _for_flags(source: Source, y: np.ndarray, unlabelled: str, notes: Notes) -> Source:
    """An unknown flag becomes NO_LABEL. A sample's stratum is the rarest label that it has."""

    def flags(own: np.ndarray) -> np.ndarray:
        if unlabelled == "none":
            return np.where(own == -1, 0, own)
        return np.where(_are(own, unlabelled), np.float32(NO_LABEL), own)

    if y.ndim != 2:
        raise ConfigError(
            f"task=multi_label: needs two or more columns of 0 and 1, but the labels have shape {y.shape}"
        )
    if len(odd := (y := flags(y))[~np.isin(y, (NO_LABEL, 0, 1))]):
        raise ConfigError(
            f"task=multi_label: needs two or more columns of 0 and 1, but the labels include {odd[0]:g}. "
            f"If that is unknown, say data.unlabelled={odd[0]:g}"
            + "; if it is no, data.unlabelled=none"
            * int(odd[0] == -1)
        )
    if unknown := int((y == NO_LABEL).sum()):
        notes.info(f"{unknown:,} of the {y.size:,} flags are unknown, and count in no loss and no score")
    rarest_first = np.argsort((y > 0).sum(0), kind="stable")

    def strata(own: np.ndarray) -> np.ndarray:
        return np.where((own > 0).any(1), 1 + rarest_first[(own[:, rarest_first] > 0).argmax(1)], 0)

    source = replace(source, splits={name: replace(s, y=flags(s.y)) for name, s in source.splits.items()})
    return _with_targets(source, "multi_label", y.shape[1:], np.float32, strata)


def _left_alone(source: Source, y: np.ndarray) -> Source:
    """The targets keep their shape and their values. Those that could be classes are stratified as such."""
    dtype, values = _float32(y) if y.dtype.kind == "f" else np.int64, np.unique(y) if _are_whole(y) else None
    if values is None or len(values) > max(MANY, len(y) / 5):
        return _with_targets(source, "custom", y.shape[1:], dtype, _deciles(y))
    source = _with_targets(source, "custom", (), dtype, values.searchsorted)
    return replace(source, outputs=1 if y.dtype.kind == "f" else max(len(values), int(values[-1]) + 1))


def _with_targets(
    source: Source, task: str, shape: tuple[int, ...], dtype: type, strata: Callable[[np.ndarray], np.ndarray]
) -> Source:
    """The labels become targets of this shape, and `strata` of them serve to partition and to stratify."""
    targets = {name: samples.y.reshape(-1, *shape) for name, samples in source.splits.items()}
    splits = {
        name: replace(samples, y=strata(targets[name]), target=targets[name].astype(dtype))
        for name, samples in source.splits.items()
    }
    return replace(source, splits=splits, task=task, classes=None, outputs=int(np.prod(shape)))


def _deciles(y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Of each sample's first number."""

    def firsts(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, y[0].size)[:, 0]

    strata = min(STRATA, len(y) // STRATA + 1)
    edges = np.unique(np.quantile(firsts(y).astype(float), np.arange(1, strata) / strata))
    return lambda own: np.searchsorted(edges, firsts(own))


def _float32(y: np.ndarray) -> type:
    if np.abs(y).max(initial=0) > np.finfo(np.float32).max:
        raise ConfigError(f"the label {np.abs(y).max()} is too large for float32")
    return np.float32


def _are_whole(y: np.ndarray) -> bool:
    return y.ndim == 1 and bool(((y == np.round(y)) & (np.abs(y) < 2.0**63)).all())


def _are_flags(y: np.ndarray) -> bool:
    return y.ndim == 2 and bool(((y == 0) | (y == 1)).all())
