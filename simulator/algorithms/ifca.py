"""IFCA: Ghosh, Chung, Yin and Ramchandran, "An Efficient Framework for Clustered Federated Learning"
(arXiv 2006.04088).

The server keeps several models, each initialised by itself. A client receives all, and trains the one with the least
loss on its training data. Each model becomes the plain mean of its clients', or stays if it has none.

Departure from the authors' code: a client is scored with the model that its training data picks, not its test data.
"""

from typing import Annotated, Any

import torch
from torch import Tensor

from simulator import Algorithm, Federation, Gather, Models, Pack, Range, State, Update, Weights, Workload, option


@option("algorithm=ifca")
class Ifca(Algorithm):
    clusters: Annotated[int, Range(1, 1000)]

    has_own_loss, has_global_model, is_personal = False, False, True
    refuses = dict.fromkeys(
        ("aggregator", "privacy", "dp_sgd"), "has a mean for each model that the clients' data picks"
    )
    refuses |= dict.fromkeys(("deadline", "over_selection"), "sends several models, which the server doesn't foresee")

    def init(self, fed: Federation, model: Weights) -> State:
        return super().init(fed, model) | {key: fed.new_model(n) for n, key in enumerate(self._keys) if n}

    def round(self, fed: Federation, state: State) -> State:
        def work(pack: Pack) -> dict[str, Any]:
            choices = self._choices(state, pack)
            start = pack.choose([state[key] for key in self._keys], choices)
            return {"update": Update(pack.update(start), groups=choices)}

        cohort = fed.sample(Workload(received=self.clusters * fed.bytes_of(state["model"])))
        updates = fed.exchange(cohort, work, evenly=True).get("update", {})
        fed.metrics["train/clusters"] = len(updates)
        for number, update in updates.items():
            state = fed.step(state, update, self._keys[number])
        return state

    def models(self, fed: Federation, state: State) -> Models:
        def chosen(pack: Pack) -> Weights:
            return pack.choose([state[key] for key in self._keys], self._choices(state, pack))

        def clusters() -> dict[str, Any]:
            return fed.survey_all(lambda pack: {"cluster": Gather(self._choices(state, pack))})

        return Models(state["model"], chosen, "none", adapts=True, evaluate=clusters)

    @property
    def _keys(self) -> list[str]:
        return ["model", *(f"model {number}" for number in range(1, self.clusters))]

    def _choices(self, state: State, pack: Pack) -> Tensor:
        return torch.stack([pack.loss(state[key]) for key in self._keys]).argmin(0)
