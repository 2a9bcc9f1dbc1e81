"""One client's gradients from the module itself, for a model that can't be stacked or gains nothing by it."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from simulator.engine.batches import Batch
from simulator.engine.gradients import Gradients
from simulator.engine.local_step import Passes
from simulator.engine.options import FitOptions
from simulator.engine.weights import Layout, Weights


class BareModule:
    """Its parameters are pointed at each client's memory in turn, so their hooks and aliases keep working."""

    def __init__(self, module: nn.Module, layout: Layout, casting: Callable[[], AbstractContextManager[Any]]) -> None:
        """A forward pass runs in the block that `casting` gives."""
        self._module, self._layout, self._casting = module, layout, casting
        self.passes = Passes(self.backward, self.losses, layout.buffers)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """After this block the module has its own memory and gradients again."""
        held = self._layout.held()
        own = {name: tensor.detach() for name, tensor in held.items()}
        gradients = {name: held[name].grad for name in self._layout.parameters}
        for name in gradients:
            held[name].grad = None
        try:
            yield
        finally:
            self._point_at(own)
            for name, gradient in gradients.items():
                held[name].grad = gradient

    def losses(self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, padded: bool) -> Tensor:
        """A `Forward` for a stack of one client."""
        return self._losses({name: stack[0] for name, stack in weights.items()}, batch, options)

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, padded: bool, gradients: Gradients
    ) -> Tensor:
        """A `Backward` for a stack of one client."""
        layout, own = self._layout, {name: stack[0] for name, stack in weights.items()}
        losses = self._losses(own, batch, options)
        held = layout.held()
        trained = {name: held[name] for name in options.only or layout.parameters}
        (losses * shares[0]).sum().backward(inputs=list(trained.values()))
        for name, parameter in trained.items():
            if parameter.grad is not None:
                gradients[name].dense.append(parameter.grad.to_dense().to(weights[name].dtype)[None])
                parameter.grad = None
        for name in layout.buffers:
            if held[name] is not own[name]:
                own[name].copy_(held[name].detach())
        return losses.detach()

    def _losses(self, weights: Weights, batch: Batch, options: FitOptions) -> Tensor:
        self._point_at(weights)
        with self._casting():
            return options.losses(self._module, batch.map(operator.itemgetter(0)))

    def _point_at(self, weights: Weights) -> None:
        held = self._layout.held()
        for name in self._layout.parameters:
            held[name].data = weights[name].to(held[name].dtype)
        self._layout.put({name: weights[name] for name in self._layout.buffers})
