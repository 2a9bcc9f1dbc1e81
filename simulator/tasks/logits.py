"""Yes or no from a logit, by binary cross-entropy: for one of two classes, or for each of several labels."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError
from simulator.models.outputs import widened
from simulator.tasks.classification import Classification
from simulator.tasks.supervised import Supervised
from simulator.tasks.task import OUTPUT, Task, described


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

    def check_output(self, output: Any, x: Tensor, outputs: int) -> None:
        if not isinstance(output, Tensor) or output.shape not in ((len(x),), (len(x), 1)):
            raise ConfigError(
                f"model: returns {described(output)} for {len(x)} samples, and task=binary needs {(len(x), 1)}. "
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

    def fitted(self, data: FederatedData) -> Task:
        targets = (data.target, *(split.target for split in data.held_out.values()))
        has_unknown = any(bool((target < 0).any()) for target in targets if target is not None)
        if has_unknown and self.loss and self.loss_takes_logits:
            raise ConfigError(
                f"{self.loss_setting}: would take the unknown flags, which are -100, for targets. Leave task.loss out"
            )
        return replace(self, has_unknown=has_unknown)

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def check_output(self, output: Any, x: Tensor, outputs: int) -> None:
        if not isinstance(output, Tensor) or output.shape != (len(x), outputs):
            raise ConfigError(
                f"model: returns {described(output)} for {len(x)} samples, and task=multi_label needs "
                f"{(len(x), outputs)}, a logit for each label. For another kind of output, use task=custom"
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
