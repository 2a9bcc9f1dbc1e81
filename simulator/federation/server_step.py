"""The server's state, and applying an update to it."""

from typing import Any

import torch

from simulator.components.server import Server
from simulator.engine.weights import Layout, Weights, plus
from simulator.errors import require

State = dict[str, Any]
"""The server's state: tensors and plain values in nested dictionaries and lists, equal on all ranks.
`model` holds the global weights."""

FROZEN = "frozen weights"
"""Where the state has the frozen parameters that the server has changed."""


def server_step(server: Server, layout: Layout, state: State, update: Weights, key: str) -> State:
    """For the weights under `key` that are in `update`. Parameters go through the server's optimiser; buffers don't."""
    model, own = state[key], "server" if key == "model" else f"server of {key}"
    held = {name: model[name] for name in (*layout.parameters, *layout.frozen) if name in model}
    parameters = {name: weight for name, weight in held.items() if name in update}
    before = state[own] if own in state else server.init(held)
    change, kept = server.step({name: update[name] for name in parameters}, before, parameters)
    return {**state, key: plus(model, update | change), own: kept}


def with_frozen_moved(module: torch.nn.Module, state: State, changes: Weights) -> State:
    frozen = {name: p.detach() for name, p in module.named_parameters() if not p.requires_grad}
    for name, change in changes.items():
        fits = name in frozen and frozen[name].shape == change.shape
        require(fits, "fed.add_to_frozen: name", name, f"a frozen parameter of shape {tuple(change.shape)}")
    kept = state.get(FROZEN, {})
    moved = {name: kept.get(name, frozen[name]).float() + change for name, change in changes.items()}
    return {**state, FROZEN: kept | moved}


@torch.no_grad()
def load_frozen(module: torch.nn.Module, state: State, before: State) -> None:
    """Give the module the frozen parameters that have changed since the state `before`."""
    for name, value in state.get(FROZEN, {}).items():
        if value is not before.get(FROZEN, {}).get(name):
            module.get_parameter(name).copy_(value)
