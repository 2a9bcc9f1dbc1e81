"""A network divided into narrow sub-models (Zhao et al., "Towards Better Accuracy-efficiency Trade-offs: Divide and
Co-training", arXiv 2011.14660)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from simulator import Architecture, output_of

Combination = Literal["logits", "softmax", "max"]


@dataclass(frozen=True)
class Divided(Architecture):
    member: Architecture
    split: int
    combine: Combination

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        members = [self.member.build(shape, classes) for _ in range(self.split)]
        return Ensemble(members, shape, str(self.member.stem), self.combine)


class Ensemble(nn.Module):
    """Scores samples [B, ...] together, or a view for each sub-model [B, S, ...] apart [B, S, C]."""

    def __init__(self, members: list[nn.Module], shape: tuple[int, ...], stem: str, combine: Combination) -> None:
        super().__init__()
        self.members, self._axes, self._combine = nn.ModuleList(members), len(shape), combine
        with torch.no_grad():
            features, logits = output_of(members[0].eval(), stem, torch.zeros(1, *shape))
        self.train()
        body, _, last = stem.rpartition(".")
        layers = nn.ModuleList(list(members[0].get_submodule(body).children())[: int(last) + 1])
        self.stem_bytes = len(members) * sum(tensor.nbytes for tensor in layers.state_dict().values())
        """What one main client hands to the next."""
        self.cut_bytes = (len(members) - 1) * (2 * features.nbytes + 2 * logits.nbytes + 8)
        """What a sample costs between the main client and the others: activations, logits, their gradients, a label."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == self._axes + 1:
            return self.combined(self.each(x))
        return torch.stack([member(x[:, view]) for view, member in enumerate(self.members)], 1)

    def each(self, x: Tensor) -> Tensor:
        """Every sub-model's logits [B, S, C] for the same samples."""
        return torch.stack([member(x) for member in self.members], 1)

    def combined(self, logits: Tensor) -> Tensor:
        if self._combine == "softmax":
            return logits.log_softmax(2).logsumexp(1) - math.log(logits.shape[1])
        return logits.amax(1) if self._combine == "max" else logits.mean(1)
