"""Following a plan of local steps: the trainer's call, and the losses, loss scales, checks and cost around it."""

import functools
from collections.abc import Collection
from dataclasses import replace
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from simulator.engine.learner import OptimizerState
from simulator.engine.loss_scales import SMALLEST, LossScales
from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.stacked.optimizers import fresh_moments
from simulator.engine.trainer import summed
from simulator.engine.weights import Weights
from simulator.errors import require
from simulator.federation.members import Members

LOSS_SCALE = "loss_scale"


class Fitting(Members):
    def _plan(self, epochs: int | None = None, steps: int | None = None, poisson: bool = False) -> Plan:
        for name, value in (("epochs", epochs), ("steps", steps)):
            require(
                value is None or (isinstance(value, Integral) and value >= 1), f"pack.fit: {name}", value, "1 or more"
            )
        require(None in (epochs, steps), "pack.fit: steps", steps, "given without epochs")
        key, self._key = self._key, (self._key + 1) % 2**64  # Another fit draws other batches.
        planner = self.resources.planner.with_epochs(epochs, steps)
        return (planner.poisson_plan if poisson else planner.plan)(self.cohort, key)

    def _follow(self, weights: Weights, plan: Plan, options: FitOptions, reported: bool, checked: bool) -> Weights:
        trainer, scales, clients = self.resources.trainer, self._scales(), len(self.clients)
        self._receive(weights, options.anchor or {})
        result = trainer.fit(weights, plan, replace(options, scales=scales) if scales else options)
        self._steps = steps = np.bincount(plan.member, minlength=clients)
        self.samples += np.bincount(plan.member, plan.count, clients).astype(int)
        if steps.max() > 1 or options.moments or trainer.local.nesterov:
            self.events.add("momentum")

        def note_steps(counts: np.ndarray, losses: Tensor, taken: Tensor) -> None:
            sums, skipped = summed(losses.numpy(), counts), ~taken.numpy()
            if not (sound := np.isfinite(sums) | skipped).all():
                raise self.diverged(int(plan.member[sound.argmin()]), "its loss")
            if reported:
                self.losses = plan.mean_by_member(sums)
            steps[:] -= np.bincount(plan.member[skipped], minlength=clients)
            self.taken_steps, self.skipped_steps = (
                self.taken_steps + int(steps.sum()),
                self.skipped_steps + int(skipped.sum()),
            )

        self.readback.later(functools.partial(note_steps, result.counts), result.losses, result.taken)
        if checked:
            self._check(result.weights, options.only or trainer.layout.parameters)
        if scales and scales.dynamic:
            self.readback.later(self._check_scales, scales.value)
            self.state.set(LOSS_SCALE, scales.tensors())
        return result.weights

    def _step_cost(self, weights: Weights, plan: Plan, options: FitOptions, batches: int) -> float:
        meter, trainer = self.info.meter, self.resources.trainer
        if meter is None or not len(plan.step) or meter.is_plain(trainer, options):
            return 1.0
        member, rows = int(plan.member[0]), plan.rows[plan.first[0] :][: plan.count[0]]
        return meter.of_fit(
            trainer, self._own(weights, member), self.info.model, rows, options.of_member(member), batches
        )

    def _check(self, trained: Weights, names: Collection[str]) -> None:
        # A buffer may hold infinities, as a mask does.
        buffers = [name for name in self.resources.trainer.layout.buffers if trained[name].is_floating_point()]
        checked = [*names, *buffers]

        def check(sums: Tensor) -> None:
            faults = torch.cat([~sums[: len(names)].isfinite(), sums[len(names) :].isnan()]).nonzero()
            if len(faults):
                raise self.diverged(int(faults[0, 1]), f"its {checked[faults[0, 0]]}")

        self.readback.later(check, torch.stack([trained[n].unsqueeze(1).flatten(1).sum(1).float() for n in checked]))

    def _check_scales(self, values: Tensor) -> None:
        if (exhausted := values < SMALLEST).any():
            raise self.diverged(int(exhausted.int().argmax()), "its gradient, at any loss scale,")

    def _fresh_moments(self, names: Collection[str], clients: int) -> OptimizerState:
        trainer = self.resources.trainer
        stacks = trainer.layout.expanded(trainer.layout.held(), clients)
        return fresh_moments(trainer.local, {name: stacks[name] for name in names})

    def _scales(self) -> LossScales | None:
        if (scaling := self.resources.trainer.precision.scaling) is None:
            return None
        first = LossScales.first(scaling, self.resources.device)
        if scaling == "dynamic":
            return LossScales(**self.state.get(LOSS_SCALE, first), dynamic=True)
        return LossScales(**{name: tensor.expand(len(self.clients)) for name, tensor in first.items()}, dynamic=False)
