"""One class a sample: cross-entropy and accuracy."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from simulator.errors import ConfigError
from simulator.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    def check_output(self, output: Any, samples: int, classes: int) -> None:
        if not isinstance(output, Tensor):
            raise ConfigError(f"model: returns a {type(output).__name__}, not a tensor of class scores")
        if output.dim() != 2 or len(output) != samples or output.shape[1] < classes:
            raise ConfigError(
                f"model: returns shape {tuple(output.shape)} for {samples} samples of {classes} classes, "
                f"not {(samples, classes)}"
            )

    def loss(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(output, y, reduction="none", label_smoothing=label_smoothing)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (output.argmax(1) == y).float(), "loss": self.loss(output, y)}
