"""FedLC: Zhang et al., "Federated Learning with Label Distribution Skew via Logits Calibration" (arXiv 2209.00189).

FedAvg, but a client that holds n_c samples of class c trains on the logits less tau * n_c ^ (-1/4). An absent class
counts 1e-8. The logits that are scored are the model's own.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    FedAvg,
    NotNegative,
    Pack,
    SetupContext,
    Weights,
    derived,
    map_tensors,
    option,
    require,
)


@option("algorithm=fedlc")
class FedLc(FedAvg):
    tau: NotNegative
    classes: int = derived()

    has_own_loss, task = True, "classification"
    refuses = dict.fromkeys(("dp_sgd",), "trains on exact class counts")

    def fitted(self, context: SetupContext) -> Algorithm:
        smoothing, reason = context.local.label_smoothing, "0 for fedlc, or absent classes would be trained to win"
        require(not (smoothing and self.tau), "local.label_smoothing", smoothing, reason)
        return replace(self, classes=context.module(map_tensors(Tensor.clone, context.x)).shape[1])

    def update(self, pack: Pack, model: Weights) -> Weights:
        margins = self.tau * pack.apply(self._count, model, masked=True).clamp(min=1e-8) ** -0.25
        return pack.update(model, loss=_calibrated, client_extras={"margins": margins})

    def _count(self, module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> Tensor:
        return ((y == torch.arange(self.classes, device=y.device).unsqueeze(1)) * real).sum(1)


def _calibrated(module: nn.Module, batch: Batch) -> Tensor:
    return batch.loss(module(batch.x) - batch.extras["margins"])
