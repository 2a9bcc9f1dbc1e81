"""FedBN: Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization" (arXiv 2102.07623).

FedAvg, but each client keeps its BatchNorm layers, with their scales, shifts and statistics.

Departure: the mean is by samples held.
"""

from dataclasses import dataclass

from simulator.algorithms.algorithm import Algorithm, SetupContext
from simulator.algorithms.personalised import Personalised
from simulator.errors import ConfigError
from simulator.federation.federation import Federation
from simulator.models.parts import batch_norms


@dataclass(frozen=True)
class FedBn(Personalised):
    def fitted(self, context: SetupContext) -> Algorithm:
        if not batch_norms(context.module):
            raise ConfigError("algorithm=fedbn: the model has no BatchNorm layer to keep; try model=resnet20")
        return self

    def personal_names(self, fed: Federation) -> list[str]:
        return fed.trainer.layout.names_in(batch_norms(fed.trainer.module))
