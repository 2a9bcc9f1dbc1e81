"""DPO: Rafailov et al., "Direct Preference Optimization" (arXiv 2305.18290).

With l the sum of an answer's log-probabilities, the margin m is l_chosen - l_rejected under the model, less the same
under the reference. The loss is -log sigmoid(beta * m). The reference is the run's first model, and dropout is off.
"""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from simulator.choices import Positive, option
from simulator.data.federated import FederatedData
from simulator.data.sources.conversations import REFERENCE as REFERENCE, TOKENS
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError
from simulator.tasks.next_token import token_losses
from simulator.tasks.task import TaskChoice, described


@option("task=dpo")
class Dpo(TaskChoice):
    """A sample's two texts are two rows of the model's output. `y` has their TOKENS [B, 2, T] and REFERENCE [B, 2]."""

    beta: Positive

    takes, has_reference, has_dropout = "dpo", True, False

    def fitted_data(self, data: FederatedData) -> FederatedData:
        return replace(data, keep_integers=True)

    def advice_for(self, data: FederatedData) -> str:
        return ""

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        shape, wanted = getattr(output, "shape", (0,)), y[TOKENS].flatten(0, 1).shape
        if shape[:-1] != wanted or shape[-1] < outputs:
            raise ConfigError(f"model: returns {described(output)}, and task=dpo needs {(*wanted, outputs)}")

    def log_likelihoods(self, output: Any, y: Tensors) -> Tensor:
        """Of the chosen and the rejected answer [B, 2]."""
        return -token_losses(output, y[TOKENS].flatten(0, 1)).sum(1).view(-1, 2)

    def margins(self, output: Any, y: Tensors) -> Tensor:
        chosen, rejected = (self.log_likelihoods(output, y) - y[REFERENCE]).unbind(1)
        found: Tensor = chosen - rejected
        return found

    def losses(self, output: Tensor, y: Tensors, label_smoothing: float = 0.0) -> Tensor:
        return -F.logsigmoid(self.beta * self.margins(self.logits(output), y))

    def scores(self, output: Tensor, y: Tensors) -> dict[str, Tensor]:
        margins = self.margins(output, y)
        return {"accuracy": margins > 0, "loss": -F.logsigmoid(self.beta * margins), "margin": self.beta * margins}
