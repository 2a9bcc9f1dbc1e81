"""Scores that need all of a split's predictions at once, such as the area under the ROC curve, and the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simulator.choices import LIVE, locate
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError, nearest
from simulator.notes import Notes

Score = Callable[[np.ndarray, np.ndarray], Any]
"""Of the outputs [N, ...] and the targets. None where it is not defined."""

OF_CLASSES = ("auroc", "auprc", "balanced_accuracy", "f1")
USUAL = ("accuracy", "loss", "rmse", "mae")


def pooled_scores(names: Sequence[str], task: str, data: FederatedData, notes: Notes) -> dict[str, Score]:
    """By the names under which they are reported."""
    found: dict[str, Score] = {}
    positive = _positive(data, notes if set(names) & {"auroc", "auprc", "f1"} else Notes())
    for name in dict.fromkeys(names):
        short = name.removeprefix(LIVE).rpartition(".")[2]
        if name == short and name not in OF_CLASSES:
            hint = nearest(name, [*OF_CLASSES, "dissimilarity"])
            raise ConfigError(f"eval.metrics={name}: unknown. {hint} Name your own as module.function")
        if task not in ("classification", "regression")[: 1 + (name != short)]:
            raise ConfigError(f"eval.metrics={name}: doesn't apply to task={task}")
        if short in found or short in USUAL:
            raise ConfigError(f"eval.metrics={name}: another score is called {short}")
        found[short] = _of_classes(name, positive) if name == short else locate(name, "eval.metrics")
    return found


def _positive(data: FederatedData, notes: Notes) -> int | None:
    names = list(map(str, data.class_names))
    if data.positive is not None:
        matches = [k for k, name in enumerate(names) if name == data.positive]
        matches = matches or [
            k for k, name in enumerate(names) if name.lower() == data.positive.lower().removesuffix(".0")
        ]
        if len(matches) != 1:
            raise ConfigError(f"data.positive={data.positive}: not among the classes {', '.join(names[:20])}")
        return matches[0]
    if len(names) == 2:
        notes.info(f"the positive class is {names[1]}; data.positive names another")
    return 1 if len(names) == 2 else None


def _of_classes(name: str, positive: int | None) -> Score:
    """For the positive class against the rest, or else the plain mean over the classes that the samples hold."""

    def score(output: np.ndarray, y: np.ndarray) -> float | None:
        from scipy.special import logsumexp
        from sklearn import metrics

        held, predicted = np.unique(y), output.argmax(1)
        if name == "balanced_accuracy":
            return float(np.mean([(predicted[y == label] == label).mean() for label in held]))
        if (positive is not None and positive not in held) or (name != "f1" and len(held) < 2):
            return None
        classes = held if positive is None else [positive]
        if name == "f1":
            return float(metrics.f1_score(y, predicted, labels=classes, average="macro", zero_division=0))
        area = metrics.roc_auc_score if name == "auroc" else metrics.average_precision_score
        # Log-odds rank as probabilities do, and don't round to ties near 1.
        wide = output.astype(float)
        return float(np.mean([area(y == k, wide[:, k] - logsumexp(np.delete(wide, k, 1), 1)) for k in classes]))

    return score
