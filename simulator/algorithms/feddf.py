"""FedDF: Lin, Kong, Stich and Jaggi, "Ensemble Distillation for Robust Model Fusion in Federated Learning"
(arXiv 2006.07242).

The server has a student for each width, which starts at the mean of its own clients' models. On the server's samples,
whose labels are not used, it then minimises KL(softmax(t) | softmax(student)), where t is the plain mean of the logits
of all the cohort's models. That takes Adam with a cosine schedule, and gradients clipped to a norm of 5.

Departures: the number of steps is fixed, since stopping early would need labels; t is of the samples not augmented.
"""

import functools
import math
from typing import Annotated, Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    Federation,
    Mean,
    Models,
    NotNegative,
    Pack,
    Range,
    SetupContext,
    State,
    Update,
    Weights,
    minus,
    option,
    require,
)


@option("algorithm=feddf")
class FedDf(Algorithm):
    server_steps: Annotated[int, Range(0, 10**7)]
    server_batch_size: Annotated[int, Range(2)]
    server_lr: NotNegative
    widths: tuple[float, ...]

    has_own_loss, task = False, "classification"
    refuses = dict.fromkeys(
        ("aggregator", "privacy", "compression", "attack", "deadline", "over_selection"),
        "distils from every client's own model",
    )

    def __post_init__(self) -> None:
        require(1 in self.widths, "algorithm.widths", list(self.widths), "given with a 1, for the global model")

    def fitted(self, context: SetupContext) -> Algorithm:
        require(context.server_samples, "data.server_fraction", 0, "above 0 for feddf, which distils on those samples")
        context.check_widths(self.widths)
        return self

    def init(self, fed: Federation, model: Weights) -> State:
        return super().init(fed, model) | {_key(width): fed.narrow(model, width) for width in self.widths}

    def round(self, fed: Federation, state: State) -> State:
        def work(pack: Pack) -> dict[str, Any]:
            trained, alike = pack.fit(start := state[_key(pack.width)]), np.ones(len(pack.clients), int)
            return {
                "logits": Mean(pack.server_outputs(trained), counted=False, weights=alike),
                "update": Update(minus(trained, start), groups=alike * self.widths.index(pack.width)),
            }

        if not (out := fed.exchange(fed.sample(), work, widths=self._widths)):
            return state
        local = {"optimizer": "adam", "batch_size": self.server_batch_size, "clip": 5}
        for number, update in out["update"].items():
            state = fed.step(state, fed.narrow(update, self.widths[number]), _key(self.widths[number]))
        for width in dict.fromkeys(self.widths):
            distil = functools.partial(self._distil, state[_key(width)], out["logits"].log_softmax(1))
            state = {**state, _key(width): fed.on_server(distil, local, width)}
        return state

    def models(self, fed: Federation, state: State) -> Models:
        if set(self.widths) == {1}:
            return Models(state["model"])
        return Models(state["model"], lambda pack: pack.expand(state[_key(pack.width)]), widths=self._widths)

    def _widths(self, clients: np.ndarray) -> np.ndarray:
        return np.array(self.widths)[clients % len(self.widths)]

    def _distil(self, student: Weights, teacher: Tensor, pack: Pack) -> Weights:
        for step in range(self.server_steps):
            lr = self.server_lr * (1 + math.cos(math.pi * step / self.server_steps)) / 2
            student = pack.fit(student, loss=_divergence, extras={"teacher": teacher}, steps=1, lr=lr, optimizer="adam")
        return pack.expand(student)


def _key(width: float) -> str:
    return "model" if width == 1 else f"model of width {width}"


def _divergence(module: nn.Module, batch: Batch) -> Tensor:
    own, teacher = module(batch.x).log_softmax(1), batch.extras["teacher"]
    return batch.mixed(lambda _, rows: F.kl_div(own, teacher[rows], reduction="none", log_target=True).sum(1))
