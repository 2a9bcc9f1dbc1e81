"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data"
(arXiv 1602.05629).

Each client k of the cohort trains from the global w, reaching w_k. Then w <- w + sum_k n_k (w_k - w) / sum_k n_k.

If nobody reports, the model stays as it is.
"""

from simulator import Algorithm, Federation, Pack, State, Update, Weights, Workload, option


@option("algorithm=fedavg")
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
