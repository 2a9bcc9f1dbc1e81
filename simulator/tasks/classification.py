"""One class a sample: cross-entropy and accuracy."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.errors import ConfigError
from simulator.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    takes, smooths_labels, has_own_gradient = "classification", True, True

    def check_output(self, output: Any, x: Tensor, classes: int) -> None:
        samples = len(x)
        if not isinstance(output, Tensor):
            raise ConfigError(f"model: returns a {type(output).__name__}, not a tensor of class scores")
        if output.dim() != 2 or len(output) != samples or output.shape[1] < classes:
            raise ConfigError(
                f"model: returns shape {tuple(output.shape)} for {samples} samples of {classes} classes, "
                f"not {(samples, classes)}"
            )

    def loss(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(output, y, reduction="none", label_smoothing=label_smoothing)

    def loss_and_gradient(
        self, output: Tensor, y: Tensor, shares: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        # With the few classes outermost, the softmax is vectorised over the samples.
        logs, labels = output.permute(2, 0, 1).log_softmax(0), y.unsqueeze(0)
        losses = -logs.gather(0, labels)[0]
        if label_smoothing:
            losses.lerp_(-logs.mean(0), label_smoothing)
        gradient = logs.exp_().scatter_add_(0, labels, torch.full_like(losses, label_smoothing - 1)[None])
        if label_smoothing:
            gradient -= label_smoothing / len(logs)
        return losses, gradient.mul_(shares).permute(1, 2, 0)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (output.argmax(1) == y).float(), "loss": self.loss(output, y)}
