"""An algorithm for tests, with every kind of state that a checkpoint must keep."""

import torch

from simulator.algorithms.algorithm import Algorithm
from simulator.engine.messages import Gather, Sum, Update


class Remembering(Algorithm):
    """Each client mixes its last update into the next one and counts its visits. A round has two exchanges."""

    def init(self, fed, model):
        return {**super().init(fed, model), "damping": 1.0, "visits": {}, "log": [torch.zeros(1, dtype=torch.float64)]}

    def round(self, fed, state):
        model, cohort = state["model"], fed.sample()
        zeros = {name: torch.zeros_like(model[name]) for name in fed.trainer.layout.parameters}

        def train(pack):
            update = pack.update(model)
            for name, last in pack.state.get("last", zeros).items():
                update[name] += 0.3 * state["damping"] * last
            pack.state.set("last", {name: update[name] for name in zeros})
            pack.state.set("visits", pack.state.get("visits", torch.tensor(0)) + 1)
            return {"update": Update(update)}

        def count(pack):
            visits = pack.state.get("visits", torch.tensor(0))
            return {"each": Gather(visits), "all": Sum(visits)}

        update, out = fed.exchange(cohort, train)["update"], fed.exchange(cohort, count)
        visits = state["visits"] | {client: state["visits"].get(client, 0) + 1 for client in cohort.clients.tolist()}
        assert out["each"].tolist() == [visits[client] for client in cohort.clients.tolist()]
        log = [state["log"][-1] + out["all"].item() / 3]
        fed.metrics["train/visits"] = log[0].item()
        return {**fed.step(state, update), "damping": state["damping"] * 0.999, "visits": visits, "log": log}
