"""Checking what an algorithm gives to `pack.fit`, and putting it on the device."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from simulator.engine.batches import Extras
from simulator.engine.local_step import LocalStep
from simulator.engine.options import FitOptions, GradientHook
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, nearest, require
from simulator.models.tying import owners
from simulator.runtime.transfers import to_device
from simulator.torch_internals import tree_leaves, tree_map

BATCHES = "1, or more with gradient= and without poisson="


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
