"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data"
(arXiv 1602.05629).

Each client k of the cohort trains from the global w, reaching w_k. Then w <- w + sum_k n_k (w_k - w) / sum_k n_k.

If nobody reports, the model stays as it is.
"""

from dataclasses import dataclass

from simulator.algorithms.algorithm import Algorithm
from simulator.engine.weights import Weights
from simulator.federation.federation import Federation
from simulator.federation.messages import Update
from simulator.federation.pack import Pack
from simulator.federation.server_step import State
from simulator.federation.workload import Workload


@dataclass(frozen=True)
class FedAvg(Algorithm):
    """Federated averaging. A method that changes only local training extends it, and overrides `update`."""

    has_own_loss = False

    def round(self, fed: Federation, state: State) -> State:
        cohort = fed.sample(self.workload())
        out = fed.exchange(cohort, lambda pack: {"update": Update(self.update(pack, state["model"]))})
        return fed.step(state, out["update"]) if out else state

    def workload(self) -> Workload:
        return Workload()

    def update(self, pack: Pack, model: Weights) -> Weights:
        return pack.update(model)
