"""FedDCT: Nguyen et al., "FedDCT: Federated Learning of Large Convolutional Neural Networks on Resource Constrained
Devices using Divide and Collaborative Training" (arXiv 2211.10948).

The network is divided into S narrow sub-models, and a cluster of S clients trains them together. Each member in turn
is the main client: it makes S views of each of its batches and runs the S stems, and member i runs the rest of
sub-model i. With z_i the logits, the loss is

    sum_i CE(z_i, y) + lambda(round) * JS(softmax z_1, ..., softmax z_S).

Back-propagation across the cuts gives the gradients of the whole ensemble, so that is what runs.

Departures: clusters are averaged by samples held; lambda ramps over rounds; clients left over from the clusters sit the
round out; there is no AutoAugment.
"""

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Architecture,
    Batch,
    Cohort,
    Count,
    Federation,
    Models,
    NotNegative,
    Pack,
    SetupContext,
    State,
    SystemConfig,
    Update,
    Whole,
    derived,
    map_tensors,
    option,
    output_of,
    require,
)

Combination = Literal["logits", "softmax", "max"]


@dataclass(frozen=True)
class Divided(Architecture):
    """A network as narrow sub-models: Zhao et al., "Divide and Co-training", arXiv 2011.14660."""

    member: Architecture
    split: int
    combine: Combination

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        members = [self.member.build(shape, classes) for _ in range(self.split)]
        return Ensemble(members, shape, str(self.member.stem), self.combine)


class Ensemble(nn.Module):
    """Scores samples [B, ...] together, or a view for each sub-model [B, S, ...] apart [B, S, C]."""

    def __init__(self, members: list[nn.Module], shape: tuple[int, ...], stem: str, combine: Combination) -> None:
        super().__init__()
        self.members, self._axes, self._combine = nn.ModuleList(members), len(shape), combine
        with torch.no_grad():
            features, logits = output_of(members[0].eval(), stem, torch.zeros(1, *shape))
        self.train()
        body, _, last = stem.rpartition(".")
        layers = nn.ModuleList(list(members[0].get_submodule(body).children())[: int(last) + 1])
        self.stem_bytes = len(members) * sum(tensor.nbytes for tensor in layers.state_dict().values())
        """What one main client hands to the next."""
        self.cut_bytes = (len(members) - 1) * (2 * features.nbytes + 2 * logits.nbytes + 8)
        """What a sample costs between the main client and the others: activations, logits, their gradients, a label."""

    def forward(self, x: Any) -> Tensor:
        """Samples of unequal size are `Padded`."""
        if (x if isinstance(x, Tensor) else x.values).dim() == self._axes + 1:
            return self.combined(self.each(x))
        return torch.stack(
            [member(map_tensors(itemgetter((slice(None), view)), x)) for view, member in enumerate(self.members)], 1
        )

    def each(self, x: Tensor) -> Tensor:
        """Every sub-model's logits [B, S, C] for the same samples."""
        return torch.stack([member(x) for member in self.members], 1)

    def combined(self, logits: Tensor) -> Tensor:
        if self._combine == "softmax":
            return logits.log_softmax(2).logsumexp(1) - math.log(logits.shape[1])
        return logits.amax(1) if self._combine == "max" else logits.mean(1)


@option("algorithm=feddct")
class FedDct(Algorithm):
    split: Count
    clusters: Literal["random", "fixed"]
    cotraining: NotNegative
    """Where lambda ends."""
    ramp: Whole
    combine: Combination
    mu: NotNegative
    stems: float = derived()
    """Their share of the ensemble's arithmetic."""
    traffic: tuple[int, int] = derived()
    """The ensemble's `cut_bytes` and `stem_bytes`."""

    task = "classification"
    refuses = dict.fromkeys(
        ("privacy", "compression", "attack"), "has an update for each cluster, and none for a client"
    )
    refuses |= dict.fromkeys(("absence", "deadline", "over_selection"), "has clusters that need every member")
    refuses |= {"selection": "draws whole clusters", "dp_sgd": "passes each sample's features around a cluster"}
    refuses |= {"server_update": "trains an ensemble by a loss that the server lacks"}

    def cohort_size(self, drawn: int, system: SystemConfig) -> int:
        return drawn // self.split

    def architecture(self, chosen: Architecture) -> Architecture:
        return Divided(chosen.divided(self.split), self.split, self.combine, name=chosen.name)

    def fitted(self, context: SetupContext) -> Algorithm:
        drawn, system = context.clients_per_round, context.system
        require(self.split <= drawn, "algorithm.split", self.split, f"at most the {drawn} clients of a round")
        kept = system.partial_work == "keep" or not system.stragglers
        require(kept, "system.partial_work", "drop", "keep for feddct, whose clusters need every member")
        if spare := drawn % self.split:
            context.warn(f"{drawn} clients don't fill clusters of {self.split}, so {spare} sit each round out")
        if self.clusters == "fixed" and (spare := context.clients % self.split):
            context.warn(f"the last {spare} clients are in no fixed cluster, and never train")
        if not self.cotraining:
            context.no_effect("algorithm.ramp", "algorithm.cotraining is 0")
        ensemble, stem = context.module, context.architecture.divided(self.split).stem
        assert isinstance(ensemble, Ensemble)
        stems = replace(context, module=ensemble.members[0]).crossing(stem).share
        return replace(self, stems=stems, traffic=(ensemble.cut_bytes, ensemble.stem_bytes))

    def turns(self, fed: Federation) -> list[Cohort]:
        """The first members of this round's clusters, then the second, and so on."""
        rng, cohort, size = fed.generator("clusters"), fed.sample(), self.split
        members = rng.permutation(len(cohort))[: len(cohort) // size * size]
        if self.clusters == "fixed":
            chosen = rng.choice(len(fed.all_clients) // size, len(cohort) // size, replace=False)
            cohort = fed.sample(clients=fed.all_clients[(chosen[:, None] * size + np.arange(size)).ravel()])
            members = np.arange(len(cohort))
        return [cohort[members[turn::size]] for turn in range(size)]

    def weight(self, rounds_done: int) -> float:
        """Lambda."""
        return self.cotraining * (max(rounds_done / self.ramp, 0.01) if rounds_done < self.ramp else 1)

    def round(self, fed: Federation, state: State) -> State:
        model, weight, (cut_bytes, stem_bytes) = state["model"], self.weight(fed.round - 1), self.traffic

        def loss(module: nn.Module, batch: Batch) -> Tensor:
            logits = module(batch.x)
            return sum((batch.loss(each) for each in logits.unbind(1)), batch.extras["weight"] * jensen_shannon(logits))

        def work(*turns: Pack) -> dict[str, Any]:
            weights, speeds = model, [fed.speeds(each.clients) for each in turns]
            for main, speed in zip(turns, speeds, strict=True):
                # The members run their sub-models at once, so the main client waits for the slowest.
                share = self.stems + (1 - self.stems) / self.split * speed / np.min(speeds, 0)
                weights = main.fit(
                    weights,
                    loss=loss,
                    extras={"weight": weight},
                    views=self.split,
                    proximal=self.mu,
                    anchor=model,
                    share=share,
                )
                # What one client sends, another receives.
                traffic = main.samples * cut_bytes + (main is not turns[0]) * stem_bytes
                main.count(up=traffic, down=traffic)
            return {"update": Update(turns[-1].difference(weights, model))}

        out = fed.exchange(self.turns(fed), work)
        fed.metrics["train/cotraining"] = weight
        return fed.step(state, out["update"]) if out else state

    def models(self, fed: Federation, state: State) -> Models:
        def scores(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            assert isinstance(module, Ensemble)
            logits = module.each(x)
            found = fed.task.scores(output := module.combined(logits), y) | {"accuracy_top5": top5(output, y)}
            for number, own in enumerate(logits.unbind(1), 1):
                found[f"sub{number}/accuracy"] = fed.task.scores(own, y)["accuracy"]
                found[f"sub{number}/accuracy_top5"] = top5(own, y)
            return found

        return Models(state["model"], scores=scores)


def jensen_shannon(logits: Tensor) -> Tensor:
    """For logits [B, S, C]: the entropy of the mean prediction, less the mean entropy [B]."""
    logs = logits.float().log_softmax(2)
    mean = logs.logsumexp(1) - math.log(logits.shape[1])
    return (logs.exp() * logs).sum(2).mean(1) - (mean.exp() * mean).sum(1)


def top5(output: Tensor, y: Tensor) -> Tensor:
    return torch.eq(output.topk(min(5, output.shape[1])).indices, y.unsqueeze(1)).any(1).float()
