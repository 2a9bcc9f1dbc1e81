"""A model that is cut between a client and a server: what crosses the cut, and who does how much of the arithmetic."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from simulator.data.tensors import Tensors, cloned, count_of, tensors_of
from simulator.engine.counting.cost import Counter, tensors_in
from simulator.record.graph import memory_of
from simulator.torch_internals import tree_leaves


class Crossing(NamedTuple):
    """Of one sample."""

    values: int
    up: int
    """The bytes of those values."""
    down: int
    """The bytes of their gradients, where the client needs them."""
    share: float
    """Of a training step's multiplications, those before the cut."""


def crossing(module: nn.Module, x: Tensors, layer: str) -> Crossing:
    """Whatever comes from the samples `x` before `layer` first returns, and is used after that, crosses."""
    flow = _Flow(x := cloned(x))
    with torch.enable_grad(), module.get_submodule(layer).register_forward_hook(flow.cut), flow:
        outputs = tensors_in(tree_leaves(module.eval()(x)))
    flow.use(outputs)
    values = up = down = 0
    for views in flow.crossed.values():
        tensor = next(iter(views.values()))
        count = min(sum(view.numel() for view in views.values()), tensor.untyped_storage().nbytes() // tensor.itemsize)
        values, up = values + count, up + count * tensor.itemsize
        down += count * tensor.itemsize * any(view.requires_grad for view in views.values())
    crossed = [view for views in flow.crossed.values() for view in views.values()]
    lower, whole = flow.products_before + _backward(module, crossed), flow.products + _backward(module, outputs)
    return Crossing(values // count_of(x), up // count_of(x), down // count_of(x), lower / whole if whole else 1.0)


def _backward(module: nn.Module, ends: list[Tensor]) -> int:
    with torch.enable_grad(), Counter() as counter:
        if sums := [end.sum() for end in ends if end.requires_grad]:
            trained = [p for p in module.parameters() if p.requires_grad]
            torch.autograd.grad(sums, trained, retain_graph=True, allow_unused=True)
    return counter.products


class _Flow(Counter):
    """A tensor is known by its storage, so taking a view of it is no use of it."""

    def __init__(self, x: Tensors) -> None:
        super().__init__()
        self.crossed: dict[int, dict[Hashable, Tensor]] = {}
        self.products_before, self._is_cut = 0, False
        self._early = {memory_of(tensor)[0]: tensor for tensor in tensors_of(x)}

    def cut(self, *_: object) -> None:
        if not self._is_cut:
            self.products_before, self._is_cut = self.products, True

    def use(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (memory := memory_of(tensor))[0] in self._early:
                self.crossed.setdefault(memory[0], {})[memory] = tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_dispatch__(operator, types, args, kwargs), operator.overloadpacket.__name__
        if operator.is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        given = tensors_in([*args, *(kwargs or {}).values()])
        if self._is_cut:
            self.use(given)
        elif any(memory_of(tensor)[0] in self._early for tensor in given):
            self._early |= {memory_of(tensor)[0]: tensor for tensor in tensors_in([result])}
        return result
