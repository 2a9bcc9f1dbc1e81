"""Scores that need all of a split's predictions at once, such as the area under the ROC curve, and the user's own."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simulator.choices import LIVE, locate
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError, nearest
from simulator.models.outputs import Output
from simulator.notes import Notes, typed
from simulator.tasks.task import TaskChoice
from simulator.tasks.text_scores import TEXT_SCORES

Score = Callable[[np.ndarray, np.ndarray], Any]
"""Of the outputs [N, ...] and the targets. None where it is not defined."""

OF_CLASSES = ("auroc", "auprc", "balanced_accuracy", "f1")
WITH_CLASSES = ("classification", "binary", "multi_label", "tagging")
WITH_OUTPUTS = (*WITH_CLASSES, "regression", "segmentation", "custom")
USUAL = {"custom": ("loss",), "segmentation": ("dice", "foreground_dice", "iou", "accuracy", "loss")}
# Of two classes, these differ with the positive one. AUROC doesn't.
ONE_SIDED = {"auprc", "f1"}
# Labels that say which of them is positive: the second.
PAIRS = "0 1,-1 1,no yes,n y,false true,f t,negative positive,neg pos,- +,absent present,normal abnormal"


def pooled_scores(names: Sequence[str], task: TaskChoice, data: FederatedData, notes: Notes) -> dict[str, Score]:
    """Those that the task always has, and those asked for, by the names under which they are reported."""
    found: dict[str, Score] = {}
    shorts = {name: name.removeprefix(LIVE).rpartition(".")[2] for name in names}
    shorts = {name: name for name in task.pooled if name not in shorts.values()} | shorts
    positive = _positive(data, sorted(shorts.keys() & ONE_SIDED), notes)
    for name, short in shorts.items():
        if name == short and name not in OF_CLASSES:
            hint = nearest(name, [*OF_CLASSES, *TEXT_SCORES, "dissimilarity"])
            raise ConfigError(f"eval.metrics={name}: unknown. {hint} Name your own as module.function")
        if task.name not in (WITH_CLASSES if name == short else WITH_OUTPUTS):
            raise ConfigError(f"eval.metrics={name}: doesn't apply to task={task.name}")
        if short in found or short in USUAL.get(task.name, ("accuracy", "loss", "rmse", "mae")):
            raise ConfigError(f"eval.metrics={name}: another score is called {short}")
        if name != short:
            found[short] = _of_own_outputs(locate(name, "eval.metrics"), task.output)
        elif task.name == "multi_label":
            found[short] = _of_labels(name)
        elif task.name == "tagging":
            found[short] = _of_tokens(_of_classes(name, 1 if data.outputs == 2 else None, is_logit=False))
        else:
            found[short] = _of_classes(name, positive, is_logit=task.name == "binary")
    return found


def _of_own_outputs(score: Score, output: Output) -> Score:
    """The user's function gets probabilities from a model that gives them."""
    if (ending := output.endings[False]) is None:
        return score
    from scipy.special import expit

    return lambda logits, y: score(np.exp(logits) if ending == "softmax" else expit(logits), y)


def usual_positive(names: list[str]) -> int | None:
    """Which of two labels is positive, if they say so themselves, as `fraud` and `not fraud` do."""
    for positive in (0, 1):
        yes, no = names[positive].lower(), names[1 - positive].lower()
        if f"{no} {yes}" in PAIRS.split(",") or re.fullmatch(f"(no|non|not)[ _-]?{re.escape(yes)}", no):
            return positive
    return None


def _positive(data: FederatedData, one_sided: list[str], notes: Notes) -> int | None:
    names = list(map(str, data.class_names))
    if data.positive is not None:
        matches = [k for k, name in enumerate(names) if name == data.positive]
        matches = matches or [
            k for k, name in enumerate(names) if name.lower() == data.positive.lower().removesuffix(".0")
        ]
        if len(matches) != 1:
            raise ConfigError(f"data.positive={data.positive}: not among the classes {', '.join(names[:20])}")
        return matches[0]
    if len(names) != 2:
        return None
    if not one_sided:
        return 1
    if (positive := usual_positive(names)) is None:
        first, second = (typed("data.positive", name if name.isidentifier() else f'"{name}"') for name in names)
        raise ConfigError(f"eval.metrics={one_sided[0]}: needs to know the positive class. Say {first} or {second}")
    notes.info(f"the positive class is {names[positive]}")
    return positive


def _of_classes(name: str, positive: int | None, is_logit: bool) -> Score:
    """For the positive class against the rest, or else the plain mean over the classes that the samples hold."""

    def score(output: np.ndarray, y: np.ndarray) -> float | None:
        from scipy.special import logsumexp
        from sklearn import metrics

        if is_logit:
            output = np.stack([np.zeros(len(y)), output.ravel()], 1)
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


def _of_tokens(score: Score) -> Score:
    """Each token with a label counts as a sample."""

    def of_labelled(output: np.ndarray, y: np.ndarray) -> Any:
        return score(output[np.nonzero(y >= 0)], y[y >= 0])

    return of_labelled


def _of_labels(name: str) -> Score:
    """The plain mean over the labels for which the score is defined."""
    of_one = _of_classes(name, 1, is_logit=True)

    def score(output: np.ndarray, y: np.ndarray) -> float | None:
        flags, known = y > 0, y >= 0
        if name == "f1":
            said = (output > 0) & known
            found = (2 * (flags & said).sum(0) / np.maximum(flags.sum(0) + said.sum(0), 1))[flags.any(0)]
        elif name == "auroc" and known.all():
            found = _areas(output, flags)
        else:
            columns = (column for column in range(y.shape[1]) if known[:, column].any())
            each = (of_one(output[known[:, k], k], flags[known[:, k], k].astype(int)) for k in columns)
            found = np.array([value for value in each if value is not None])
        return float(found.mean()) if len(found) else None

    return score


def _areas(output: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """The AUROC of each column that has both values, by ranks: it is wanted every round, of perhaps thousands."""
    from scipy.stats import rankdata

    positives = flags.sum(0)
    pairs, wins = positives * (len(flags) - positives), (rankdata(output, axis=0) * flags).sum(0, float)
    return np.asarray((wins - positives * (positives + 1) / 2)[pairs > 0] / pairs[pairs > 0])
