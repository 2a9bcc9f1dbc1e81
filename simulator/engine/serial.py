"""The reference trainer: one client after another, on the module itself, with a torch optimiser."""

import functools

import numpy as np
import torch
from torch import Tensor

from simulator.engine.batches import Plan
from simulator.engine.learner import Learner
from simulator.engine.scales import Scales
from simulator.engine.trainer import Lesson, Outcome, Trainer
from simulator.engine.weights import Weights
from simulator.randomness import seed_globals
from simulator.runtime import signals


class SerialTrainer(Trainer):
    @functools.cached_property
    def _learner(self) -> Learner:
        return Learner(self.module, self.layout.parameters, self.local, self.precision, self.loader.device)

    def fit(self, weights: Weights, plan: Plan, lesson: Lesson) -> Outcome:
        learner, starts = self._learner, self.layout.expanded(weights, len(plan.seeds))
        trained = {name: start.new_empty(start.shape) for name, start in starts.items()}
        rows = self.loader.index(plan.rows)
        losses, taken = torch.zeros(len(plan.step), device=self.loader.device), np.ones(len(plan.step), bool)
        for member, seed in enumerate(plan.seeds.tolist()):
            seed_globals(seed, self.loader.device)
            start = {name: tensor[member] for name, tensor in starts.items()}
            learner.begin(start, lesson.lr)
            scales = lesson.scales and _one(lesson.scales, member)
            for entry in np.flatnonzero(plan.member == member).tolist():
                signals.check()
                step = rows.narrow(0, int(plan.first[entry]), int(plan.count[entry]))
                batches = [
                    functools.partial(self._share, batch, len(step)) for batch in step.split(self.local.batch_size)
                ]
                losses[entry], taken[entry] = learner.step(
                    batches, scales, (lesson.proximal, start) if lesson.proximal else None
                )
            for name, tensor in learner.weights().items():
                trained[name][member] = tensor
        self.module.zero_grad()
        return Outcome(trained, losses.cpu().numpy() * plan.count, taken)

    def _share(self, rows: Tensor, total: int) -> Tensor:
        """A batch's share of the mean loss over a step's `total` samples."""
        x, y = self.loader.fetch(rows)
        return self.task.loss(self._learner.module(x), y, self.local.label_smoothing).float().sum() / total


def _one(scales: Scales, member: int) -> Scales:
    return Scales(scales.value[member : member + 1], scales.clean_steps[member : member + 1], scales.dynamic)
