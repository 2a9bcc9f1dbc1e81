"""FedProto: Tan et al., "FedProto: Federated Prototype Learning across Heterogeneous Clients" (arXiv 2105.00243).

No weights travel. A client trains its own model on CE + alignment * |h(x) - c_y|^2 / d, where h(x) in R^d is the input
of the head and c_y the prototype of class y. The new c_y is the mean of h over the cohort's samples of that class. A
sample is taken for the class of the nearest prototype.

Departures from the authors' code: prototypes are weighted by class counts, as in the paper, and come from a pass after
training; a class that a round lacks keeps its prototype; all classes' prototypes are searched, not only the client's.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    Federation,
    Models,
    NotNegative,
    Pack,
    SetupContext,
    State,
    Sum,
    Weights,
    Workload,
    derived,
    input_of,
    option,
)


@option("algorithm=fedproto")
class FedProto(Algorithm):
    alignment: NotNegative
    """The paper's lambda."""
    head: str | None
    widths: tuple[float, ...]
    size: tuple[int, int] = derived()
    """The classes and the features."""

    has_server_step, has_global_model, is_personal, keeps_features, task = False, False, True, True, "classification"
    refuses = dict.fromkeys(("deadline", "over_selection", "dp_sgd"), "sends its classes' mean features, and no update")
    shared = ("head",)

    def fitted(self, context: SetupContext) -> Algorithm:
        context.without_global_model(self.name)
        context.check_widths(self.widths, keeps_features=True)
        features, output = input_of(context.module, head := context.head(self.head, takes_features=True), context.x)
        return replace(self, head=head, size=(context.task.logits(output).shape[1], features.shape[1]))

    def init(self, fed: Federation, model: Weights) -> State:
        prototypes = torch.zeros(self.size, device=fed.device)
        return {"model": model, "classes": {"prototypes": prototypes, "known": prototypes[:, 0] > 0}}

    def round(self, fed: Federation, state: State) -> State:
        old = state["classes"]

        def work(pack: Pack) -> dict[str, Any]:
            trained = pack.fit(self._own(fed, state, pack), loss=self._loss, extras=old)
            pack.state.set("personal", trained)
            return {"classes": Sum(pack.apply(self._sums, trained, masked=True))}

        cohort = fed.sample(Workload(received=sum(each.nbytes for each in old.values())))
        if not (out := fed.exchange(cohort, work, widths=self._widths)):
            return state
        count, total = out["classes"]["count"].unsqueeze(1), out["classes"]["features"]
        prototypes = torch.where(count > 0, total / count.clamp(min=1), old["prototypes"])
        return {**state, "classes": {"prototypes": prototypes, "known": old["known"] | (count[:, 0] > 0)}}

    def models(self, fed: Federation, state: State) -> Models:
        def nearness(module: nn.Module, x: Tensor) -> Tensor:
            h, c = input_of(module, str(self.head), x)[0], state["classes"]["prototypes"]
            scores = 2 * h @ c.T - c.square().sum(1)  # -|h - c|^2, but for a term that is the same for all classes.
            return scores.where(state["classes"]["known"], scores.amin(1, keepdim=True) - 100)

        own = functools.partial(self._own, fed, state)
        return Models(state["model"], own, "none", predict=nearness, widths=self._widths)

    def _widths(self, clients: np.ndarray) -> np.ndarray:
        return np.array(self.widths)[clients % len(self.widths)]

    def _own(self, fed: Federation, state: State, pack: Pack) -> Weights:
        return pack.state.get("personal", fed.narrow(state["model"], pack.width))

    def _loss(self, module: nn.Module, batch: Batch) -> Tensor:
        (h, output), c, known = (
            input_of(module, str(self.head), batch.x),
            batch.extras["prototypes"],
            batch.extras["known"],
        )
        return batch.loss(output) + self.alignment * batch.mixed(lambda y, _: (h - c[y]).square().mean(1) * known[y])

    def _sums(self, module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> dict[str, Tensor]:
        members = (y == torch.arange(self.size[0], device=y.device).unsqueeze(1)) * real
        return {"count": members.sum(1), "features": members @ input_of(module, str(self.head), x)[0]}
