"""MOON: Li, He and Song, "Model-Contrastive Federated Learning" (arXiv 2103.16257).

FedAvg, with a term that draws a sample's features z towards the global model's, and away from those of the model that
the client last trained. With s(a, b) = exp(cosine(a, b) / temperature), the loss gains

    -mu * log(s(z, z_global) / (s(z, z_global) + s(z, z_previous))).

Departures: z is the input of the model's head, which is the paper's under model.projection; in a client's first round
the global model stands for its previous one, so that the term is constant.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    Federation,
    NotNegative,
    Pack,
    Positive,
    SetupContext,
    State,
    Update,
    Weights,
    holding,
    input_of,
    map_tensors,
    option,
)


@option("algorithm=moon")
class Moon(Algorithm):
    mu: NotNegative
    temperature: Positive
    head: str | None

    shared = ("head",)

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_labels(self.name)
        return replace(self, head=context.head(self.head, takes_features=True))

    def round(self, fed: Federation, state: State) -> State:
        model = state["model"]

        def work(pack: Pack) -> dict[str, Any]:
            previous = {"previous": pack.state.get("previous", model)}
            trained = pack.fit(model, loss=self._loss, extras={"global": model}, client_extras=previous)
            pack.state.set("previous", trained)
            return {"update": Update(pack.difference(trained, model))}

        out = fed.exchange(fed.sample(), work)
        return fed.step(state, out["update"]) if out else state

    def _loss(self, module: nn.Module, batch: Batch) -> Tensor:
        near, far = (self._features(module, batch.extras[whose], batch.x) for whose in ("global", "previous"))
        z, output = input_of(module, str(self.head), batch.x)
        lead = F.cosine_similarity(z, near) - F.cosine_similarity(z, far)
        return batch.loss(output) + self.mu * F.softplus(-lead / self.temperature)

    @torch.no_grad()
    def _features(self, module: nn.Module, weights: Weights, x: Tensor) -> Tensor:
        with holding(module, weights):
            features = input_of(module.eval(), str(self.head), map_tensors(Tensor.clone, x))[0]
        module.train()
        return features
