"""The reference trainer: one client after another, on the module itself, with a torch optimiser."""

import functools
import operator

import numpy as np
import torch
from torch import Tensor

from simulator.engine.batches.batch import Batches
from simulator.engine.batches.plan import Plan
from simulator.engine.step.hook import Draws, LocalStep, StepBatch
from simulator.engine.step.learner import Learner
from simulator.engine.step.options import FitOptions
from simulator.engine.step.passes import EagerPasses
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.randomness import seed_globals
from simulator.runtime import signals
from simulator.runtime.transfers import to_device


class SerialTrainer(Trainer):
    @functools.cached_property
    def _learners(self) -> dict[tuple[str, ...], Learner]:
        """By the parameters that they train."""
        return {}

    def fit(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        device, names = self.loader.device, tuple(options.only or self.layout.parameters)
        if names not in self._learners:
            self._learners[names] = Learner(self.module, names, self.local, self.precision, device)
        learner, batch_size = self._learners[names], self.local.batch_size
        starts, anchors = (self.layout.expanded(w, len(plan.seeds)) for w in (weights, options.anchor or weights))
        trained = {name: start.new_empty(start.shape) for name, start in starts.items()}
        batches, *others = self.step_batches(plan, options.views)
        losses, taken = torch.zeros(len(plan.step), device=device), np.ones(len(plan.step), bool)
        for member, seed in enumerate(plan.seeds.tolist()):
            seed_globals(seed, device)
            moments = _own(options.moments or {}, member)
            learner.begin(_own(starts, member), float(options.lr), moments)
            own = options.of_member(member)
            proximal = (float(options.proximal), _own(anchors, member)) if options.proximal else None
            correction = _own(options.correction or {}, member)
            for entry in np.flatnonzero(plan.member == member).tolist():
                signals.check()
                count = int(plan.count[entry])
                columns = [slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]
                shares, hook = [], None
                if options.gradient:
                    hook = functools.partial(_hooked, learner, own, plan, [batches, *others], entry, columns)
                else:
                    share = functools.partial(_share, learner, own, batches, entry)
                    shares = [functools.partial(share, c) for c in columns]
                losses[entry], taken[entry] = learner.step(shares, own.scales, proximal, bool, correction, hook)
            for name, tensor in learner.weights().items():
                trained[name][member] = tensor
            for key, tensor in learner.moments().items() if moments else ():
                moments[key].copy_(tensor)
        self.module.zero_grad()
        self.route.news.steps["serial"] += len(plan.step)
        return FitResult(trained, losses[:, None], plan.totals[:, None], to_device(taken, device))


def _share(learner: Learner, options: FitOptions, batches: Batches, entry: int, columns: slice) -> Tensor:
    """A batch's share of the mean loss over a step's samples."""
    batch = options.with_extras(batches.batch(slice(entry, entry + 1), columns))
    losses = options.losses(learner.module, batch.map(operator.itemgetter(0)))
    return (losses.float() * batches.shares[entry, columns]).sum()


def _hooked(
    learner: Learner, options: FitOptions, plan: Plan, batches: list[Batches], entry: int, columns: list[slice]
) -> tuple[Tensor, Weights]:
    """A step's mean loss, and what its gradient hook returns."""
    entries, count = slice(entry, entry + 1), int(plan.count[entry])
    weights = {name: tensor[None] for name, tensor in learner.live_weights().items()}
    shares, wholes = batches[0].shares[entries, :count], [each.batch(entries, slice(count)) for each in batches]
    device, losses, parts = shares.device, torch.zeros_like(shares), []
    for part in columns:
        first, *others = (whole.map(operator.itemgetter((slice(None), part))) for whole in wholes)
        parts.append(StepBatch(first, shares[:, part], losses[:, part], tuple(others)))
    eager = EagerPasses(learner.module, learner.layout, learner.casting)
    trained = options.only or learner.layout.parameters
    gradients = LocalStep(eager, options, weights, trained, parts, Draws(plan.step_seeds(entries), device)).run()
    return (losses * shares).sum(), {name: gradient.tensor()[0] for name, gradient in gradients.items()}


def _own(stacks: dict[str, Tensor], member: int) -> dict[str, Tensor]:
    return {name: stack[member] for name, stack in stacks.items()}
