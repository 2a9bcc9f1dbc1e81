"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks" (arXiv 1812.06127).

FedAvg, but each client minimises F_k(w) + mu / 2 * |w - w0|^2, where w0 is the round's global model. The paper's
baseline drops the stragglers' work, which is system.partial_work=drop.

Departures: with one local epoch, a straggler finishes a random number of steps rather than of epochs; mu is constant.
"""

from simulator import Algorithm, FedAvg, NotNegative, Pack, SetupContext, Weights, option


@option("algorithm=fedprox")
class FedProx(FedAvg):
    mu: NotNegative

    def fitted(self, context: SetupContext) -> Algorithm:
        if context.most_steps == 1:
            context.no_effect("algorithm=fedprox", "each client takes one step, where the proximal term is still 0")
        return self

    def update(self, pack: Pack, model: Weights) -> Weights:
        return pack.update(model, proximal=self.mu)
