"""A fit: checking what the algorithm asks for, the trainer's call, and the losses, loss scales and cost around it."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.engine.batches.batch import Extras
from simulator.engine.batches.plan import Plan, Planner
from simulator.engine.stacked.optimizers import fresh_moments
from simulator.engine.step.hook import LocalStep
from simulator.engine.step.learner import OptimizerState
from simulator.engine.step.loss_scales import SMALLEST, LossScales
from simulator.engine.step.options import FitOptions, GradientHook
from simulator.engine.trainer import Trainer, summed
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, nearest, require
from simulator.federation.members import Members
from simulator.models.tying import owners
from simulator.runtime.transfers import to_device
from simulator.torch_internals import tree_leaves, tree_map

LOSS_SCALE = "loss_scale"
BATCHES = "1, or more with gradient= and without poisson="


class Fitting(Members):
    _draws = 0

    def _plan(self, planner: Planner, epochs: int | None, steps: int | None, poisson: bool, draw: str | None) -> Plan:
        for name, value in (("epochs", epochs), ("steps", steps)):
            require(
                value is None or (isinstance(value, Integral) and value >= 1), f"pack.fit: {name}", value, "1 or more"
            )
        require(None in (epochs, steps), "pack.fit: steps", steps, "given without epochs")
        key = self._key + self._draws if draw is None else randomness.key(self._key, draw)
        lasting = randomness.key(self.resources.seed, f"running batches {draw or self._draws}", self.info.exchanges)
        self._draws += draw is None  # Another fit draws other batches.
        planner = planner.with_epochs(epochs, steps)
        if poisson:
            require(not planner.local.run_on, "local.run_on", "true", "false where samples join steps by chance")
            return planner.poisson_plan(self.cohort, key % 2**64)
        return planner.plan(self.cohort, key % 2**64, max(self.info.number - 1, 0), lasting % 2**64)

    def _planner(self, rows: Sequence[Any] | None, labels: Sequence[Any] | None) -> Planner:
        """For the `rows` and `labels` of a fit."""
        planner, data = self.resources.planner, self.resources.all_data
        if rows is None and labels is None:
            return planner
        chosen = self.rows if rows is None else [torch.as_tensor(own).cpu().numpy() for own in rows]
        require(len(chosen) == len(self.clients), "pack.fit: rows", "[...]", "an array for each of the pack's clients")
        for client, own in zip(self.clients, chosen, strict=True):
            if own.ndim != 1 or (len(own) and own.dtype.kind not in "iu"):
                raise ConfigError(f"pack.fit: rows= takes row numbers, not {own.dtype} of shape {own.shape}")
            if len(others := np.setdiff1d(own, data.rows[data.offsets[client] : data.offsets[client + 1]])):
                raise ConfigError(f"pack.fit: rows= has row {others[0]}, which is not client {data.names[client]}'s")
        given = None if labels is None else [torch.as_tensor(own).cpu().numpy() for own in labels]
        if given is not None:
            fits = data.target is None and [own.shape for own in given] == [own.shape for own in chosen]
            fits = fits and all(np.isin(own, np.arange(len(data.labels))).all() for own in given)
            require(fits, "pack.fit: labels", "[...]", "a class's number for each of each client's rows")
            given = [own.astype(np.int64) for own in given]
        return replace(planner, chosen=[own.astype(np.int64) for own in chosen], labels=given)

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
            self.taken_steps += int(steps.sum())
            self.skipped_steps += int(skipped.sum())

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


def named_weights(trainer: Trainer, only: Collection[str]) -> set[str]:
    """The weights that `only` names. A tied one goes by any of its names, and a frozen one stays as it is."""
    given = {only} if isinstance(only, str) else set(only)
    if given <= trainer.layout.shapes.keys():
        return given
    held = {id(tensor): name for name, tensor in trainer.layout.held().items()}
    tensors = owners(trainer.module) | trainer.layout.held()
    if unknown := sorted(given - tensors.keys(), key=str):
        hint = nearest(str(unknown[0]), tensors, list(tensors)[-8:])
        raise ConfigError(f"pack.fit: only= names {unknown[0]!r}, which is no weight of the model. {hint}")
    return {held[id(tensors[name])] for name in given if id(tensors[name]) in held}


def with_hook(
    options: FitOptions,
    hook: GradientHook | None,
    memory: Weights | None,
    batches: int,
    poisson: bool,
    clients: int,
    device: torch.device,
) -> FitOptions:
    require(batches == 1 or (batches > 1 and hook and not poisson), "pack.fit: batches", batches, BATCHES)
    require(hook or not memory, "pack.fit: memory", "{...}", "given with gradient=")
    for name, tensor in (memory := memory or {}).items():
        if tensor.shape[:1] != (clients,):
            raise ConfigError(f"pack.fit: memory {name!r} has shape {tuple(tensor.shape)} in a pack of {clients}")
        memory[name] = to_device(tensor, device).clone(memory_format=torch.contiguous_format)
    # Only a hook's steps know of a batch that is empty.
    return replace(options, gradient=hook or (LocalStep.gradient if poisson else None), memory=memory)


def with_extras(
    options: FitOptions, extras: Extras | None, client_extras: Extras | None, clients: int, device: torch.device
) -> FitOptions:
    def tensor(value: Any) -> Tensor:
        return to_device(torch.as_tensor(value), device)

    if not extras and not client_extras:
        return options
    shared, own = tree_map(tensor, (extras or {}, client_extras or {}))
    if both := shared.keys() & own.keys():
        raise ValueError(f"{both.pop()!r} is among both extras and client_extras")
    for name, value in own.items():
        if misfits := [t for t in tree_leaves(value) if t.shape[:1] != (clients,)]:
            raise ValueError(f"client_extras {name!r} has shape {tuple(misfits[0].shape)} in a pack of {clients}")
    return replace(options, extras=shared, client_extras=own)
