"""APFL: Deng, Kamani and Mahdavi, "Adaptive Personalized Federated Learning" (arXiv 2003.13461).

Beside its copy w of FedAvg's model, a client keeps v, and predicts by the mixture alpha v + (1 - alpha) w. With g the
mixture's gradient on a step's batch, v <- v - lr alpha g and alpha <- alpha - lr <g, v - w>, within 0 and 1.

Departures: v starts as the global model of the client's first round; its steps are plain SGD; buffers are the global.
"""

from typing import Annotated

import torch
from torch import Tensor

from simulator import FedAvg, Federation, LocalStep, Models, Pack, Range, State, StepGradient, Weights, option, times

ALPHA = "(alpha)"


@option("algorithm=apfl")
class Apfl(FedAvg):
    alpha: Annotated[float, Range(0, 1)]
    adaptive: bool

    is_personal = True
    refuses = dict.fromkeys(("dp_sgd",), "has a local step of its own")

    def update(self, pack: Pack, model: Weights) -> Weights:
        own = self._own(pack, model)
        update = pack.update(model, gradient=self._gradient, memory=own, extras={"lr": pack.lr})
        pack.state.set("personal", own)
        return update

    def models(self, fed: Federation, state: State) -> Models:
        def mixed(pack: Pack) -> Weights:
            own = self._own(pack, model := state["model"])
            return _mixture(own[ALPHA], {name: model[name] for name in pack.parameters}, own)[0]

        return Models(state["model"], mixed)

    def _own(self, pack: Pack, model: Weights) -> Weights:
        first = {name: model[name] for name in pack.parameters}
        return pack.state.get("personal", first | {ALPHA: first[pack.parameters[0]].new_full((), self.alpha)})

    def _gradient(self, step: LocalStep) -> StepGradient:
        own, lr, shared = step.memory, step.extras["lr"], step.gradient()
        mixture, gaps = _mixture(alpha := own[ALPHA], step.weights, own)
        g = step.gradient(mixture)
        if self.adaptive:
            slope = torch.stack([(g[name] * gap).reshape(len(gap), -1).sum(1) for name, gap in gaps.items()]).sum(0)
            own[ALPHA] = (alpha - lr * slope).clamp(0, 1)
        g.add_to(own, -lr * alpha)
        return shared


def _mixture(alpha: Tensor, shared: Weights, own: Weights) -> tuple[Weights, Weights]:
    """With v - w."""
    gaps = {name: own[name] - w for name, w in shared.items()}
    return {name: part + shared[name] for name, part in times(gaps, alpha).items()}, gaps
