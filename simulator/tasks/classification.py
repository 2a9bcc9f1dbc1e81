"""Classes: one of many by cross-entropy, and one of two or several labels at once by binary cross-entropy."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.data.labels import NO_LABEL
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError, require
from simulator.models.outputs import first_of, widened
from simulator.tasks.task import OUTPUT, Supervised, TaskChoice, described
from simulator.torch_internals import tree_map_only


def labelled_rows(data: FederatedData) -> np.ndarray:
    """Among the training rows of all clients that may train."""
    return data.seen_rows[data.y[data.seen_rows] >= 0]


@option("task=auto,classification")
class Classification(Supervised):
    class_weights: tuple[float, ...] | Literal["none", "balanced"]
    weights: Tensor | None = derived()
    has_unlabelled: bool = derived()
    """Whether some training samples have a negative class, and so count in no loss.

    Plain cross-entropy sees to that by itself for torch's own mark, which keeps a step on the kernels."""

    takes, needs_logits = "classification", True
    class_axis: ClassVar[int | None] = 1

    def __post_init__(self) -> None:
        given = self.class_weights
        require(isinstance(given, str) or min(given, default=-1) >= 0, "task.class_weights", list(given), "at least 0")

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def fitted(self, data: FederatedData) -> TaskChoice:
        """Balanced weights give each class that the training rows hold the same total, and average 1."""
        marks = np.unique(data.y[data.y < 0]).tolist()
        is_plain = self.class_axis and self.loss is None and self.class_weights == "none"
        task = replace(self, has_unlabelled=bool(marks) and not (is_plain and marks == [NO_LABEL]))
        if self.class_weights == "none":
            return task
        if self.class_weights == "balanced":
            counts = np.bincount(data.y[labelled_rows(data)], minlength=len(data.labels))
            weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        else:
            weights, expectation = np.array(self.class_weights), f"one weight for each of {data.class_names[:20]}"
            require(len(weights) == len(data.labels), "task.class_weights", list(self.class_weights), expectation)
        return replace(task, weights=torch.tensor(weights, dtype=torch.float32))

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        if not isinstance(output, Tensor):
            raise ConfigError(f"model: returns a {type(output).__name__}, not a tensor of class scores")
        if output.dim() != 2 or len(output) != len(y) or output.shape[1] < outputs:
            raise ConfigError(
                f"model: returns shape {tuple(output.shape)} for {len(y)} samples of {outputs} classes, "
                f"not {(len(y), outputs)}. It needs an output for each class"
                + (", or task=binary for one logit" if outputs == 2 else "")
            )

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return F.cross_entropy(output, y, reduction="none", label_smoothing=label_smoothing)

    def losses(self, output: Any, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        if not self.has_unlabelled:
            losses = super().losses(output, y, label_smoothing)
        elif self.loss is None:
            losses = (y >= 0) * super().losses(output, y := y.clamp(min=0), label_smoothing)
        else:
            losses, y = self._of_labelled(output, y), y.clamp(min=0)
        return losses if self.weights is None else losses * self.weights[y]

    def _of_labelled(self, output: Any, y: Tensor) -> Tensor:
        """The user's loss may give a mean, so it sees no other samples."""
        rows, zeros = (y >= 0).nonzero()[:, 0], 0 * first_of(output).reshape(len(y), -1)[:, 0].float()
        if not len(rows):
            return zeros
        part = tree_map_only(Tensor, lambda each: each[rows] if each.shape[:1] == y.shape else each, output)
        return zeros.index_add(0, rows, self.by_users_loss(part, y[rows]).float())

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (output.argmax(1) == y).float(), "loss": self.usual_losses(output, y, 0), OUTPUT: output}


def _entropies(output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
    """Of each sample's logits [B, L]. Smoothing moves the labels towards a half."""
    logits = widened(output).reshape(len(y), -1)
    wanted = y.reshape(logits.shape).to(logits.dtype) * (1 - label_smoothing) + label_smoothing / 2
    return F.softplus(logits) - wanted * logits


def _by_logit(output: Tensor, y: Tensor) -> dict[str, Tensor]:
    right = (output.reshape(y.shape) > 0) == (y > 0)
    return {"accuracy": right.reshape(len(y), -1).float(), "loss": _entropies(output, y, 0)}


def _scores(output: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {name: values.mean(1) for name, values in _by_logit(output, y).items()} | {OUTPUT: output}


@option("task=binary")
class Binary(Classification):
    """The logit is that of the second class."""

    pooled, class_axis = ("auroc",), None

    def fitted_data(self, data: FederatedData) -> FederatedData:
        if len(data.labels) != 2:
            raise ConfigError(f"task=binary: needs two classes, not {len(data.labels):,}. Use task=classification")
        return replace(data, outputs=1)

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        if not isinstance(output, Tensor) or output.shape not in ((len(y),), (len(y), 1)):
            raise ConfigError(
                f"model: returns {described(output)} for {len(y)} samples, and task=binary needs {(len(y), 1)}. "
                "With an output for each class, use task=classification"
            )

    def for_users_loss(self, output: Tensor, y: Tensor) -> Tensor:
        return y.reshape(output.shape).to(widened(output).dtype)

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return _entropies(output, y, label_smoothing).mean(1)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return _scores(output, y)


@option("task=multi_label")
class MultiLabel(Supervised):
    has_unknown: bool = derived()
    """Whether some flags are negative, and so count in no loss and no score."""

    takes, pooled, needs_logits = "multi_label", ("f1", "auroc"), True

    def fitted(self, data: FederatedData) -> TaskChoice:
        targets = (data.target, *(split.target for split in data.held_out.values()))
        has_unknown = any(bool((target < 0).any()) for target in targets if isinstance(target, np.ndarray))
        if has_unknown and self.loss and self.loss_takes_logits:
            raise ConfigError(
                f"{self.loss_setting}: would take the unknown flags, which are -100, for targets. Leave task.loss out"
            )
        return replace(self, has_unknown=has_unknown)

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        if not isinstance(output, Tensor) or output.shape != (len(y), outputs):
            raise ConfigError(
                f"model: returns {described(output)} for {len(y)} samples, and task=multi_label needs "
                f"{(len(y), outputs)}, a logit for each label. For another kind of output, use task=custom"
            )

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        if not self.has_unknown:
            return _entropies(output, y, label_smoothing).mean(1)
        return (_entropies(output, y.clamp(min=0), label_smoothing) * (y >= 0)).mean(1)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        if not self.has_unknown:
            return _scores(output, y)
        sums = {name: (values * (y >= 0)).sum(1) for name, values in _by_logit(output, y.clamp(min=0)).items()}
        return sums | {"known": (y >= 0).sum(1), OUTPUT: output}

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        known = np.maximum(means.get("known", 1), 1e-12)
        return {name: means[name] / known for name in ("accuracy", "loss")}
