"""Hierarchical FedAvg: Liu, Zhang, Song and Letaief, "Client-Edge-Cloud Hierarchical Federated Learning"
(arXiv 1905.06641).

The clients belong to edge servers, in equal blocks of their numbers. In each of a round's `turns` (the paper's kappa_2)
a new cohort trains, and each edge averages its own clients. The cloud then averages the edges, each weighted by the
clients of the last turn in which it had any.
"""

import functools
from typing import Annotated, Any

import numpy as np

from simulator import (
    Algorithm,
    Federation,
    Pack,
    Range,
    SetupContext,
    State,
    Update,
    Weights,
    minus,
    option,
    plus,
    require,
)


@option("algorithm=hierarchical")
class Hierarchical(Algorithm):
    edges: int
    turns: Annotated[int, Range(1, 10**6)]

    has_own_loss = False
    refuses = dict.fromkeys(
        ("aggregator", "privacy", "deadline", "over_selection"), "has a mean for each edge and turn"
    )

    def fitted(self, context: SetupContext) -> Algorithm:
        require(
            1 <= self.edges <= context.clients,
            "algorithm.edges",
            self.edges,
            f"from 1 to the {context.clients} clients",
        )
        return self

    def round(self, fed: Federation, state: State) -> State:
        def edge_of(clients: np.ndarray) -> np.ndarray:
            return np.searchsorted(fed.all_clients, clients) * self.edges // len(fed.all_clients)

        def work(models: list[Weights], pack: Pack) -> dict[str, Any]:
            edges = edge_of(pack.clients)
            return {"update": Update(pack.update(pack.choose(models, edges)), groups=edges)}

        model, shares = state["model"], {}
        models = [model] * self.edges
        for turn in range(self.turns):
            cohort = fed.sample(turn=turn)
            for edge, update in fed.exchange(cohort, functools.partial(work, models)).get("update", {}).items():
                models[edge], shares[edge] = (
                    plus(models[edge], update),
                    fed.share(cohort[edge_of(cohort.clients) == edge]),
                )

        size = fed.bytes_of(model)
        traffic = {"up": state.get("up", 0) + size * len(shares), "down": state.get("down", 0) + size * self.edges}
        fed.metrics |= {f"bytes/cloud_{way}": total for way, total in traffic.items()}
        mean = minus(model, model)
        for edge, share in shares.items():
            for name, change in minus(models[edge], model).items():
                mean[name].add_(change, alpha=share / sum(shares.values()))
        return (fed.step(state, mean) if shares else state) | traffic
