"""Learning without labels, from two views of each sample.

SimCLR: Chen et al., arXiv 2002.05709. With a+ the other view of a, and e(a, b) = exp(cos(a, b) / temperature), the loss
is the mean over a batch's 2N embeddings of -log(e(a, a+) / sum_{b != a} e(a, b)).

SimSiam: Chen and He, arXiv 2011.10566. With h the predictor and sg a stopped gradient, the loss is
-(cos(h(z1), sg z2) + cos(h(z2), sg z1)) / 2.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import Count, Positive, option
from simulator.data.augment.augmentation import Steps, listed
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError
from simulator.models.architecture import Architecture
from simulator.models.embedder import Embedder, Projected
from simulator.tasks.task import Measure, Survey, TaskChoice

# The neighbours' votes are weighted by exp(cos / this), as in Wu et al., arXiv 1805.01978.
VOTE_TEMPERATURE = 0.07
# Stands for minus infinity, which some devices take for an overflow.
NEVER = -1e30


@dataclass(frozen=True)
class SelfSupervised(TaskChoice):
    head: str | None
    width: Count
    layers: Count
    augment: Steps
    neighbours: Count
    bank: Count

    takes, headline, views = "classification", "knn_accuracy", 2
    shared = ("head", "width", "augment", "neighbours", "bank")

    def architecture(self, chosen: Architecture) -> Projected:
        return Projected(chosen, self.head, self.width, self.layers, None, name=chosen.name)

    def fitted_data(self, data: FederatedData) -> FederatedData:
        names = (*data.augmentation.names, *listed(self.augment))
        if "mixup" in names:
            raise ConfigError(f"task={self.name}: has no labels for mixup to mix")
        return replace(data, augmentation=replace(data.augmentation, names=names).fitted(data.x, "task.augment"))

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        """The projector has been fitted to it."""

    def scorer(self, survey: Survey) -> tuple[Measure, dict[str, float]]:
        """The labels of a sample's nearest training samples vote on its own, by the backbone's features."""

        def describe(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            assert isinstance(module, Embedder)
            features = module(x)
            return {"features": F.normalize(features), "z": F.normalize(module.projector(features)), "y": y}

        bank = survey(describe, self.bank)
        labels = bank["y"].long()
        votes = F.one_hot(labels, int(labels.max()) + 1).float()

        def measure(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            cosines, nearest = (F.normalize(module(x)) @ bank["features"].T).topk(min(self.neighbours, len(votes)))
            tally = (votes[nearest] * (cosines / VOTE_TEMPERATURE).exp().unsqueeze(2)).sum(1)
            return {"knn_accuracy": (tally.argmax(1) == y).float()}

        spread = float(bank["z"].cpu().double().std(0, correction=0).mean()) * math.sqrt(self.width)
        return measure, {"train/spread": spread}


@option("task=simclr")
class SimClr(SelfSupervised):
    temperature: Positive

    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return self.contrast(output)

    def contrast(self, z: Tensor, others: Tensor | None = None, counted: Tensor | None = None) -> Tensor:
        """For embeddings [B, 2, d]. Those of `others` [M, d] that are `counted` [M] join the negatives."""
        z = F.normalize(z.float(), dim=2)
        anchors, places = z.flatten(0, 1), torch.arange(2 * len(z), device=z.device)
        cosines = (anchors @ anchors.T).float().masked_fill(places == places[:, None], NEVER)
        if others is not None and counted is not None:
            more = (anchors @ F.normalize(others.detach()).T).float()
            cosines = torch.cat([cosines, more.masked_fill(~counted, NEVER)], 1)
        spreads = (cosines / self.temperature).logsumexp(1).unflatten(0, (-1, 2)).mean(1)
        return spreads - (z[:, 0] * z[:, 1]).sum(1) / self.temperature


@option("task=simsiam")
class SimSiam(SelfSupervised):
    predictor: Count

    def architecture(self, chosen: Architecture) -> Projected:
        return replace(super().architecture(chosen), predictor=self.predictor)

    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        z, predicted = F.normalize(output.float(), dim=3).unbind(2)
        return -(predicted * z.detach().flip(1)).sum(2).mean(1)
