"""MOON: Li, He and Song, "Model-Contrastive Federated Learning" (arXiv 2103.16257).

FedAvg, with a term that draws a sample's features z towards the global model's, and away from those of the model that
the client last trained. With s(a, b) = exp(cosine(a, b) / temperature), the loss gains

    -mu * log(s(z, z_global) / (s(z, z_global) + s(z, z_previous))).

Departures: z is the input of the model's head, which is the paper's under model.projection; in a client's first round
the global model stands for its previous one, so that the term is constant.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.algorithms.algorithm import Algorithm, SetupContext
from simulator.engine.batches import Batch
from simulator.engine.weights import Layout, Weights
from simulator.errors import require
from simulator.federation.federation import Federation
from simulator.federation.messages import Message, Update
from simulator.federation.pack import Pack
from simulator.federation.server_step import State
from simulator.models.parts import find_feature_head, input_of


@dataclass(frozen=True)
class Moon(Algorithm):
    mu: float
    temperature: float
    head: str | None

    shared = ("head",)

    def __post_init__(self) -> None:
        require(self.mu >= 0, "algorithm.mu", self.mu, "at least 0")
        require(self.temperature > 0, "algorithm.temperature", self.temperature, "above 0")

    def fitted(self, context: SetupContext) -> Algorithm:
        task = context.task
        require(
            not task.views, "task", task.name, "one with labels for moon, which takes the features from under the head"
        )
        return replace(self, head=find_feature_head(context.module, context.x, self.head))

    def round(self, fed: Federation, state: State) -> State:
        model, layout = state["model"], fed.trainer.layout

        def work(pack: Pack) -> dict[str, Message]:
            previous = {"previous": pack.state.get("previous", model)}
            trained = pack.fit(model, loss=self._loss, extras={"global": model}, client_extras=previous)
            pack.state.set("previous", trained)
            return {"update": Update(layout.difference(trained, model))}

        out = fed.exchange(fed.sample(), work)
        return fed.step(state, out["update"]) if out else state

    def _loss(self, module: nn.Module, batch: Batch) -> Tensor:
        near, far = (self._features(module, batch.extras[whose], batch.x) for whose in ("global", "previous"))
        z, output = input_of(module, str(self.head), batch.x)
        lead = F.cosine_similarity(z, near) - F.cosine_similarity(z, far)
        return batch.loss(output) + self.mu * F.softplus(-lead / self.temperature)

    @torch.no_grad()
    def _features(self, module: nn.Module, weights: Weights, x: Tensor) -> Tensor:
        with Layout(module, weights).holding(weights):  # Apex trains a copy of the federation's module.
            features = input_of(module.eval(), str(self.head), x.clone())[0]
        module.train()
        return features
