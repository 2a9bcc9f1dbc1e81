"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks" (arXiv 1812.06127).

FedAvg, but each client minimises F_k(w) + mu / 2 * |w - w0|^2, where w0 is the round's global model. The paper's
baseline drops the stragglers' work, which is system.partial_work=drop.

Departures: with one local epoch, a straggler finishes a random number of steps rather than of epochs; mu is constant.
"""

from dataclasses import dataclass

from simulator.algorithms.fedavg import FedAvg
from simulator.engine.weights import Weights
from simulator.errors import require
from simulator.federation.pack import Pack


@dataclass(frozen=True)
class FedProx(FedAvg):
    mu: float

    def __post_init__(self) -> None:
        require(self.mu >= 0, "algorithm.mu", self.mu, "at least 0")

    def update(self, pack: Pack, model: Weights) -> Weights:
        return pack.update(model, proximal=self.mu)
