"""What a model costs to train, counted from one forward pass and never timed, so that every rank and run agrees."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.data.tensors import Tensors, count_of, tensors_of
from simulator.engine.weights import Layout
from simulator.record.graph import leaves
from simulator.torch_internals import OperatorMode, schema_of


@dataclass(frozen=True)
class Cost:
    weights: int
    """Numbers in one client's weights."""
    calls: int
    """Tensor operations in a forward pass."""
    activations: int
    """Numbers that a forward pass produces for one sample."""
    products: int
    """Multiplications in matrix products, convolutions and attention for one sample."""
    is_compiled: bool = False
    """Whether whole steps run as programs of compiled kernels."""
    constant: frozenset[str] = frozenset()
    """The buffers that a forward pass in training leaves as they are."""

    @classmethod
    def count(cls, module: nn.Module, x: Tensors, scale: float = 1.0) -> "Cost":
        """Real samples are `scale` times as large as those of `x`."""
        module.train()
        before = {name: buffer.clone() for name, buffer in module.named_buffers()}
        with torch.no_grad(), Counter() as counter:
            module(x)
        same = [name for name, buffer in module.named_buffers() if name in before and torch.equal(buffer, before[name])]
        weights = sum(shape.numel() for shape in Layout(module).shapes.values())
        given = sum(tensor.numel() for tensor in tensors_of(x))
        activations, products = (int(n * scale) // count_of(x) for n in (given + counter.activations, counter.products))
        return cls(weights, counter.calls, activations, products, constant=frozenset(same))

    def seconds(self, steps: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Roughly what one core needs for the arithmetic of each client's `steps` on `batch` samples."""
        if self.is_compiled:
            return (steps * (batch * (self.products / 10 + 100) + 500) + (steps + 4) * self.weights / 4) * 1e-9
        return (steps * batch * (self.products / 10 + self.activations * 2) + (steps + 2) * self.weights / 4) * 1e-9

    def outweighs_calls(self, batch: int) -> bool:
        """Whether one client's arithmetic takes a core so long that sharing the calls of a step would gain nothing."""
        return bool(self.seconds(np.ones(1), np.array([batch]))[0] > 2 * self.seconds_a_step)

    @property
    def seconds_a_step(self) -> float:
        """Roughly what Python adds to a step, however many clients take it together."""
        return 0 if self.is_compiled else (300 + 50 * self.calls) * 1e-6


class Counter(OperatorMode):
    """It counts torch's operators, which every layer comes down to, whoever has written it."""

    calls = activations = products = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        output, name = result[0] if isinstance(result, tuple) else result, operator.overloadpacket.__name__
        if isinstance(output, Tensor) and not operator.is_view and name != "_unsafe_view":
            self.calls += 1
            self.activations += 0 if schema_of(operator).is_mutable else output.numel()
        self.products += _PRODUCTS[name](output, *args) if name in _PRODUCTS else 0
        return result


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The dense ones among an operator's arguments or results."""
    return [each for each in leaves(list(values)) if isinstance(each, Tensor) and each.layout == torch.strided]


def _attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(x: Tensor, of_input: Tensor, of_state: Tensor) -> int:
    return x.shape[:-1].numel() * (of_input.numel() + of_state.numel())


_ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]

# By operator, from its first output and its arguments.
_PRODUCTS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["mm", "bmm", "mv"], lambda y, left, _: y.numel() * left.shape[-1]),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], lambda y, _, left, *__: y.numel() * left.shape[-1]),
    "convolution": lambda y, x, weight, *more: (x if more[4] else y).numel() * weight[0].numel(),
    "convolution_backward": lambda _, of_y, x, weight, *more: (
        (x if more[4] else of_y).numel() * weight[0].numel() * sum(more[7][:2])
    ),
    "mkldnn_rnn_layer": lambda _, *given: _recurrence(*given[:3]),
    "mkldnn_rnn_layer_backward": lambda _, *given: 2 * _recurrence(*given[:3]),
    **dict.fromkeys(_ATTENTIONS, lambda _, *given: _attention(*given[:3])),
    **dict.fromkeys([f"{name}_backward" for name in _ATTENTIONS], lambda _, *given: 2 * _attention(*given[1:4])),
}
