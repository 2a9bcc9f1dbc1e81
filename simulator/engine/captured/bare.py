"""One client's gradients from the module itself, for a model that can't be stacked or gains nothing by it."""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from simulator.engine.batches import Batch
from simulator.engine.stacked.gradients import Gradients
from simulator.engine.trainer import FitOptions
from simulator.engine.weights import Layout, Weights
from simulator.runtime.drivers import forward_pass


class BareModule:
    """Its parameters are pointed at each lane's memory in turn, so their hooks and aliases keep working."""

    def __init__(self, module: nn.Module, layout: Layout, dtype: torch.dtype | None) -> None:
        self._module, self._layout, self._dtype = module, layout, dtype

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """After this block the module has its own memory again."""
        held = self._layout.held()
        own = {name: tensor.detach() for name, tensor in held.items()}
        self._module.zero_grad()
        try:
            yield
        finally:
            self._point_at(own)

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, padded: bool, gradients: Gradients
    ) -> Tensor:
        """A `Backward` for a stack of one client."""
        layout, own = self._layout, {name: stack[0] for name, stack in weights.items()}
        self._point_at(own)
        with forward_pass(self._module, shares.device, self._dtype):
            losses = options.losses(self._module, batch.map(operator.itemgetter(0)))
        held = layout.held()
        trained = {name: held[name] for name in options.only or layout.parameters}
        (losses * shares[0]).sum().backward(inputs=list(trained.values()))
        for name, parameter in trained.items():
            if parameter.grad is not None:
                gradients[name].dense.append(parameter.grad.to_dense()[None])
                parameter.grad = None
        for name in layout.buffers:
            if held[name] is not own[name]:
                own[name].copy_(held[name].detach())
        return losses.detach()

    def _point_at(self, weights: Weights) -> None:
        held = self._layout.held()
        for name in self._layout.parameters:
            held[name].data = weights[name]
        self._layout.put({name: weights[name] for name in self._layout.buffers})
