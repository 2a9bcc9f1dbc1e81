"""A module's weights as a plain dictionary.

There are three kinds of tensor. Trainable parameters and buffers are the weights, with one name for a tied tensor.
Frozen parameters stay in the module, and are never stacked or sent.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.runtime.sums import Rows
from simulator.runtime.transfers import to_device
from simulator.torch_internals import buffer_table, parameter_table, relist_weights

Weights = dict[str, Tensor]


class Layout:
    """The names and shapes of a module's weights, and every place where the module refers to each."""

    def __init__(self, module: nn.Module, names: Collection[str] | None = None) -> None:
        """`names` are the parameters that count as weights; by default, the trainable ones."""
        named = module.named_parameters()
        parameters = {name: p for name, p in named if (p.requires_grad if names is None else name in names)}
        tensors: Weights = {**parameters, **dict(module.named_buffers())}
        self.parameters = list(parameters)
        self.buffers = [name for name in tensors if name not in parameters]
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.frozen = {
            name: getattr(getattr(p, "quant_state", None), "shape", p.shape)
            for name, p in module.named_parameters()
            if name not in parameters
        }
        """The shapes of the other parameters, as they are before any quantising. An update may be for those too."""
        self.sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
        self._places: dict[str, list[tuple[dict[str, Any], str]]] = {name: [] for name in tensors}
        known = {id(tensor): name for name, tensor in tensors.items()}
        for layer in module.modules():
            for table in (parameter_table(layer), buffer_table(layer)):
                for key, tensor in table.items():
                    if id(tensor) in known:
                        self._places[known[id(tensor)]].append((table, key))
        self._recurrent: list[Any] = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]

    def resize(self, name: str, rows: int) -> None:
        """For a trainer that gives the module a table of another length."""
        self.sizes[name] = self.sizes[name] // self.shapes[name][0] * rows
        self.shapes[name] = torch.Size([rows, *self.shapes[name][1:]])

    def held(self) -> Weights:
        """The very tensors that the module holds now."""
        return {name: places[0][0][places[0][1]] for name, places in self._places.items()}

    def put(self, tensors: Weights) -> None:
        """Make the module hold these very tensors."""
        for name, tensor in tensors.items():
            for table, key in self._places[name]:
                table[key] = tensor
        for layer in self._recurrent:
            relist_weights(layer)

    @contextlib.contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        """In this block the module has other weights. Its buffers are copies, which it may change."""
        own, buffers = self.held(), set(self.buffers)
        self.put({name: w.detach().to(own[name].dtype, copy=name in buffers) for name, w in weights.items()})
        try:
            yield
        finally:
            self.put(own)

    def copy(self) -> Weights:
        return {name: tensor.detach().clone() for name, tensor in self.held().items()}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        held = self.held()
        for name in self.parameters:
            held[name].copy_(weights[name])
        self.load_buffers(weights)

    def load_buffers(self, weights: Weights) -> None:
        # A module may have replaced a buffer with a tensor that it shares, or that has a graph.
        held = self.held()
        self.put({name: weights[name].to(held[name].dtype, copy=True) for name in self.buffers})

    def expanded(self, weights: Weights, clients: int) -> Weights:
        """Views with a client axis, of weights that may or may not have one."""
        return {name: weights[name].expand(clients, *shape) for name, shape in self.shapes.items()}

    def stacked(self, weights: Weights, clients: int) -> Weights:
        """New tensors with a client axis."""
        expanded = self.expanded(weights, clients)
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in expanded.items()}

    def difference(self, trained: Weights, start: Weights) -> Weights:
        """The update from `start` to `trained`, in floating point. It reuses the memory of `trained`.

        `Rows` are a change already.
        """
        buffers = set(self.buffers)
        return {
            name: buffer_change(w, start[name])
            if name in buffers
            else w
            if isinstance(w, Rows)
            else w.sub_(start[name])
            for name, w in trained.items()
        }

    def zeros(self, device: torch.device) -> Weights:
        """For the parameters."""
        return {name: torch.zeros(self.shapes[name], device=device) for name in self.parameters}

    def names_in(self, layers: Iterable[nn.Module]) -> list[str]:
        """The weights that belong to some of the module's layers."""
        inside = {id(tensor) for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
        return [name for name, tensor in self.held().items() if id(tensor) in inside]


def holding(module: nn.Module, weights: Weights) -> contextlib.AbstractContextManager[None]:
    """In this block the module computes with other weights."""
    return Layout(module, weights).holding(weights)


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Move the module. Its own `to` would untie shared buffers, and parameters that it can't move in place."""
    layout = Layout(module, dict(module.named_parameters()))
    module.to(device)
    layout.put(layout.held())
    return module


def each(values: Tensor, like: Tensor) -> Tensor:
    """One value for each client [K], shaped to broadcast against a stack."""
    return values.view(-1, *[1] * (like.dim() - 1))


def add_scaled(stack: Tensor, term: Tensor, factor: float | Tensor) -> Tensor:
    """stack += factor * term, where the factor is one number or each client's [K]."""
    return stack.addcmul_(term, each(factor, stack)) if isinstance(factor, Tensor) else stack.add_(term, alpha=factor)


def times(stacks: Mapping[str, Tensor], factors: np.ndarray | Tensor) -> Weights:
    """Each client's tensors [K, ...] times its factor [K]."""
    if not stacks:
        return {}
    values = to_device(torch.as_tensor(factors).float(), next(iter(stacks.values())).device)
    return {name: stack * each(values, stack) for name, stack in stacks.items()}


def norms(stacks: Mapping[str, Tensor]) -> Tensor:
    """The Euclidean norm [K] of each client's tensors [K, ...], taken as one vector."""
    return torch.stack([stack.reshape(len(stack), -1).norm(dim=1) for stack in stacks.values()]).norm(dim=0)


def plus(weights: Weights, update: Weights) -> Weights:
    """`weights` moved by `update`, in their own types. Those that it lacks stay as they are."""
    return weights | {name: moved(weights[name], change) for name, change in update.items()}


def minus(weights: Weights, start: Weights) -> Weights:
    """The update from `start` to `weights`, in floating point. Infinities that both hold, as a mask does, give 0."""
    return {name: buffer_change(w, start[name]) for name, w in weights.items()}


def buffer_change(after: Tensor, before: Tensor) -> Tensor:
    change = after - before if after.is_floating_point() else after.long() - before.long()
    # A constant mask may hold infinities.
    return torch.where(after == before, 0, change).float()


def moved(weight: Tensor, change: Tensor) -> Tensor:
    """`weight + change` in the weight's dtype; counters are rounded."""
    return (weight + (change if weight.is_floating_point() else change.round().long())).to(weight.dtype)
