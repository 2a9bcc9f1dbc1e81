"""FedBuff: Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation" (arXiv 2106.06639).

`clients_per_round` clients train at all times, each from the model as it was when it set out. When `buffer` updates
have arrived, the server takes a step. With t_k the steps that it has taken since client k set out,

    w <- w + sum_k update_k / (1 + t_k) ^ staleness / buffer.

Departures: a client's update is computed when it is merged, at that round's learning rate; a client that has reported
sets out again only after the server's step.
"""

import math
from dataclasses import replace
from typing import Any, Literal

import torch

from simulator import (
    Algorithm,
    ConfigError,
    Count,
    Federation,
    NotNegative,
    Pack,
    SetupContext,
    State,
    SystemConfig,
    Update,
    Weights,
    option,
    require,
    times,
)

USUAL_BUFFER = 10  # The paper's.
MOST_TRIES = 100_000  # The clients that set out, on average, for one that reports.


@option("algorithm=fedbuff")
class FedBuff(Algorithm):
    buffer: Count | Literal["auto"]
    staleness: NotNegative

    has_own_loss = False
    refuses = dict.fromkeys(("deadline", "over_selection", "selection"), "waits for no cohort")
    refuses |= {"privacy": "takes clients as they arrive, which is not the sampling that the accountant assumes"}

    def cohort_size(self, drawn: int, system: SystemConfig) -> int:
        return min(USUAL_BUFFER, drawn) if self.buffer == "auto" else self.buffer

    def fitted(self, context: SetupContext) -> Algorithm:
        system, clients = context.system, context.clients
        buffer = self.cohort_size(min(context.clients_per_round, clients), system)
        require(buffer <= clients, "algorithm.buffer", buffer, f"at most the {clients} clients that train")
        losses = {
            "client_dropout": system.client_dropout,
            "stragglers": system.stragglers * (system.partial_work == "drop"),
        }
        for key, share in losses.items():
            require(share < 1, f"system.{key}", 1, "below 1 for fedbuff, or its buffer never fills")
        if math.prod(1 - share for share in losses.values()) * MOST_TRIES < 0.999:
            key = max(losses, key=lambda key: losses[key])
            raise ConfigError(
                f"system.{key}={losses[key]}: fewer than 1 in {MOST_TRIES:,} clients would report, "
                "and fedbuff would take too long to fill its buffer"
            )
        rule: Any = context.aggregator
        if rule.name == "fltrust" and rule.mixing is None and not rule.bucketing:
            context.no_effect("algorithm.staleness", "aggregator=fltrust gives all updates one length")
        return replace(self, buffer=buffer)

    def init(self, fed: Federation, model: Weights) -> State:
        """`versions` holds the earlier models that clients are still training from, by their server steps."""
        return {**super().init(fed, model), "flights": [], "versions": {}}

    def round(self, fed: Federation, state: State) -> State:
        model, arrivals = state["model"], fed.arrivals(state["flights"], int(self.buffer))
        versions = state["versions"] | {fed.round - 1: model}
        staleness = fed.round - 1 - arrivals.versions

        def work(pack: Pack) -> dict[str, Any]:
            start = {
                name: torch.stack([versions[v][name] for v in arrivals.versions[pack.places].tolist()])
                for name in model
            }
            # A stale change could make a variance negative, so buffers are measured from the present model.
            origin = start | {name: w for name, w in model.items() if name not in pack.parameters}
            update = pack.difference(pack.fit(start, checked=False), origin)
            discounts = (1.0 + staleness[pack.places]) ** -self.staleness
            return {"update": Update(update | times({name: update[name] for name in pack.parameters}, discounts))}

        update = fed.exchange(arrivals.cohort, work, evenly=True)["update"]
        fed.metrics["train/staleness"] = float(staleness.mean())
        kept = {version: versions[version] for version in arrivals.versions_in_flight}
        return {**fed.step(state, update), "flights": arrivals.flights, "versions": kept}
