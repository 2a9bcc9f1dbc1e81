"""FedDyn: Acar et al., "Federated Learning Based on Dynamic Regularization" (arXiv 2111.04263).

Client k minimises F_k(w) - <g_k, w> + alpha / 2 * |w - w0|^2, where g_k is its gradient at its last solution. The
server's h is the mean of all clients' g_k:

    g_k <- g_k - alpha * update_k        h <- h - alpha * (the cohort's share of all clients) * mean(update)
    w <- w0 + mean(update) - h / alpha

Departure: means are by samples held, unless aggregator.weighting=uniform.
"""

from typing import Any

from simulator import Algorithm, Federation, Pack, Positive, State, Update, Weights, option


@option("algorithm=feddyn")
class FedDyn(Algorithm):
    alpha: Positive

    has_own_loss = False
    refuses = dict.fromkeys(("aggregator", "privacy", "compression"), "follows its clients' state by the exact updates")
    refuses |= {"server": "has a server step of its own"}

    def init(self, fed: Federation, model: Weights) -> State:
        return {**super().init(fed, model), "h": fed.zeros()}

    def round(self, fed: Federation, state: State) -> State:
        cohort, zeros = fed.sample(), fed.zeros()

        def work(pack: Pack) -> dict[str, Any]:
            own = pack.state.get("gradient", zeros)
            update = pack.update(state["model"], proximal=self.alpha, correct={name: -g for name, g in own.items()})
            pack.state.set("gradient", {name: g.sub(update[name], alpha=self.alpha) for name, g in own.items()})
            return {"update": Update(update)}

        if not (out := fed.exchange(cohort, work)):
            return state
        mean, rate = out["update"], self.alpha * fed.share(cohort)
        h = {name: each.sub(mean[name], alpha=rate) for name, each in state["h"].items()}
        return {**fed.step(state, mean | {name: mean[name] - h[name] / self.alpha for name in h}), "h": h}
