"""FedNova: Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization"
(arXiv 2007.07481).

A client that takes more steps would pull the mean its way. So update k is divided by a_k, the sum of the factors with
which its gradients enter it: its steps, or more with momentum. With p_k its share of the cohort's samples,

    w <- w + (sum_k p_k a_k) * sum_k p_k update_k / a_k.
"""

from typing import Any

import torch

from simulator import Algorithm, Federation, Mean, Pack, SetupContext, State, Update, Workload, option, times


@option("algorithm=fednova")
class FedNova(Algorithm):
    has_own_loss = False
    refuses = dict.fromkeys(("privacy",), "sends step counts, which bypass it")
    refuses |= {"server_update": "divides each update by its steps, so that the server's has another scale"}

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_sgd(self.name)
        return self

    def round(self, fed: Federation, state: State) -> State:
        def work(pack: Pack) -> dict[str, Any]:
            update = pack.update(state["model"])
            reach = fed.local.effective_steps(pack.steps)
            update |= times({name: update[name] for name in fed.parameters}, 1 / reach.clip(min=1))
            return {"update": Update(update), "reach": Mean(torch.from_numpy(reach).float())}

        if not (out := fed.exchange(fed.sample(Workload(more_bytes=4)), work)):
            return state
        return fed.step(state, out["update"] | {name: out["reach"] * out["update"][name] for name in fed.parameters})
