"""pFedMe: Dinh, Tran and Nguyen, "Personalized Federated Learning with Moreau Envelopes" (arXiv 2006.08848).

A client's personal model v and its copy w both start as the global model. On each batch, v takes `personal_steps` steps
on loss + mu / 2 * |v - w|^2, and then w takes one with the gradient mu * (w - v). The copies are averaged; the paper's
beta is server.lr.

Departures: only the drawn clients train; v has no weight decay.
"""

from typing import Annotated

from simulator import FedAvg, Federation, LocalStep, Models, NotNegative, Pack, Range, State, Weights, option, plus


@option("algorithm=pfedme")
class PFedMe(FedAvg):
    mu: NotNegative
    """The paper's lambda."""
    personal_lr: NotNegative
    personal_steps: Annotated[int, Range(1, 10**4)]

    is_personal = True
    refuses = dict.fromkeys(("dp_sgd",), "has a local step of its own")

    def update(self, pack: Pack, model: Weights) -> Weights:
        own = pack.expand({name: model[name] for name in pack.parameters})
        update = pack.update(model, gradient=self._gradient, memory=own)
        buffers = {name: change for name, change in update.items() if name not in own}
        pack.state.set("personal", plus(own | {name: model[name] for name in buffers}, buffers))
        return update

    def models(self, fed: Federation, state: State) -> Models:
        return Models(state["model"], lambda pack: pack.state.get("personal", state["model"]))

    def _gradient(self, step: LocalStep) -> Weights:
        own = step.memory
        for _ in range(self.personal_steps):
            g = step.gradient(own)
            for name, w in step.weights.items():
                own[name].lerp_(w, self.personal_lr * self.mu)
            g.add_to(own, -self.personal_lr)
        return {name: (w - own[name]).mul_(self.mu) for name, w in step.weights.items()}
