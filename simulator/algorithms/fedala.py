"""FedALA: Zhang et al., "Adaptive Local Aggregation for Personalized Federated Learning" (arXiv 2212.01197).

A client starts from the global lower layers, and from the top local + V * (global - local). V has an entry from 0 to 1
for each weight, and begins at 1. On a `share` of the client's rows, V <- clamp(V - rate * gradient * (global - local)).
The first time, passes go on until the last ten final losses have a deviation under `threshold`; later there is one.
The server is FedAvg's, and the mixed model is scored.

Departures: it is scored with the V of the client's last round; the first time takes at most 100 passes.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
import torch

from simulator import (
    Algorithm,
    FedAvg,
    Federation,
    LocalStep,
    Models,
    NotNegative,
    Pack,
    Positive,
    Range,
    SetupContext,
    State,
    StepGradient,
    Weights,
    derived,
    option,
)

WATCHED, MOST_PASSES = 10, 100
LOSS = "(loss)"


@option("algorithm=fedala")
class FedAla(FedAvg):
    head: str | None
    share: Annotated[float, Range(above=0, most=1)]
    rate: NotNegative
    threshold: Positive
    top: list[str] = derived()

    shared, is_personal = ("head",), True
    refuses = dict.fromkeys(("dp_sgd",), "learns its mixture by a local step of its own")

    def fitted(self, context: SetupContext) -> Algorithm:
        trainable = {name for name, weight in context.module.named_parameters() if weight.requires_grad}
        return replace(self, top=[name for name in context.weights_of(context.head(self.head)) if name in trainable])

    def update(self, pack: Pack, model: Weights) -> Weights:
        (local, mixing), visits = self._kept(pack, model), pack.state.get("visits", torch.tensor(0))
        rows = [
            rng.permutation(own)[: max(round(self.share * len(own)), 1)]
            for rng, own in zip(pack.generators("fedala"), pack.rows, strict=True)
        ]
        # At its first visit, a client's top is the global one.
        is_first, going, losses = visits.cpu().numpy() == 1, visits.cpu().numpy() > 0, list[np.ndarray]()
        while going.any() and len(losses) < MOST_PASSES:
            memory = mixing | {LOSS: torch.zeros(len(rows))}
            how = {"memory": memory, "client_extras": {"local": local}, "only": self.top, "epochs": 1, "lr": 0}
            chosen = [own[: len(own) * goes] for own, goes in zip(rows, going, strict=True)]
            pack.fit(model, gradient=self._learn, rows=chosen, reported=False, draw=f"pass {len(losses)}", **how)  # type: ignore[arg-type]
            losses.append(memory.pop(LOSS).cpu().numpy())
            mixing = memory
            going &= is_first & ((len(losses) <= WATCHED) | (np.std(losses[-WATCHED:], 0) >= self.threshold))
        pack.receive(model)
        trained = pack.fit(model | _mixed(local, model, mixing))
        pack.state.set("personal", {name: trained[name].clone() for name in self.top})
        pack.state.set("mixing", mixing)
        pack.state.set("visits", visits + 1)
        return pack.difference(trained, model)

    def models(self, fed: Federation, state: State) -> Models:
        def mixed(pack: Pack) -> Weights:
            local, mixing = self._kept(pack, state["model"])
            return _mixed(local, state["model"], mixing)

        return Models(state["model"], mixed)

    def _kept(self, pack: Pack, model: Weights) -> tuple[Weights, Weights]:
        top = {name: model[name] for name in self.top}
        return pack.state.get("personal", top), pack.state.get("mixing", {n: torch.ones_like(top[n]) for n in top})

    def _learn(self, step: LocalStep) -> StepGradient:
        local, mixing = step.extras["local"], step.memory
        g = step.gradient(_mixed(local, step.weights, mixing))
        for name, own in local.items():
            mixing[name] = (mixing[name] - self.rate * g[name] * (step.weights[name] - own)).clamp(0, 1)
        mixing[LOSS] = step.loss
        return g


def _mixed(local: Weights, shared: Weights, mixing: Weights) -> Weights:
    return {name: own + mixing[name] * (shared[name] - own) for name, own in local.items()}
