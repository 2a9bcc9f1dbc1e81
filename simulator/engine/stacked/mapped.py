"""The general route: the user's own `forward` under vmap, with the rules of layers.py, and then autograd."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from simulator.engine.batches import Batch
from simulator.engine.chunks import MaskedMeasure
from simulator.engine.fusion import Fusion
from simulator.engine.gradients import Gradients
from simulator.engine.options import FitOptions
from simulator.engine.stacked.axis import ClientAxis
from simulator.engine.stacked.layers import StackedLayers
from simulator.engine.weights import Layout, Weights
from simulator.runtime.drivers import autocast

T = TypeVar("T")


class MappedModule:
    def __init__(self, module: nn.Module, layout: Layout, device: torch.device, dtype: torch.dtype | None) -> None:
        self._module, self._layout, self._dtype = module, layout, dtype
        self.randomness = "different"
        """Whether the clients' random layers draw alike, in vmap's words."""
        self.fuses = False
        """Whether a convolution and its pooling go to the compiled kernel."""
        self._tap = torch.zeros((), device=device, requires_grad=True)

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, padded: bool, gradients: Gradients
    ) -> Tensor:
        """Add the gradient of sum(shares * losses) to `gradients`, and return the losses [K, B].

        Buffers in `weights` change in place.
        """
        leaves = {name: weights[name].detach().requires_grad_() for name in options.only or self._layout.parameters}
        with autocast(shares.device, self._dtype), _attention_with_gradients(shares.device):
            real = shares.sign() if padded else None
            losses, layers, replaced = self.forward(weights, leaves, batch, options, real, self.randomness)

        targets: list[Any] = [*leaves.values(), *(edge for _, _, edge in layers.linear_calls)]
        found = torch.autograd.grad((losses * shares).sum(), targets, allow_unused=True)
        for name, gradient in zip(leaves, found, strict=False):
            if gradient is not None:
                gradients[name].dense.append(gradient)
        for (name, inputs, _), gradient in zip(layers.linear_calls, found[len(leaves) :], strict=True):
            if gradient is not None:
                # A layer's input can be another weight, which may change before the step forms this product.
                shared = any(inputs.untyped_storage() is w.untyped_storage() for w in weights.values())
                gradients[name].add_product(gradient.mT, inputs.clone() if shared else inputs)
        for name, value in replaced.items():
            weights[name].copy_(value.detach())
        return losses.detach()

    def losses(self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, padded: bool) -> Tensor:
        """A `Forward`."""
        with autocast(shares.device, self._dtype), _attention_with_gradients(shares.device):
            return self.forward(weights, {}, batch, options, shares.sign() if padded else None, self.randomness)[0]

    def forward(
        self, weights: Weights, leaves: Weights, batch: Batch, options: FitOptions, real: Tensor | None, randomness: str
    ) -> tuple[Tensor, StackedLayers, Weights]:
        """The losses [K, B], what the layers have recorded for the `leaves`, and the buffers that were replaced."""
        layout, own = self._layout, self._layout.held()
        with ClientAxis(len(batch.y), randomness) as axis:
            mapped = {name: axis.hide(leaves.get(name, tensor)) for name, tensor in weights.items()}
            layout.put(mapped)
            try:
                with StackedLayers(axis, {id(mapped[name]): name for name in leaves}, real, self._tap) as layers:
                    losses = self._call(axis, options.losses, self._module, batch.map(axis.hide))
                after = layout.held()
            finally:
                layout.put(own)
            replaced = {name: axis.show(after[name]) for name in layout.buffers if after[name] is not mapped[name]}
            return axis.show(losses), layers, replaced

    @torch.no_grad()
    def measure(
        self, measure: MaskedMeasure, shared: Weights, own: Weights, tensors: tuple[Tensor, ...], padded: bool
    ) -> dict[str, Tensor]:
        """Each client's measure [K, ...] of its features, targets and mask in `tensors`, in evaluation mode.

        `own` weights lead with a client axis. A layer whose weights are `shared` takes all samples as one batch.
        """
        layout, held = self._layout, self._layout.held()
        with ClientAxis(len(tensors[0]), "error") as axis:
            mapped = {name: axis.hide(tensor) for name, tensor in own.items()}
            layout.put(shared | mapped)
            try:
                names = {id(tensor): name for name, tensor in mapped.items()}
                with StackedLayers(axis, names, tensors[2] if padded else None, None):
                    values = self._call(axis, measure, self._module.eval(), *map(axis.hide, tensors))
            finally:
                layout.put(held)
            return {name: axis.show(value) for name, value in values.items()}

    def _call(self, axis: ClientAxis, function: Callable[..., T], *arguments: Any) -> T:
        return Fusion(axis).run(function, *arguments) if self.fuses else function(*arguments)


def _attention_with_gradients(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A mapped tensor seems to need no gradient, so an accelerator's fused attention would keep too little for one."""
    return contextlib.nullcontext() if device.type == "cpu" else sdpa_kernel(SDPBackend.MATH)
