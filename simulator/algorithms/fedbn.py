"""FedBN: Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization" (arXiv 2102.07623).

FedAvg, but each client keeps its BatchNorm layers, with their scales, shifts and statistics.

Departure: the mean is by samples held.
"""

from simulator import Algorithm, ConfigError, SetupContext, batch_norms, option
from simulator.algorithms.personalised import Personalised


@option("algorithm=fedbn")
class FedBn(Personalised):
    def fitted(self, context: SetupContext) -> Algorithm:
        if not (layers := batch_norms(context.module)):
            raise ConfigError("algorithm=fedbn: the model has no BatchNorm layer to keep; try model=resnet20")
        return self.keeping(context, [name for layer in layers for name in context.weights_of(layer)])
