"""Gossip: Sun, Li and Wang, "Decentralized Federated Averaging" (arXiv 2104.11375), with Metropolis weights.

Each client keeps a model x_i, and all start equal. After local training, x_i <- sum_j M_ij x_j, where
M_ij = 1 / (1 + max(degree i, degree j)) on an edge and M_ii makes the row add up to 1. A client that is absent from a
round loses its edges for it. Mixing leaves the plain mean of all x_i alone, and that is the global model.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from simulator import (
    Algorithm,
    Federation,
    Graph,
    Models,
    Pack,
    SetupContext,
    State,
    Sum,
    Weights,
    Workload,
    derived,
    minus,
    norms,
    option,
    plus,
    require,
)


@option("algorithm=gossip")
class Gossip(Algorithm):
    """Clients keep x_i less the common `start`, as their `offset`."""

    topology: str
    edge_chance: float | None
    graph: Graph = derived()

    has_own_loss, has_server_step, has_global_model, is_personal = False, False, False, True
    refuses = dict.fromkeys(("deadline", "over_selection"), "has no server to end a round")

    def __post_init__(self) -> None:
        fits = self.edge_chance is None or (0 < self.edge_chance <= 1 and self.topology == "random")
        require(
            fits, "algorithm.edge_chance", self.edge_chance, "null or, for a random topology, above 0 and at most 1"
        )

    def fitted(self, context: SetupContext) -> Algorithm:
        return replace(self, graph=context.graph(self.topology, self.edge_chance))

    def init(self, fed: Federation, model: Weights) -> State:
        return {"model": model, "start": model, "offset": minus(model, model), "graph": self.graph.digest}

    def round(self, fed: Federation, state: State) -> State:
        require(
            state["graph"] == self.graph.digest, "algorithm.topology", self.topology, "the graph that the run began on"
        )
        cohort, start, zeros = fed.sample(Workload(received=0)), state["start"], minus(state["start"], state["start"])

        def train(pack: Pack) -> dict[str, Any]:
            offset = pack.state.get("offset", zeros)
            update = pack.update(plus(start, offset))
            pack.state.set("offset", {name: own.add_(update[name]) for name, own in offset.items()})
            return {"change": Sum(update, counted=False)}

        if not (out := fed.exchange(cohort, train, evenly=True)):
            return state
        linked = cohort[self.graph.among(cohort.clients).sum(1) > 0]
        matrix = metropolis(self.graph.among(linked.clients))

        def mix(pack: Pack) -> dict[str, Any]:
            rows = matrix[pack.places]
            theirs = pack.state.get("offset", zeros, of=linked.clients[places := np.unique(rows.indices)])
            factors = torch.from_numpy(rows[:, places].toarray()).to(fed.device, torch.float32)
            pack.state.set("offset", {name: torch.tensordot(factors, stack, 1) for name, stack in theirs.items()})
            return {}

        neighbours = np.split(linked.clients[matrix.indices], matrix.indptr[1:])[:-1]
        fed.exchange(linked, mix, evenly=True, neighbours=neighbours)
        mean = {name: own + out["change"][name] / len(fed.all_clients) for name, own in state["offset"].items()}
        return {**state, "model": plus(start, mean), "offset": mean}

    def models(self, fed: Federation, state: State) -> Models:
        zeros, mean = minus(state["start"], state["start"]), state["offset"]

        def squares(pack: Pack) -> dict[str, Any]:
            offset = pack.state.get("offset", zeros)
            return {"squares": Sum(norms({name: offset[name] - mean[name] for name in pack.parameters}).square())}

        return Models(
            state["model"],
            lambda pack: plus(state["start"], pack.state.get("offset", zeros)),
            evaluate=lambda: {"train/disagreement": fed.survey_all(squares)["squares"] / len(fed.all_clients)},
        )


def metropolis(links: Any) -> Any:
    """The sparse matrix M of a graph's links."""
    from scipy import sparse

    degrees, (rows, columns) = links.sum(1), links.nonzero()
    weights = sparse.csr_array((1 / (1 + np.maximum(degrees[rows], degrees[columns])), (rows, columns)), links.shape)
    return sparse.csr_array(weights + sparse.dia_array((1 - weights.sum(1)[None], [0]), links.shape))
