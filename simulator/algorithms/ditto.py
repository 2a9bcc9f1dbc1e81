"""Ditto: Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization" (arXiv 2012.04221).

The global model w is FedAvg's. Each drawn client also trains a model v of its own on F_k(v) + mu / 2 * |v - w|^2.

Departures: v starts as the global model of the client's first round; mu is the same for all clients.
"""

from simulator import Count, FedAvg, Federation, Models, NotNegative, Pack, State, Weights, Workload, option
from simulator.algorithms.personalised import PERSONAL


@option("algorithm=ditto")
class Ditto(FedAvg):
    mu: NotNegative
    """The paper's lambda."""
    personal_epochs: Count | None

    is_personal = True

    def workload(self) -> Workload:
        return Workload(fits=(None, self.personal_epochs))

    def update(self, pack: Pack, model: Weights) -> Weights:
        update, own = pack.update(model), pack.state.get(PERSONAL, model)
        own = pack.fit(own, proximal=self.mu, anchor=model, epochs=self.personal_epochs, reported=False)
        pack.state.set(PERSONAL, own)
        return update

    def models(self, fed: Federation, state: State) -> Models:
        return Models(state["model"], lambda pack: pack.state.get(PERSONAL, state["model"]))
