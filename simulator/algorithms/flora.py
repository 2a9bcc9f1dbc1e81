"""FLoRA: Wang et al., "FLoRA: Federated Fine-Tuning Large Language Models with Heterogeneous Low-Rank Adaptations"
(arXiv 2409.05976).

In each round, client k trains a new adapter of rank r_k from a random A and B = 0. With p_k its share, each frozen W
then gains sum_k p_k s_k B_k A_k, exactly. A client downloads what it has missed as factors, or whole if that
is smaller.

Departure: in the first round, all clients start from the model's own A.
"""

from typing import Any

import numpy as np
import torch

from simulator import Algorithm, Federation, Pack, SetupContext, State, Update, Weights, Workload, option
from simulator.algorithms.adapters import check_merging
from simulator.algorithms.lora_ranks import ByProducts, low_rank_basis


@option("algorithm=flora")
class Flora(ByProducts):
    def fitted(self, context: SetupContext) -> Algorithm:
        fitted = super().fitted(context)
        check_merging(context.module, fitted.adapters, self.name)  # type: ignore[attr-defined]
        return fitted

    def init(self, fed: Federation, model: Weights) -> State:
        """Adapters that have been trained already are merged. `terms` counts the ranks of all merges since."""
        state = super().init(fed, model | {each.b: torch.zeros_like(model[each.b]) for each in self.adapters})
        return fed.add_to_frozen(state, {each.base: each.product(model) for each in self.adapters}) | {"terms": 0}

    def round(self, fed: Federation, state: State) -> State:
        model, terms = state["model"], state["terms"]

        def work(pack: Pack) -> dict[str, Any]:
            missed = terms - pack.state.get("terms", torch.tensor(0)).cpu().numpy()
            pack.state.set("terms", torch.full((len(missed),), terms))
            sizes, start = self.bytes_of(model, 0 * missed, pack), dict(model)
            generators = [fed.generator(f"adapters of {client}") for client in pack.clients]
            for each in self.adapters:
                (outputs, _), (_, inputs) = model[each.b].shape, model[each.a].shape
                sizes = sizes + 4 * np.minimum(missed * (inputs + outputs), inputs * outputs)
                if fed.round > 1:  # As peft draws it.
                    drawn = np.stack([rng.uniform(-1, 1, (self.rank, inputs)) for rng in generators]) / inputs**0.5
                    start[each.a] = torch.as_tensor(drawn, dtype=torch.float32).to(fed.device)
            self.receive(pack, model, sizes)
            return {"update": Update(self.update(pack, model, start), counted=False)}

        if not (out := fed.exchange(cohort := fed.sample(Workload(self.shared_names(model))), work)):
            return state
        update = dict(out["update"])
        products = {each.base: update.pop(each.base) for each in self.adapters}
        state = fed.step(state | {"gains": {n: torch.zeros_like(w) for n, w in products.items()}}, products, "gains")
        gains, rank = state.pop("gains"), int(self.ranks_of(cohort.clients).sum())
        if low_rank_basis(gains[self.adapters[0].base], rank) is None:  # As after noise.
            rank = max(max(gain.shape) for gain in gains.values())
        return fed.add_to_frozen(fed.step(state, update), gains) | {"terms": terms + rank}
