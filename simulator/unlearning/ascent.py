"""Projected gradient ascent: Halimi et al., "Federated Unlearning: How to Efficiently Erase a Client in FL?"
(arXiv 2207.05521).

The reference is the mean of the others' last models. From there a leaver climbs its own loss, by SGD with a momentum
of 0.9 and a clip of 5. It stays in a ball around the reference, whose squared radius is a third of the mean squared
distance to ten random models. It stops once its squared distance from its own last model exceeds `distance`. That is
the first round; in the rest, the others train on.

Departures: the last models are those of one more round from the run's final model, since the run's own are not kept;
batches are `local.batch_size`; the results of several leavers are averaged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simulator.choices import Count, Positive, option
from simulator.engine.step.gradients import StepGradient
from simulator.engine.step.hook import LocalStep
from simulator.engine.weights import Weights, minus, norms, plus, times
from simulator.federation.federation import Federation
from simulator.federation.messages import Mean, Update
from simulator.federation.pack import Pack
from simulator.federation.server_step import State
from simulator.interface import Algorithm, SetupContext
from simulator.population.cohort import Cohort
from simulator.unlearning.forget import Approximation, Unlearning

MOMENTUM, CLIP, RANDOM_MODELS = 0.9, 5.0, 10


@option("forget=ascent")
class Ascent(Approximation):
    lr: Positive
    epochs: Count
    distance: Positive

    def applied(self, algorithm: Algorithm, context: SetupContext) -> Algorithm:
        return Ascending(self.plain(algorithm), self.leavers(context.data), self, name=algorithm.name)


@dataclass(frozen=True)
class Ascending(Unlearning):
    settings: Ascent

    def round(self, fed: Federation, state: State) -> State:
        model, cohort = state["model"], fed.sample(self.workload())
        others = cohort[~np.isin(cohort.clients, self.leavers)]
        out = fed.exchange(others, lambda pack: {"update": Update(self.run.update(pack, model))})
        if fed.round > 1:
            return fed.step(state, out["update"]) if out else state
        reference = plus(model, out["update"]) if out else model
        names = list(filter(self.workload().shares, fed.parameters))
        randoms = map(fed.new_model, range(RANDOM_MODELS))
        squares = [sum(float((other[name] - reference[name]).square().sum()) for name in names) for other in randoms]

        def climb(pack: Pack) -> dict[str, Any]:
            last = plus(pack.expand(model), self.run.update(pack, model))
            own = pack.expand({name: reference[name] for name in names})
            memory = own | {f"velocity/{name}": torch.zeros_like(w) for name, w in own.items()}
            extras = {"radius": float(np.mean(squares) / 3) ** 0.5}
            how: dict[str, Any] = {"extras": extras, "client_extras": {"last": {name: last[name] for name in names}}}
            how |= {"only": names, "epochs": self.settings.epochs, "lr": 0, "reported": False}
            pack.fit(reference, gradient=self._climb, memory=memory, **how)
            return {"climbed": Mean({name: memory[name] for name in names})}

        leavers = Cohort.without_stragglers(np.intersect1d(self.leavers, fed.all_clients))
        return state | {"model": reference | fed.exchange(leavers, climb).get("climbed", {})}

    def _climb(self, step: LocalStep) -> StepGradient:
        """The fit's own weights stay the reference."""
        own = {name: step.memory[name] for name in step.weights}
        g = step.gradient(own)
        clipped, away = times(dict(g), (CLIP / (g.norms() + 1e-6)).clamp(max=1)), Weights()
        for name, w in own.items():
            step.memory[f"velocity/{name}"] = velocity = MOMENTUM * step.memory[f"velocity/{name}"] + clipped[name]
            away[name] = w + self.settings.lr * velocity - step.weights[name]
        inside = plus(step.weights, times(away, (step.extras["radius"] / (norms(away) + 1e-12)).clamp(max=1)))
        goes_on = norms(minus(own, step.extras["last"])).square() <= self.settings.distance
        step.memory |= plus(own, times(minus(inside, own), goes_on))
        return g
