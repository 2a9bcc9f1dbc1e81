"""A federation under DP-SGD: every fit is private, and nothing else may read a client's samples."""

import functools
import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from simulator.components.dp_sgd import EXPECTED, DpSgd
from simulator.engine.batches.chunks import SERVER, MaskedMeasure, Measured
from simulator.engine.batches.plan import Plan
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.federation.exchange import Work
from simulator.federation.federation import Federation
from simulator.federation.messages import Gather
from simulator.federation.pack import Pack
from simulator.population.cohort import Cohort

STEPS = "private steps"
"""In a client's state: all that it has ever taken."""


class PrivatePack(Pack):
    def __init__(self, privacy: DpSgd, *parts: Any) -> None:
        super().__init__(*parts)
        self._privacy, self.all_steps = privacy, torch.zeros(len(self.clients), dtype=torch.long)

    def fit(self, weights: Weights, **how: Any) -> Weights:
        if how.get("gradient") or how.get("again"):
            raise ConfigError("privacy=dp_sgd: the algorithm has a gradient hook or batches of its own")
        expected = np.minimum(self.sizes, self.resources.planner.local.samples_a_step).astype(np.float32)
        how |= {"gradient": self._privacy.gradient, "memory": {EXPECTED: torch.from_numpy(expected)}, "poisson": True}
        trained = super().fit(weights, **how)
        taken = torch.from_numpy(np.bincount(self.latest_plan.member, minlength=len(self.clients)))
        self.all_steps = self.state.get(STEPS, torch.tensor(0)) + taken
        self.state.set(STEPS, self.all_steps)
        return trained

    def chunks(
        self, measure: MaskedMeasure, weights: Weights, split: str, may_pad: bool, other: Weights | None = None
    ) -> list[Measured]:
        if split != SERVER:
            raise _unprotected()
        return super().chunks(measure, weights, split, may_pad, other)

    def outputs(self, weights: Weights, batches: Plan) -> list[torch.Tensor]:
        raise _unprotected()

    def _step_cost(self, weights: Weights, plan: Plan, options: FitOptions, batches: int) -> float:
        return super()._step_cost(weights, plan, replace(options, gradient=None), batches)


def _unprotected() -> ConfigError:
    return ConfigError("privacy=dp_sgd: the algorithm reads the clients' samples outside training, without noise")


class PrivateFederation(Federation):
    draws_poisson_batches = True

    def end(self) -> None:
        super().end()
        epsilon = self.components["privacy"].state.get("epsilon", 0.0)
        self.metrics["privacy/sample_epsilon"] = epsilon if math.isfinite(epsilon) else None

    def _counted(self, turns: list[Cohort], work: Work, *more: Any, **how: Any) -> dict[str, Any]:
        def counting(*packs: PrivatePack) -> Any:
            sent, steps = work(*packs), {str(turn): pack.all_steps for turn, pack in enumerate(packs)}
            return sent | {STEPS: Gather(steps, counted=False)} if isinstance(sent, dict) else sent

        privacy, most = cast(DpSgd, self.pipeline.privacy), dict[float, int]()
        out = super()._counted(turns, counting, *more, make_pack=functools.partial(PrivatePack, privacy), **how)
        for turn, steps in zip(turns, out.pop(STEPS, {}).values(), strict=False):
            for rate, count in zip(self.planner.rates(turn.clients).tolist(), steps.tolist(), strict=True):
                most |= {rate: count} if count > most.get(rate, 0) else {}
        kept = self.components["privacy"].state
        kept["epsilon"] = privacy.largest_epsilon(most, kept.get("epsilon", 0.0))
        return out
