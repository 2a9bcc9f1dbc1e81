"""FlexLoRA: Bai et al., "Federated Fine-tuning of Large Language Models under Heterogeneous Tasks and Client
Resources" (arXiv 2402.11505).

With p_k a client's share, the server takes the SVD U S V^T of sum_k p_k s_k B_k A_k. Client k starts the next round
with A = the first r_k rows of V^T, and B = U S / s_k, cut likewise. The frozen W never changes.

Departure: the global model keeps as many singular values as its adapters' rank.
"""

from typing import Any

import torch
from torch import Tensor

from simulator import Federation, Pack, State, Update, Workload, option
from simulator.algorithms.lora_ranks import ByProducts, low_rank_basis


@option("algorithm=flexlora")
class FlexLora(ByProducts):
    def round(self, fed: Federation, state: State) -> State:
        model = state["model"]

        def work(pack: Pack) -> dict[str, Any]:
            self.receive(pack, model, self.bytes_of(model, self.ranks_of(pack.clients), pack))
            return {"update": Update(self.update(pack, model, model), counted=False)}

        if not (out := fed.exchange(cohort := fed.sample(Workload(self.shared_names(model))), work)):
            return state
        update = dict(out["update"])
        changes = {each.base: update.pop(each.base) for each in self.adapters}
        state = state | {"products": {each.base: each.product(model) for each in self.adapters}}
        state = fed.step(fed.step(state, changes, "products"), update)
        products, factors, rank = state.pop("products"), {}, int(self.ranks_of(cohort.clients).sum())
        for each in self.adapters:
            factors[each.b], factors[each.a] = self._factors(each.oriented(products[each.base]) / each.scale, rank)
        return state | {"model": state["model"] | factors}

    def _factors(self, matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """U S and V^T, of a matrix that is likely to have no more than this rank."""
        basis = low_rank_basis(matrix, max(rank, self.rank))
        left, values, right = torch.linalg.svd(matrix if basis is None else basis.T @ matrix, full_matrices=False)
        left = left if basis is None else basis @ left
        signs = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()  # The SVD leaves them open.
        b, a = (left * values * signs.T)[:, : self.rank], (right * signs)[: self.rank]
        lacking = self.rank - len(a)
        return torch.nn.functional.pad(b, (0, lacking)).contiguous(), torch.nn.functional.pad(
            a.contiguous(), (0, 0, 0, lacking)
        )
