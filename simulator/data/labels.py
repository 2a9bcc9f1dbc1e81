"""What a source's labels are for: classes, flags, masks, numbers to predict, or the user's own task."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simulator.data import masks
from simulator.data.samples import Source
from simulator.errors import ConfigError
from simulator.notes import WARNING

# Whole numbers are taken for classes unless there are more than so many, with fewer than so many samples each.
MANY, FEW = 50, 5
STRATA = 10


def for_task(source: Source, wanted: str, ignored: int = masks.IGNORED, has_own_loss: bool = False) -> Source:
    """The source for the task `wanted`, which may be `auto`, if its labels allow that. `ignored` is for masks."""
    if source.task != "classification":
        return source
    ys = [samples.y for samples in source.splits.values() if len(samples.y)] or [np.zeros(0, int)]
    if wanted == "segmentation" or (wanted == "auto" and ys[0].ndim > 2):
        return masks.for_segmentation(source, ignored, is_implied=wanted == "auto")
    if wanted == "multi_label":
        return _for_flags(source, np.concatenate(ys))
    if ys[0].dtype.kind == "U" and wanted == "regression":
        raise ConfigError(f"task=regression: the labels must be numbers, but one is {str(ys[0][0])!r}")
    if ys[0].dtype.kind == "U" or (source.classes and wanted != "regression"):
        return replace(source, task="custom") if wanted == "custom" else source
    y = np.concatenate(ys)
    if wanted == "custom":
        return _left_alone(source, y)
    if wanted != "regression" and _are_flags(y):
        if (y.sum(1) == 1).all():
            raise ConfigError(
                "the labels are one-hot rows. Give each sample's class number, or say task=multi_label or regression"
            )
        if wanted == "auto" and not has_own_loss:
            return _for_flags(source, y)
        doubt = f"{WARNING}with task.loss, columns of 0 and 1 are scored as task=regression. For F1 and AUROC, say "
        source = replace(source, notes=(*source.notes, f"{doubt}task=multi_label"))
    return _for_classes_or_numbers(source, y, wanted)


def _for_classes_or_numbers(source: Source, y: np.ndarray, wanted: str) -> Source:
    whole, distinct, notes = _are_whole(y), len(np.unique(y)), source.notes
    if wanted == "auto" and whole and distinct > max(MANY, len(y) / FEW):
        wanted = "regression"
        notes += (
            f"{WARNING}{len(y):,} labels have {distinct:,} values, so this is regression. "
            "If it is not, say task=classification",
        )
    if wanted == "auto" and whole and distinct > 2 * STRATA:
        notes += (f"the {distinct} whole-number labels are taken for classes. For a quantity, say task=regression",)
    if wanted != "regression" and whole:
        splits = {name: replace(s, y=s.y.astype(np.int64)) for name, s in source.splits.items()}
        return replace(source, splits=splits, notes=notes)
    if wanted not in ("auto", "regression"):
        odd = f"have shape {y.shape[1:]}" if y.ndim > 1 else f"include {y[np.argmax(y != np.round(y))]}"
        fitting = "segmentation" if y.ndim > 2 else "multi_label" if _are_flags(y) else "regression"
        raise ConfigError(f"the labels {odd}, so they are not classes. Use task={fitting} or task=custom")
    return _with_targets(replace(source, notes=notes), "regression", (y[0].size,), _float32(y), _deciles(y))


def _for_flags(source: Source, y: np.ndarray) -> Source:
    """A sample's stratum is the rarest label that it has."""
    if not _are_flags(y):
        found = f"include {y[~np.isin(y, (0, 1))][0]}" if y.ndim == 2 else f"have shape {y.shape}"
        raise ConfigError(f"task=multi_label: needs two or more columns of 0 and 1, but the labels {found}")
    rarest_first = np.argsort(y.sum(0), kind="stable")

    def strata(own: np.ndarray) -> np.ndarray:
        return np.where(own.any(1), 1 + rarest_first[own[:, rarest_first].argmax(1)], 0)

    return _with_targets(source, "multi_label", y.shape[1:], np.float32, strata)


def _left_alone(source: Source, y: np.ndarray) -> Source:
    """The targets keep their shape and their values. Those that could be classes are stratified as such."""
    dtype, values = _float32(y) if y.dtype.kind == "f" else np.int64, np.unique(y) if _are_whole(y) else None
    if values is None or len(values) > max(MANY, len(y) / FEW):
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
