"""Per-FedAvg, first order: Fallah, Mokhtari and Ozdaglar, "Personalized Federated Learning: A Meta-Learning Approach"
(arXiv 2002.07948).

A step takes two batches. With g the first one's gradient at w, it goes from w by the second one's gradient at
w - alpha * g. A client's own model is the global one after one such step of alpha on a batch of its training data.

Departure: the mean is by samples held.
"""

from simulator import FedAvg, Federation, LocalStep, Models, NotNegative, Pack, State, StepGradient, Weights, option


@option("algorithm=per_fedavg")
class PerFedAvg(FedAvg):
    alpha: NotNegative

    is_personal = True
    refuses = dict.fromkeys(("dp_sgd",), "has a local step of its own")

    def update(self, pack: Pack, model: Weights) -> Weights:
        return pack.update(model, gradient=self._gradient, batches=2)

    def models(self, fed: Federation, state: State) -> Models:
        def adapted(pack: Pack) -> Weights:
            # The hook takes the step on its memory, since the optimiser might add decay or rescale it.
            own = pack.expand({name: state["model"][name] for name in pack.parameters})
            pack.fit(state["model"], gradient=self._adapt, memory=own, steps=1, lr=0)
            return own

        return Models(state["model"], adapted, adapts=True)

    def _gradient(self, step: LocalStep) -> StepGradient:
        ahead = step.gradient(batch=1).add_to({name: w.clone() for name, w in step.weights.items()}, -self.alpha)
        return step.gradient(ahead)

    def _adapt(self, step: LocalStep) -> StepGradient:
        g = step.gradient()
        g.add_to(step.memory, -self.alpha)
        return g
