"""The fastest route, for a model that is a plain chain of dense layers: its passes are written out, with no autograd.

Such a model's step is so small that calling its `forward` and building a graph would cost more than the arithmetic.
The chain is found by watching `forward` once for each pack. Anything else in it leaves the model to the mapped route.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from simulator.engine.gradients import Gradients
from simulator.engine.weights import Layout, Weights
from simulator.models.building import attributes

Backward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Dense:
    weight: str
    bias: str | None


def _relu(x: Tensor) -> tuple[Tensor, Backward]:
    y = x.relu()
    return y, lambda gradient: torch.ops.aten.threshold_backward.default(gradient, y, 0)


def _tanh(x: Tensor) -> tuple[Tensor, Backward]:
    y = x.tanh()
    return y, lambda gradient: gradient * (1 - y * y)


def _sigmoid(x: Tensor) -> tuple[Tensor, Backward]:
    y = x.sigmoid()
    return y, lambda gradient: gradient * y * (1 - y)


_ACTIVATIONS: dict[Any, Any] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, Tensor.relu_), _relu),
    **dict.fromkeys((torch.tanh, Tensor.tanh, Tensor.tanh_), _tanh),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid, Tensor.sigmoid_), _sigmoid),
}
ACTIVATION_NAMES: dict[object, str] = {_relu: "relu", _tanh: "tanh", _sigmoid: "sigmoid"}
_RESHAPES = (torch.flatten, torch.reshape, Tensor.flatten, Tensor.reshape, Tensor.view, Tensor.contiguous, Tensor.float)
_QUESTIONS = (Tensor.size, Tensor.dim, Tensor.__len__, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim")))

Link = Dense | Callable[[Tensor], tuple[Tensor, Backward]]


@dataclass(frozen=True)
class Chain:
    links: list[Link]

    @classmethod
    def find(cls, module: nn.Module, layout: Layout, x: Tensor) -> "Chain | None":
        """The chain that the module's `forward` runs on one client's batch, if that is all it does."""
        held, before = layout.held(), attributes(module)
        watcher = _Watcher(x, {id(held[name]): name for name in layout.parameters})
        try:
            with watcher:
                output = module(x)
        except _NotAChain:
            return None
        # A `forward` that counts or remembers something must really be called at every step.
        return cls(watcher.links) if output is watcher.current and attributes(module) == before else None

    def forward(
        self, weights: Weights, x: Tensor, gradients: Gradients, dtype: torch.dtype | None
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The output [K, B, C], and a function that takes its gradient and adds the weights' to `gradients`.

        With a `dtype`, the passes are computed in that, as under autocast.
        """
        x = x.reshape(*x.shape[:2], -1)
        if dtype is not None:
            x, weights = x.to(dtype), {name: w.to(dtype) for name, w in weights.items()}
        tape: list[Any] = []
        for link in self.links:
            if isinstance(link, Dense):
                tape.append((link, x))
                x = torch.bmm(x, weights[link.weight].mT)
                if link.bias is not None:
                    x += weights[link.bias].unsqueeze(1)
            else:
                x, back = link(x)
                tape += [back] if tape else []  # Nothing before the first dense layer needs a gradient.

        def backward(gradient: Tensor) -> None:
            gradient = gradient.to(x.dtype)
            while tape:
                if callable(entry := tape.pop()):
                    gradient = entry(gradient)
                    continue
                dense, inputs = entry
                gradients[dense.weight].add_product(gradient.mT, inputs)
                if dense.bias is not None:
                    gradients[dense.bias].dense.append(gradient.sum(1).float())
                if tape:
                    gradient = torch.bmm(gradient, weights[dense.weight])

        return x.float(), backward


class _NotAChain(BaseException):
    """Passes through any `except Exception` of the user's."""


class _Watcher(TorchFunctionMode):
    def __init__(self, x: Tensor, parameters: dict[int, str]) -> None:
        super().__init__()
        self.current, self._parameters = x, parameters
        self.links: list[Link] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS:
            return func(*args, **kwargs)
        x = self.current
        if not args or args[0] is not x or not torch.is_grad_enabled():
            raise _NotAChain
        if func is F.linear and x.dim() == 2 and not kwargs:
            weight, bias = args[1], args[2] if len(args) > 2 else None
            if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
                raise _NotAChain
            self.links.append(Dense(self._name(weight), None if bias is None else self._name(bias)))
        elif func in _ACTIVATIONS and "out" not in kwargs:
            self.links.append(_ACTIVATIONS[func])
        elif func not in _RESHAPES:
            raise _NotAChain
        self.current = func(*args, **kwargs)
        if self.current.shape[:1] != x.shape[:1] or self.current.dtype != torch.float32:
            raise _NotAChain
        return self.current

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._parameters:
            raise _NotAChain
        return self._parameters[id(tensor)]
