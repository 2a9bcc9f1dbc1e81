"""SCAFFOLD: Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning" (arXiv 1910.06378).

Client k adds c - c_k to every gradient. After K steps at learning rate lr from x to y, its control becomes its mean
gradient (option II), and the server's c stays the mean of all clients' controls:

    c_k <- c_k - c + (x - y) / (K * lr)        c <- c + (the cohort's share of all clients) * mean(change of c_k)

Departures: means are by samples held, unless aggregator.weighting=uniform; with momentum, K is the sum of the factors
with which the gradients enter y.
"""

from typing import Any

import numpy as np

from simulator import Algorithm, Federation, Mean, Pack, SetupContext, State, Update, Weights, Workload, option, times


@option("algorithm=scaffold")
class Scaffold(Algorithm):
    has_own_loss = False
    refuses = dict.fromkeys(("aggregator", "privacy"), "sends control variates, which bypass it")

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_sgd(self.name)
        return self

    def init(self, fed: Federation, model: Weights) -> State:
        return {**super().init(fed, model), "control": fed.zeros()}

    def round(self, fed: Federation, state: State) -> State:
        control, zeros = state["control"], fed.zeros()
        size = sum(c.nbytes for c in control.values())

        def work(pack: Pack) -> dict[str, Any]:
            own = pack.state.get("control", zeros)
            update = pack.update(state["model"], correct={name: c - own[name] for name, c in control.items()})
            reach = fed.lr * fed.local.effective_steps(pack.steps)
            change = times({name: update[name] for name in control}, -1 / np.where(reach > 0, reach, np.inf))
            for name, c in control.items():
                change[name] -= c
                for member in np.flatnonzero(reach == 0):  # A client that hasn't moved has learnt nothing.
                    change[name][member] = 0
                own[name] += change[name]
            pack.state.set("control", own)
            pack.receive(control)
            return {"update": Update(update), "change": Mean(change)}

        cohort = fed.sample(Workload(more_bytes=size, received=fed.bytes_of(state["model"]) + size))
        if not (out := fed.exchange(cohort, work)):
            return state
        control = {name: c.add(out["change"][name], alpha=fed.share(cohort)) for name, c in control.items()}
        return {**fed.step(state, out["update"]), "control": control}
