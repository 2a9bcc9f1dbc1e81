"""Ditto: Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization" (arXiv 2012.04221).

The global model w is FedAvg's. Each drawn client also trains a model v of its own on F_k(v) + mu / 2 * |v - w|^2.

Departures: v starts as the global model of the client's first round; mu is the same for all clients.
"""

from dataclasses import dataclass

from simulator import FedAvg, Federation, Models, Pack, State, Weights, Workload, require
from simulator.algorithms.personalised import PERSONAL


@dataclass(frozen=True)
class Ditto(FedAvg):
    mu: float
    """The paper's lambda."""
    personal_epochs: int | None

    is_personal = True

    def __post_init__(self) -> None:
        require(self.mu >= 0, "algorithm.mu", self.mu, "at least 0")
        epochs = self.personal_epochs
        require(epochs is None or epochs >= 1, "algorithm.personal_epochs", epochs, "null or at least 1")

    def workload(self) -> Workload:
        return Workload(fits=(None, self.personal_epochs))

    def update(self, pack: Pack, model: Weights) -> Weights:
        update, own = pack.update(model), pack.state.get(PERSONAL, model)
        own = pack.fit(own, proximal=self.mu, anchor=model, epochs=self.personal_epochs, reported=False)
        pack.state.set(PERSONAL, own)
        return update

    def models(self, fed: Federation, state: State) -> Models:
        return Models(state["model"], lambda pack: pack.state.get(PERSONAL, state["model"]))
