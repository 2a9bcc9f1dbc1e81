"""What a source's labels are for: classes to tell apart, or numbers to predict."""

from dataclasses import replace

import numpy as np

from simulator.data.samples import Samples, Source
from simulator.errors import ConfigError
from simulator.notes import WARNING

# Whole numbers are taken for classes unless there are more than so many, with fewer than so many samples each.
MANY, FEW = 50, 5
STRATA = 10


def for_task(source: Source, wanted: str) -> Source:
    """The source for the task `wanted`, which may be `auto`, if its labels allow that."""
    if source.task != "classification" or source.classes and wanted != "regression":  # noqa: RUF021
        return source
    y = np.concatenate([samples.y for samples in source.splits.values() if len(samples.y)] or [np.zeros(0, int)])
    if y.dtype.kind == "U":
        if wanted == "regression":
            raise ConfigError(f"task=regression: the labels must be numbers, but one is {str(y[0])!r}")
        return source
    if wanted != "regression" and y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        raise ConfigError("the labels are one-hot rows. Give each sample's class number, or say task=regression")
    whole = y.ndim == 1 and bool(((y == np.round(y)) & (np.abs(y) < 2.0**63)).all())
    distinct, notes = len(np.unique(y)), source.notes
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
        raise ConfigError(f"the labels {odd}, so they are not classes. Use task=regression")
    if np.abs(y).max(initial=0) > np.finfo(np.float32).max:
        raise ConfigError(f"the label {np.abs(y).max()} is too large for float32")
    strata = min(STRATA, len(y) // STRATA + 1)
    edges = np.unique(np.quantile(y.reshape(len(y), -1)[:, 0], np.arange(1, strata) / strata))
    outputs = y[0].size

    def numeric(samples: Samples) -> Samples:
        target = samples.y.reshape(-1, outputs)
        return replace(samples, y=np.searchsorted(edges, target[:, 0]), target=target.astype(np.float32))

    splits = {name: numeric(samples) for name, samples in source.splits.items()}
    return replace(source, splits=splits, task="regression", classes=None, outputs=outputs, notes=notes)
