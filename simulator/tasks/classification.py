"""One class a sample: cross-entropy and accuracy."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import derived
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError, require
from simulator.tasks.supervised import Supervised
from simulator.tasks.task import OUTPUT, Task


@dataclass(frozen=True)
class Classification(Supervised):
    class_weights: tuple[float, ...] | Literal["none", "balanced"]
    weights: Tensor | None = derived()

    takes = "classification"

    def __post_init__(self) -> None:
        given = self.class_weights
        require(isinstance(given, str) or min(given, default=-1) >= 0, "task.class_weights", list(given), "at least 0")

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def fitted(self, data: FederatedData) -> Task:
        """Balanced weights give each class that the training rows hold the same total, and average 1."""
        if self.class_weights == "none":
            return self
        if self.class_weights == "balanced":
            counts = np.bincount(data.y[data.seen_rows], minlength=len(data.labels))
            weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        else:
            weights, expectation = np.array(self.class_weights), f"one weight for each of {data.class_names[:20]}"
            require(len(weights) == len(data.labels), "task.class_weights", list(self.class_weights), expectation)
        return replace(self, weights=torch.tensor(weights, dtype=torch.float32))

    def check_output(self, output: Any, x: Tensor, outputs: int) -> None:
        if not isinstance(output, Tensor):
            raise ConfigError(f"model: returns a {type(output).__name__}, not a tensor of class scores")
        if output.dim() != 2 or len(output) != len(x) or output.shape[1] < outputs:
            raise ConfigError(
                f"model: returns shape {tuple(output.shape)} for {len(x)} samples of {outputs} classes, "
                f"not {(len(x), outputs)}. It needs an output for each class"
                + (", or task=binary for one logit" if outputs == 2 else "")
            )

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return F.cross_entropy(output, y, reduction="none", label_smoothing=label_smoothing)

    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        losses = super().losses(output, y, label_smoothing)
        return losses if self.weights is None else losses * self.weights[y]

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (output.argmax(1) == y).float(), "loss": self.usual_losses(output, y, 0), OUTPUT: output}
