"""What a model costs to train, counted from one forward pass and never timed, so that every rank and run agrees."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from simulator.engine.weights import Layout


@dataclass(frozen=True)
class Cost:
    weights: int
    """Numbers in one client's weights."""
    calls: int
    """Tensor operations in a forward pass."""
    activations: int
    """Numbers that a forward pass produces for one sample."""
    products: int
    """Multiplications in linear and convolutional layers for one sample."""
    is_compiled: bool = False
    """Whether a compiled kernel takes whole steps."""

    @classmethod
    def count(cls, module: nn.Module, x: Tensor, scale: float = 1.0) -> "Cost":
        """Real samples are `scale` times as large as those of `x`."""
        module.train()
        with torch.no_grad(), _Counter() as counter:
            module(x)
        weights = sum(shape.numel() for shape in Layout(module).shapes.values())
        activations, products = (int(n * scale) // len(x) for n in (x.numel() + counter.activations, counter.products))
        return cls(weights, counter.calls, activations, products)

    def seconds(self, steps: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Roughly what one core needs for the arithmetic of each client's `steps` on `batch` samples."""
        if self.is_compiled:
            return (steps * (batch * (self.products / 10 + 100) + 500) + (steps + 4) * self.weights / 4) * 1e-9
        return (steps * batch * (self.products / 10 + self.activations * 2) + (steps + 2) * self.weights / 4) * 1e-9

    @property
    def seconds_a_step(self) -> float:
        """Roughly what Python adds to a step, however many clients take it together."""
        return 0 if self.is_compiled else (300 + 50 * self.calls) * 1e-6


class _Counter(TorchFunctionMode):
    calls = activations = products = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor):
            self.calls += 1
            self.activations += 0 if output._is_view() else output.numel()
            if func in (F.linear, F.conv1d, F.conv2d, F.conv3d) and len(args) > 1:
                self.products += output.numel() * args[1][0].numel()
            if func is torch.lstm:
                self.products += output[..., 0].numel() * sum(weight.numel() for weight in args[2] if weight.dim() == 2)
        return result
