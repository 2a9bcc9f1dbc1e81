"""q-FedAvg: Li, Sanjabi, Beirami and Smith, "Fair Resource Allocation in Federated Learning" (arXiv 1905.10497).

With F_k a client's mean loss at w before it trains, u_k its update, and lr the local learning rate,

    w <- w + mean(F_k ^ q * u_k) / mean(q * F_k ^ (q - 1) * |u_k|^2 / lr + F_k ^ q).

Departure: clients are drawn alike and the means are by samples held, where the authors draw by samples.
"""

from typing import Any

from simulator import (
    Algorithm,
    Federation,
    Mean,
    NotNegative,
    Pack,
    SetupContext,
    State,
    Update,
    Workload,
    norms,
    option,
    times,
)


@option("algorithm=qfedavg")
class QFedAvg(Algorithm):
    q: NotNegative

    has_own_loss = False
    refuses = dict.fromkeys(("aggregator", "privacy", "dp_sgd"), "sends losses, which bypass it")

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_labels(self.name)
        context.needs_sgd(self.name)
        return self

    def round(self, fed: Federation, state: State) -> State:
        def work(pack: Pack) -> dict[str, Any]:
            loss, update = pack.loss(state["model"]) + 1e-10, pack.update(state["model"])
            change = {name: update[name] for name in pack.parameters}
            curvature = self.q * loss ** (self.q - 1) * norms(change).square() / (fed.lr or 1) + loss**self.q
            return {"update": Update(update | times(change, loss**self.q)), "curvature": Mean(curvature)}

        if not (out := fed.exchange(fed.sample(Workload(more_bytes=4)), work)):
            return state
        divisor = out["curvature"].where(out["curvature"] != 0, 1)  # All losses may be too small for float32.
        return fed.step(state, out["update"] | {n: out["update"][n] / divisor for n in fed.parameters})
