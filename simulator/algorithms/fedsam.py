"""FedSAM: Caldarola, Caputo and Ciccone, "Improving Generalization in Federated Learning by Seeking Flat Minima"
(arXiv 2203.11834).

FedAvg, but with g a batch's gradient at w, a step goes from w by the same batch's gradient at w + rho * g / |g|.
"""

from simulator import FedAvg, LocalStep, NotNegative, Pack, StepGradient, Weights, option


@option("algorithm=fedsam")
class FedSam(FedAvg):
    rho: NotNegative

    refuses = dict.fromkeys(("dp_sgd",), "has a local step of its own")

    def update(self, pack: Pack, model: Weights) -> Weights:
        return pack.update(model, gradient=self._gradient)

    def _gradient(self, step: LocalStep) -> StepGradient:
        g = step.gradient()
        uphill = g.add_to({name: w.clone() for name, w in step.weights.items()}, self.rho / (g.norms() + 1e-16))
        return step.gradient(uphill)
