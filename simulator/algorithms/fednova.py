"""FedNova: Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization"
(arXiv 2007.07481).

A client that takes more steps would pull the mean its way. So update k is divided by a_k, the sum of the factors with
which its gradients enter it: its steps, or more with momentum. With p_k its share of the cohort's samples,

    w <- w + (sum_k p_k a_k) * sum_k p_k update_k / a_k.
"""

from dataclasses import dataclass

import torch

from simulator.algorithms.algorithm import Algorithm, SetupContext
from simulator.engine.weights import times
from simulator.federation.federation import Federation
from simulator.federation.messages import Mean, Message, Update
from simulator.federation.pack import Pack
from simulator.federation.server_step import State
from simulator.federation.workload import Workload


@dataclass(frozen=True)
class FedNova(Algorithm):
    has_own_loss = False
    refuses = dict.fromkeys(("privacy",), "sends step counts, which bypass it")
    refuses |= {"server_update": "divides each update by its steps, so that the server's has another scale"}

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_sgd(self.name)
        return self

    def round(self, fed: Federation, state: State) -> State:
        parameters = fed.trainer.layout.parameters

        def work(pack: Pack) -> dict[str, Message]:
            update = pack.update(state["model"])
            reach = fed.trainer.local.effective_steps(pack.steps)
            update |= times({name: update[name] for name in parameters}, 1 / reach.clip(min=1))
            return {"update": Update(update), "reach": Mean(torch.from_numpy(reach).float())}

        if not (out := fed.exchange(fed.sample(Workload(more_bytes=4)), work)):
            return state
        return fed.step(state, out["update"] | {name: out["reach"] * out["update"][name] for name in parameters})
