"""FedRoD: Chen and Chao, "On Bridging Generic and Personalized Federated Learning for Image Classification"
(arXiv 2107.00778).

The shared model trains on its logits plus ln(the client's class counts). A personal head trains on the plain loss of
its logits plus the shared ones, and gives the shared model no gradient. Clients predict by that sum. Both heads are
linear in the same features, so the sum is the shared head with the personal one's weights added.

Departures: the personal head starts at 0, and takes plain SGD steps; an absent class counts 1e-8.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    FedAvg,
    Federation,
    LocalStep,
    Models,
    Pack,
    SetupContext,
    State,
    StepGradient,
    Weights,
    derived,
    input_of,
    map_tensors,
    option,
    plus,
    require,
)


@option("algorithm=fedrod")
class FedRod(FedAvg):
    head: str | None
    names: list[str] = derived()
    """Of the head's weight and bias."""

    shared, is_personal, task = ("head",), True, "classification"
    refuses = dict.fromkeys(("dp_sgd",), "trains on exact class counts")

    def fitted(self, context: SetupContext) -> Algorithm:
        smoothing = context.local.label_smoothing
        require(not smoothing, "local.label_smoothing", smoothing, "0 for fedrod, or absent classes would win")
        layer = context.module.get_submodule(head := context.head(self.head, takes_features=True))
        features, output = input_of(context.module, head, map_tensors(Tensor.clone, context.x))
        gives_logits = isinstance(layer, nn.Linear) and layer.out_features == output.shape[1]
        gives_logits = gives_logits and layer(features).log_softmax(1).allclose(output.log_softmax(1), atol=1e-4)
        names = context.weights_of(head)
        require(
            gives_logits and len(names) == 2, "algorithm.head", head, "an nn.Linear with a bias that gives the logits"
        )
        return replace(self, names=names)

    def update(self, pack: Pack, model: Weights) -> Weights:
        classes, own = len(model[self.names[1]]), self._own(pack, model)

        def count(module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> Tensor:
            return ((y == torch.arange(classes, device=y.device).unsqueeze(1)) * real).sum(1)

        prior = pack.apply(count, model, masked=True).clamp(min=1e-8).log()
        update = pack.update(
            model, gradient=self._gradient, memory=own, extras={"lr": pack.lr}, client_extras={"prior": prior}
        )
        pack.state.set("personal", own)
        return update

    def models(self, fed: Federation, state: State) -> Models:
        head = {name: state["model"][name] for name in self.names}
        return Models(state["model"], lambda pack: plus(pack.expand(head), self._own(pack, head)))

    def _own(self, pack: Pack, model: Weights) -> Weights:
        return pack.state.get("personal", {name: torch.zeros_like(model[name]) for name in self.names})

    def _gradient(self, step: LocalStep) -> StepGradient:
        own, bias = step.memory, self.names[1]
        balanced = step.gradient({bias: step.weights[bias] + step.extras["prior"]})
        plain = step.gradient({name: step.weights[name] + own[name] for name in self.names})
        for name in self.names:
            own[name] = own[name] - step.extras["lr"] * plain[name]
        return balanced
