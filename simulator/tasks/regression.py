"""One or more numbers a sample: squared error.

With `data.normalize`, the model predicts standardised targets, and the loss is in those units. The other scores are in
the user's. A loss of the user's gets the targets as they are, since they may be flags or counts.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError
from simulator.tasks.task import OUTPUT, Supervised, TaskChoice, described

LARGE = 10  # Standardised targets seldom reach this.


@option("task=regression")
class Regression(Supervised):
    shift: Tensor = derived()
    divisor: Tensor = derived()

    takes, headline = "regression", "rmse"

    def fitted_data(self, data: FederatedData) -> FederatedData:
        return data if self.loss is None else replace(data, target_scaling=None)

    def fitted(self, data: FederatedData) -> TaskChoice:
        shift, divisor = data.target_scaling or (np.zeros(1, np.float32), np.ones(1, np.float32))
        return replace(self, shift=torch.tensor(shift), divisor=torch.tensor(divisor))

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        shapes = [(len(y), 1), (len(y),)] if outputs == 1 else [(len(y), outputs)]
        if not isinstance(output, Tensor) or output.shape not in shapes:
            raise ConfigError(
                f"model: returns {described(output)} for {len(y)} samples, and regression needs {shapes[0]}. "
                "If the outputs are not the targets' values, use task=custom"
            )

    def advice_for(self, data: FederatedData) -> str:
        assert data.target is not None
        if self.loss is None or np.abs(np.asarray(data.target)).max() < LARGE:
            return super().advice_for(data)
        return (
            ". The targets are large, and task.loss gets them as they are. Scale them down, or leave task.loss out: "
            "the loss is then the squared error, and data.normalize standardises the targets too"
        )

    def aligned(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return output.reshape(y.shape), (y - self.shift) / self.divisor

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return (output - y).square().mean(1)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        predicted = output.reshape(y.shape) * self.divisor + self.shift
        errors = predicted - y
        loss = (errors / self.divisor).square().mean(1)
        return {"squares": errors.square().mean(1), "mae": errors.abs().mean(1), "loss": loss, OUTPUT: predicted}

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"rmse": np.sqrt(means["squares"]), "mae": means["mae"], "loss": means["loss"]}
