"""The choices of `forget`, and retraining, which the others are measured against."""

from dataclasses import dataclass, replace

import numpy as np

from simulator.algorithms.fedavg import FedAvg
from simulator.choices import Choice, option
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError, require
from simulator.federation.workload import Workload
from simulator.interface import Algorithm, Component, SetupContext

PLAIN = ("fedavg", "fedprox", "fedsam", "fedlc", "fedbabu")
"""The algorithms with one model, whose clients keep nothing."""


@option("forget=none")
class Forget(Choice):
    """None."""

    shared = ("clients",)

    def without_leavers(self, data: FederatedData) -> FederatedData:
        return data

    def applied(self, algorithm: Algorithm, context: SetupContext) -> Algorithm:
        """The algorithm that runs in place of the run's own."""
        return algorithm

    @property
    def refuses(self) -> tuple[Component, ...]:
        return ()


@option("forget=retrain")
class Retrain(Forget):
    """The leavers are drawn as before, and hold no samples. So everyone else keeps their cohorts and batches."""

    clients: tuple[str | int, ...]

    def leavers(self, data: FederatedData) -> np.ndarray:
        found = data.numbers_of(self.clients, "forget.clients")
        leaves_some = len(found) and len(np.setdiff1d((data.whole or data).trainers, found))
        require(leaves_some, "forget.clients", list(self.clients), "some of the clients that train, and not all")
        return found

    def without_leavers(self, data: FederatedData) -> FederatedData:
        return replace(data.keeping(~data.held_by(self.leavers(data))), whole=data.whole or data)

    def applied(self, algorithm: Algorithm, context: SetupContext) -> Algorithm:
        self.leavers(context.data)
        return algorithm


@dataclass(frozen=True)
class Approximation(Retrain):
    """One that still needs the leavers' samples, and takes the place of a plain algorithm's round."""

    def without_leavers(self, data: FederatedData) -> FederatedData:
        return data

    @property
    def refuses(self) -> tuple[Component, ...]:
        return (
            "aggregator",
            "privacy",
            "dp_sgd",
            "compression",
            "selection",
            "absence",
            "deadline",
            "over_selection",
            "stream",
        )

    def plain(self, algorithm: Algorithm) -> FedAvg:
        if algorithm.name not in PLAIN or not isinstance(algorithm, FedAvg):
            raise ConfigError(f"forget={self.name}: is for {', '.join(PLAIN)}. Retraining serves any algorithm")
        return algorithm


@dataclass(frozen=True)
class Unlearning(FedAvg):
    run: FedAvg
    """The algorithm of the run."""
    leavers: np.ndarray

    @property
    def has_own_loss(self) -> bool:  # type: ignore[override]
        return self.run.has_own_loss

    def workload(self) -> Workload:
        return self.run.workload()
