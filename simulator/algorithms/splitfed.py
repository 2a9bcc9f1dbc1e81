"""SplitFed v1: Thapa, Chamikara, Camtepe and Sun, "SplitFed: When Federated Learning Meets Split Learning"
(arXiv 2004.12088).

For each batch, a client sends the labels and all activations that cross the cut. The server, which has a copy of the
upper layers for each client, returns their gradients. Both take a step, and both parts are averaged each round. So the
weights are FedAvg's, and the bytes and the time are not.

Departures from the authors' code: the mean is by samples held; the server's optimiser lasts a round, not a batch.
"""

from dataclasses import replace
from typing import Any

from simulator import Algorithm, Federation, Pack, SetupContext, State, Update, Workload, derived, option, require


@option("algorithm=splitfed")
class SplitFed(Algorithm):
    cut: str | None
    lower: list[str] = derived()
    sample_bytes: tuple[int, int] = derived()
    """What goes up for a sample, and what comes down."""
    share: float = derived()
    """The client's, of the arithmetic."""

    has_own_loss = False
    refuses = dict.fromkeys(
        ("privacy", "dp_sgd", "compression", "attack", "deadline", "over_selection", "secure_sum"),
        "sends each sample's activations, and trains the upper layers on the server",
    )

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_labels(self.name)
        clip = context.local.clip
        require(clip is None, "local.clip", clip, "null for splitfed, where no party has the whole gradient")
        (lower, _), crossing = context.cut(self.cut), context.crossing(self.cut)
        sample_bytes = crossing.up + context.target_bytes, crossing.down
        return replace(self, lower=lower, sample_bytes=sample_bytes, share=crossing.share)

    def round(self, fed: Federation, state: State) -> State:
        model, (up, down) = state["model"], self.sample_bytes

        def work(pack: Pack) -> dict[str, Any]:
            pack.receive([w for name, w in model.items() if name not in self.lower], counted=False)
            update = pack.update(model, share=self.share)
            lower = fed.bytes_of({name: update[name][0] for name in self.lower})
            pack.count(up=lower + pack.samples * up, down=pack.samples * down)
            return {"update": Update(update, counted=False)}

        out = fed.exchange(fed.sample(Workload(received=fed.bytes_of({n: model[n] for n in self.lower}))), work)
        return fed.step(state, out["update"]) if out else state
