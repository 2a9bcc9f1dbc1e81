"""The server's state, and applying an update to it."""

from typing import Any

from simulator.aggregation.server import Server
from simulator.engine.weights import Layout, Weights, moved

State = dict[str, Any]
"""The server's state: tensors and plain values in nested dictionaries and lists, equal on all ranks.
`model` holds the global weights."""


def server_step(server: Server, layout: Layout, state: State, update: Weights) -> State:
    """For the weights in `update`. Parameters go through the server's optimiser; buffers are averaged."""
    parameters = {name: state["model"][name] for name in layout.parameters if name in update}
    change, kept = server.step({name: update[name] for name in parameters}, state["server"], parameters)
    model = state["model"] | {name: moved(state["model"][name], change.get(name, u)) for name, u in update.items()}
    return {**state, "model": model, "server": kept}
