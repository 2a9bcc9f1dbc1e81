"""FedEx-LoRA: Singhal, Ponkshe and Vepakomma, "Exact Aggregation for Federated and Efficient Fine-Tuning of Foundation
Models" (arXiv 2410.09432).

A and B are averaged apart. With p_k a client's share and a bar for that mean, the mean product exceeds the product of
the means by R = sum_k p_k (B_k - B bar) (A_k - A bar), and the frozen W gains s * R. A client downloads the R that it
has missed as factors, or whole if that is smaller.

Departure: the mean is by samples held, unless aggregator.weighting=uniform.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from simulator import Algorithm, Federation, Pack, SetupContext, State, Update, derived, option
from simulator.algorithms.adapters import Adapter, adapters_of, check_merging


@option("algorithm=fedex_lora")
class FedExLora(Algorithm):
    adapters: list[Adapter] = derived()

    has_own_loss = False
    refuses = dict.fromkeys(("server", "aggregator", "privacy"), "makes the model the exact mean of the clients'")
    refuses |= dict.fromkeys(("deadline", "over_selection"), "sends residuals, which the server doesn't foresee")

    def fitted(self, context: SetupContext) -> Algorithm:
        check_merging(context.module, adapters := adapters_of(context.module, self.name), self.name)
        return replace(self, adapters=adapters)

    def round(self, fed: Federation, state: State) -> State:
        """`terms` counts the products of rank r that all residuals so far are made of."""
        model, cohort, terms = state["model"], fed.sample(), state.get("terms", 0)

        def work(pack: Pack) -> dict[str, Any]:
            missed = terms - pack.state.get("terms", torch.tensor(0)).numpy()
            pack.state.set("terms", torch.full((len(missed),), terms))
            for a, b in ((model[each.a], model[each.b]) for each in self.adapters):
                pack.count(down=4 * np.minimum(missed * (a.numel() + b.numel()), len(b) * a.shape[1]))
            return {"update": Update(pack.update(model), each=True)}

        if not (out := fed.exchange(cohort, work)):
            return state
        shares = torch.tensor(fed.shares(cohort), dtype=torch.float32, device=fed.device)
        residuals: dict[str, Any] = {}
        for each in self.adapters:
            a, b = (out["updates"][name].to(fed.device) - out["update"][name] for name in (each.a, each.b))
            residual = each.scale * torch.einsum("kor,kri->oi", b * shares.view(-1, 1, 1), a)
            residuals[each.base] = residuals.get(each.base, 0) + each.oriented(residual)
        return fed.add_to_frozen(fed.step(state, out["update"]), residuals) | {"terms": terms + len(cohort) - 1}
