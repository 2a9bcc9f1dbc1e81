"""HetLoRA: Cho et al., "Heterogeneous LoRA for Federated Fine-tuning of On-Device Foundation Models"
(arXiv 2401.06432).

Client k trains the first r_k ranks of the global A and B. The server pads them with zeros and averages A and B apart,
weighing each client by the Frobenius norm of its products B_k A_k. With weighting=samples, that is plain zero padding.

With gamma < 1 the loss gains penalty * |tail of B| |tail of A| for each adapter, where the tail is the ranks from
floor(gamma r_k) on. A client whose sum of those ends a round smaller than it began drops the tail for good.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    Federation,
    NotNegative,
    Pack,
    Range,
    SetupContext,
    State,
    Update,
    Weights,
    option,
)
from simulator.algorithms.lora_ranks import UnlikeRanks


@option("algorithm=hetlora")
class HetLora(UnlikeRanks):
    weighting: Literal["norms", "samples"]
    gamma: Annotated[float, Range(above=0, most=1)]
    penalty: NotNegative

    def __post_init__(self) -> None:
        super().__post_init__()
        by_norms = "weighs clients by their norms, unless algorithm.weighting=samples"
        more = dict.fromkeys(("privacy", "aggregator", "weighting") if self.weighting == "norms" else (), by_norms)
        more |= {"dp_sgd": "prunes ranks, which must stay 0"} if self.gamma < 1 else {}
        vars(self)["refuses"] = {**self.refuses, **more}

    def fitted(self, context: SetupContext) -> Algorithm:
        if self.gamma == 1:
            context.no_effect("algorithm.penalty", "algorithm.gamma=1 prunes nothing")
        return super().fitted(context)

    def round(self, fed: Federation, state: State) -> State:
        out = fed.exchange(fed.sample(), lambda pack: {"update": self._work(pack, state["model"])})
        return fed.step(state, out["update"]) if out else state

    def _work(self, pack: Pack, model: Weights) -> Update:
        dropped = pack.state.get("dropped", torch.tensor(0)).cpu().numpy() if self.gamma < 1 else 0
        ranks = self.ranks_of(pack.clients) - dropped
        self.receive(pack, model, self.bytes_of(model, ranks, pack))
        start = self.truncated(model, ranks)
        if self.gamma < 1:
            kept, like = np.maximum(np.floor(self.gamma * ranks + 1e-9), 1).astype(int), start[self.adapters[0].a]
            tail = self.mask(ranks, like) - self.mask(kept, like)
            trained = pack.fit(start, loss=self._loss, client_extras={"tail": tail})
            ranks = np.where((self._tails(trained, tail) < self._tails(start, tail)).cpu().numpy(), kept, ranks)
            pack.state.set("dropped", torch.as_tensor(self.ranks_of(pack.clients) - ranks))
            trained = self.truncated(trained, ranks)
        else:
            trained = pack.fit(start)
        pack.count(up=self.bytes_of(model, ranks, pack))
        # |B A|^2 is the sum of the entries of (B^T B) * (A A^T), which are small matrices.
        pairs = ((trained[each.a], each.scale * trained[each.b]) for each in self.adapters)
        norms = torch.stack([((b.mT @ b) * (a @ a.mT)).sum((1, 2)) for a, b in pairs]).sum(0).clamp(min=0).sqrt()
        return Update(pack.difference(trained, model), False, weights=norms if self.weighting == "norms" else None)

    def _loss(self, module: nn.Module, batch: Batch) -> Tensor:
        weights = {name: module.get_parameter(name) for each in self.adapters for name in (each.a, each.b)}
        return batch.loss(module(batch.x)) + self.penalty * self._tails(weights, batch.extras["tail"])

    def _tails(self, weights: Mapping[str, Tensor], tail: Tensor) -> Tensor:
        """With or without a client axis."""
        pairs = ((weights[each.a] * tail.unsqueeze(-1), weights[each.b] * tail.unsqueeze(-2)) for each in self.adapters)
        return torch.stack([a.flatten(-2).norm(dim=-1) * b.flatten(-2).norm(dim=-1) for a, b in pairs]).sum(0)
