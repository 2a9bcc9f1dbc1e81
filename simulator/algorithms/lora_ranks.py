"""What the methods share whose clients have LoRA adapters of unlike ranks.

A client of rank r has the model's adapters with all but the first r rows of A and columns of B at 0. Those get no
gradient, so clients of any ranks train in one stack.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from simulator import Algorithm, Count, Pack, SetupContext, Weights, derived, require, times
from simulator.algorithms.adapters import Adapter, adapters_of

FACTOR = "lora_factor"


@dataclass(frozen=True)
class UnlikeRanks(Algorithm):
    ranks: tuple[Count, ...] | None
    """Dealt to the clients in turn. By default all have the model's."""
    _: KW_ONLY
    adapters: list[Adapter] = derived()
    rank: int = derived()
    """The model's."""

    shared = ("ranks",)
    refuses = dict.fromkeys(("compression",), "sends each client's factors at its own rank")

    def __post_init__(self) -> None:
        if self.ranks:
            vars(self)["refuses"] = {**self.refuses, "dp_sgd": "needs the ranks that a client lacks to stay 0"}

    def fitted(self, context: SetupContext) -> Algorithm:
        adapters = adapters_of(context.module, self.name)
        factors = [context.module.get_parameter(each.a) for each in adapters]
        fits = len({len(a) for a in factors}) == 1 and all(a.requires_grad for a in factors)
        require(fits, "algorithm", self.name, "given adapters of one rank, of which both factors train")
        ranks, rank = self.ranks or (len(factors[0]),), len(factors[0])
        require(max(ranks) <= rank, "algorithm.ranks", list(ranks), f"at most the adapters' rank, which is {rank}")
        return replace(self, ranks=ranks, adapters=adapters, rank=rank)

    def ranks_of(self, clients: np.ndarray) -> np.ndarray:
        ranks = np.array(self.ranks)
        return np.asarray(ranks[clients % len(ranks)])

    def mask(self, ranks: np.ndarray, like: Tensor) -> Tensor:
        """1 for the ranks that each client has [K, R]."""
        return torch.as_tensor(np.arange(self.rank) < ranks[:, None]).to(like)

    def truncated(self, weights: Weights, ranks: np.ndarray) -> Weights:
        mask, found = self.mask(ranks, weights[self.adapters[0].a]), dict(weights)
        for each in self.adapters:
            found[each.a], found[each.b] = weights[each.a] * mask[:, :, None], weights[each.b] * mask[:, None]
        return found

    def others(self, model: Weights) -> list[str]:
        """The weights that are no factors, such as a new head."""
        factors = {name for each in self.adapters for name in (each.a, each.b)}
        return [name for name in model if name not in factors]

    def bytes_of(self, model: Weights, ranks: np.ndarray, pack: Pack) -> np.ndarray:
        """Of each client's trainable weights."""
        a_rank = sum(model[each.a].nbytes + model[each.b].nbytes for each in self.adapters) // self.rank
        return ranks * a_rank + sum(model[name].nbytes for name in self.others(model) if name in pack.parameters)

    def receive(self, pack: Pack, model: Weights, sizes: np.ndarray) -> None:
        pack.receive(model, counted=False)
        pack.count(down=sizes)


@dataclass(frozen=True)
class _TimesFactor:
    """A hook on a layer B, which multiplies its output by a buffer of the `model`."""

    model: nn.Module

    def __call__(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output * self.model.get_buffer(FACTOR)


@dataclass(frozen=True)
class ByProducts(UnlikeRanks):
    """The server merges the products s_k B_k A_k, so each client may have a scale s_k of its own."""

    scale: Literal["same", "by_rank"]
    """`by_rank` gives all clients the model's alpha, so that s_k = alpha / r_k."""

    has_own_loss = False

    def fitted(self, context: SetupContext) -> Algorithm:
        if not self.ranks:
            context.no_effect("algorithm.scale", "all clients have the model's rank")
        return super().fitted(context)

    def change_module(self, module: nn.Module) -> None:
        if self.scale == "by_rank" and self.ranks:
            module.register_buffer(FACTOR, torch.ones(()), persistent=False)
            for each in adapters_of(module, self.name):
                module.get_submodule(each.b.removesuffix(".weight")).register_forward_hook(_TimesFactor(module))

    def shared_names(self, model: Weights) -> list[str]:
        return [*(each.base for each in self.adapters), *self.others(model)]

    def update(self, pack: Pack, model: Weights, start: Weights) -> Weights:
        """Under the name of each W, what a client's adapter adds to it after training, less what the model's does.

        The clients' adapters `start` as these would in the model.
        """
        ranks = self.ranks_of(pack.clients)
        factors = self.rank / ranks if FACTOR in model else np.ones(len(ranks))
        start = self.truncated(start, ranks)
        start |= times({each.b: start[each.b] for each in self.adapters}, 1 / factors)
        if FACTOR in model:
            start[FACTOR] = torch.as_tensor(factors).to(model[FACTOR])
        trained = pack.fit(start, checked=False)
        trained |= times({each.b: trained[each.b] for each in self.adapters}, factors)
        pack.count(up=self.bytes_of(model, ranks, pack))
        others = pack.difference({name: trained[name] for name in self.others(model) if name != FACTOR}, model)
        return {each.base: each.product(trained) - each.product(model) for each in self.adapters} | others


def low_rank_basis(matrix: Tensor, rank: int) -> Tensor | None:
    """So many orthonormal columns that span those of the matrix, if there are such and they are few."""
    if 2 * rank > min(matrix.shape):
        return None
    probes = torch.randn(matrix.shape[1], rank + 4, generator=torch.Generator().manual_seed(0)).to(matrix)
    basis: Tensor = torch.linalg.qr(matrix @ probes).Q
    return basis if (matrix - basis @ (basis.T @ matrix)).norm() <= 1e-5 * matrix.norm() else None
