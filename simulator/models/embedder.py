"""A classifier without its head, under a projector, for self-supervised training."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from simulator.errors import ConfigError
from simulator.models.architecture import Architecture
from simulator.models.building import try_out
from simulator.models.parts import find_head


@dataclass(frozen=True)
class Projected(Architecture):
    classifier: Architecture
    head: str | None
    """The layer to drop: by default the last linear one, or `none`."""
    width: int
    layers: int
    predictor: int | None

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        backbone, x = self.classifier.build(shape, classes), torch.zeros(2, *shape)
        try_out(backbone, x)
        if self.head != "none":
            backbone.set_submodule(find_head(backbone, x, self.head, "task.head"), nn.Identity())
        features = try_out(backbone, x)
        if not isinstance(features, Tensor) or features.dim() < 2:
            raise ConfigError("model: must return one tensor of features once its head is dropped; see task.head")
        widths = [features[0].numel(), *[self.width] * self.layers]
        projector = nn.Sequential(*_normed(widths[:-1]), nn.Linear(widths[-2], self.width, bias=False))
        projector.append(nn.BatchNorm1d(self.width, affine=False))
        predictor = None
        if self.predictor:
            predictor = nn.Sequential(*_normed([self.width, self.predictor]), nn.Linear(self.predictor, self.width))
        return Embedder(backbone, projector, predictor, len(shape)).train()


def _normed(widths: list[int]) -> list[nn.Module]:
    blocks = [[nn.Linear(m, n, bias=False), nn.BatchNorm1d(n), nn.ReLU()] for m, n in itertools.pairwise(widths)]
    return [layer for block in blocks for layer in block]


class Embedder(nn.Module):
    """Gives samples [B, ...] their features, and views [B, V, ...] their embeddings [B, V, d].

    With a predictor, each embedding comes with its prediction [B, V, 2, d]. Each view has its own batch statistics.
    """

    def __init__(self, backbone: nn.Module, projector: nn.Module, predictor: nn.Module | None, axes: int) -> None:
        super().__init__()
        self.backbone, self.projector, self.predictor, self._axes = backbone, projector, predictor, axes

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == self._axes + 1:
            return self.backbone(x).flatten(1)
        embeddings = [self.projector(self.backbone(view).flatten(1)) for view in x.unbind(1)]
        if self.predictor is not None:
            embeddings = [torch.stack([z, self.predictor(z).to(z.dtype)], 1) for z in embeddings]
        return torch.stack(embeddings, 1)
