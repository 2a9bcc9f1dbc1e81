"""Yes or no from a logit, by binary cross-entropy: for one of two classes, or for each of several labels."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.data.federated import FederatedData
from simulator.errors import ConfigError
from simulator.tasks.classification import Classification
from simulator.tasks.supervised import Supervised
from simulator.tasks.task import OUTPUT, described


def widened(output: Tensor) -> Tensor:
    """At least float32, whatever the precision."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _entropies(output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
    """The mean over each sample's logits. Smoothing moves the labels towards a half."""
    logits = widened(output).reshape(len(y), -1)
    wanted = y.reshape(logits.shape).to(logits.dtype) * (1 - label_smoothing) + label_smoothing / 2
    return (F.softplus(logits) - wanted * logits).mean(1)


def _scores(output: Tensor, y: Tensor) -> dict[str, Tensor]:
    right = (output.reshape(y.shape) > 0) == (y > 0)
    return {"accuracy": right.reshape(len(y), -1).float().mean(1), "loss": _entropies(output, y, 0), OUTPUT: output}


@dataclass(frozen=True)
class Binary(Classification):
    """The logit is that of the second class."""

    pooled = ("auroc",)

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
        return _entropies(output, y, label_smoothing)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return _scores(output, y)


@dataclass(frozen=True)
class MultiLabel(Supervised):
    takes, pooled = "multi_label", ("f1", "auroc")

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
        return _entropies(output, y, label_smoothing)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return _scores(output, y)
