"""FedEraser: Liu et al., "FedEraser: Enabling Efficient Client-Level Data Removal from Federated Learning Models"
(IWQoS 2021).

It starts again from the run's first model. In every `interval`-th round, the others train from the new model for a
`ratio` of their work, rounded up. Each one's update then gets, tensor by tensor, the length that it had in the run.
The first round takes their old updates as they are.

A server would have stored the old updates. Here the run is replayed beside, which counts in no bytes or simulated time.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Count, Range, option
from simulator.engine.weights import Weights, each, norms
from simulator.federation.federation import Federation
from simulator.federation.messages import Gather, Update
from simulator.federation.pack import Pack
from simulator.federation.server_step import State
from simulator.federation.stats import CLOCK
from simulator.interface import Algorithm, SetupContext
from simulator.unlearning.forget import Approximation, Unlearning


@option("forget=federaser")
class FedEraser(Approximation):
    ratio: Annotated[float, Range(above=0, most=1)]
    interval: Count

    def applied(self, algorithm: Algorithm, context: SetupContext) -> Algorithm:
        return Erasing(self.plain(algorithm), self.leavers(context.data), self, name=algorithm.name)


@dataclass(frozen=True)
class Erasing(Unlearning):
    settings: FedEraser

    def init(self, fed: Federation, model: Weights) -> State:
        return {**super().init(fed, model), "run": super().init(fed, model)}

    def round(self, fed: Federation, state: State) -> State:
        def replay(pack: Pack) -> dict[str, Any]:
            update = self.run.update(pack, state["run"]["model"])
            lengths = {name: norms({name: update[name]}) for name in update if name in pack.parameters}
            return {"update": Update(update), "lengths": Gather(lengths)}

        def calibrate(pack: Pack) -> dict[str, Any]:
            update = self.run.update(pack, state["model"])
            for name, lengths in old["lengths"].items():
                update[name] = with_lengths(update[name], lengths[stays][pack.places].to(fed.device))
            return {"update": Update(update)}

        if old := fed.exchange(fed.sample(self.workload()), replay):
            state = state | {"run": fed.step(state["run"], old["update"])}
        fed.checks.wait()
        fed.begin(fed.round)  # The same cohort and batches come again.
        fed.metrics[CLOCK] = fed.now
        if (fed.round - 1) % self.settings.interval:
            return state
        cohort = fed.sample(self.workload())
        cohort = cohort[stays := ~np.isin(cohort.clients, self.leavers)]
        cohort = fed.planner.shortened(cohort, self.settings.ratio) if fed.round > 1 else cohort
        return fed.step(state, out["update"]) if (out := fed.exchange(cohort, calibrate)) else state


def with_lengths(stack: Tensor, lengths: Tensor) -> Tensor:
    """Each client's tensor in its own direction. One of 0 has none, and stays."""
    own = norms({"": stack})
    return stack * each(torch.where(own > 0, lengths / own, 0), stack)
