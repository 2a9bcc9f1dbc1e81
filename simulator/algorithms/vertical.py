"""Vertical FL, as in VFLAIR (Zou et al., arXiv 2310.09827), with FedBCD's local steps (Liu et al., arXiv 1912.11187).

For a common batch, party k sends h_k = f_k(x_k) to the first party, which has the labels and returns dL/dh_k. With one
step for an exchange, that is central training of the joined network. In further steps, the first party keeps the
others' old h_k, and the others their old dL/dh_k. Each party's optimiser lasts for the run.

One client holds all rows, unless a partition is chosen. Each client is then a group of parties, and their models are
averaged after each round.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from simulator import (
    Algorithm,
    Architecture,
    Batch,
    Count,
    Federation,
    LocalStep,
    Pack,
    Parties,
    SetupContext,
    State,
    StepGradient,
    Update,
    Workload,
    derived,
    holding,
    option,
    require,
)

AGE = "(age)"


@option("algorithm=vertical")
class Vertical(Algorithm):
    parties: int | tuple[tuple[str | int, ...], ...]
    width: Count | None
    steps: Count
    sample_bytes: int = derived()
    """Each way, for all parties without labels."""

    usual_clients = 1
    refuses = dict.fromkeys(
        ("privacy", "dp_sgd", "compression", "attack", "deadline", "over_selection", "secure_sum"),
        "sends each sample's activations and their gradients",
    )

    def architecture(self, chosen: Architecture) -> Architecture:
        require(
            chosen.is_built_in, "model", chosen.name, "a built-in one for vertical, which builds one for each party"
        )
        return Parties(chosen, self.parties, self.width, name=chosen.name)

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_labels(self.name)
        clip = context.local.clip
        require(clip is None, "local.clip", clip, "null for vertical, where no party has the whole gradient")
        is_augmented = self.steps > 1 and context.is_augmented
        require(not is_augmented, "algorithm.steps", self.steps, "1 with data.augment, which changes a batch each step")
        module: Any = context.module.eval()
        return replace(self, sample_bytes=sum(h[0].nbytes for h in module.outputs(context.x)[1:]))

    def round(self, fed: Federation, state: State) -> State:
        model, is_averaged = state["model"], len(fed.all_clients) > 1

        def work(pack: Pack) -> dict[str, Any]:
            pack.receive(model, counted=is_averaged)
            how: dict[str, Any] = {}
            if self.steps > 1:
                old = pack.expand({name: model[name] for name in pack.parameters})
                memory = old | {AGE: torch.zeros(len(pack.clients))}
                how = {"loss": _with_old, "gradient": self._gradient, "memory": memory, "client_extras": {"old": old}}
            update = pack.update(model, optimizer="optimizer", repeats=self.steps, **how)
            pack.count(up=(sent := pack.samples // self.steps * self.sample_bytes), down=sent)
            return {"update": Update(update, counted=is_averaged)}

        out = fed.exchange(fed.sample(Workload(received=fed.bytes_of(model) * is_averaged)), work)
        return fed.step(state, out["update"]) if out else state

    def _gradient(self, step: LocalStep) -> StepGradient:
        """Its memory has the weights at the last exchange, and the steps since then."""
        is_fresh = step.memory[AGE] < 0.5
        for name, w in step.weights.items():
            step.memory[name] = torch.where(is_fresh.view(-1, *[1] * (w.dim() - 1)), w, step.memory[name])
        step.memory[AGE] = (step.memory[AGE] + 1) * (step.memory[AGE] < self.steps - 1.5)
        return step.gradient(extras={"old": {name: step.memory[name] for name in step.weights}})


def _with_old(module: Any, batch: Batch) -> Tensor:
    """Its value is the first party's loss. The others' gradients are those of the loss at the exchange."""
    new = module.outputs(batch.x)
    with holding(module, batch.extras["old"]):
        first, *old = module.outputs(batch.x)
        passive = batch.loss(
            module.join([first, *(h + (now - now.detach()) for h, now in zip(old, new[1:], strict=True))])
        )
    return batch.loss(module.join([new[0], *old])) + (passive - passive.detach())
