"""One client's passes on the module itself, under ordinary autograd. Every record is made from these."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from simulator.engine.batches.batch import Batch
from simulator.engine.step.gradients import Gradients
from simulator.engine.step.hook import FEATURES
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Layout, Weights
from simulator.record.graph import memory_of
from simulator.torch_internals import without_function_modes


class EagerPasses:
    """Its parameters are pointed at each client's memory in turn, so their hooks and aliases keep working."""

    stacks = False

    def __init__(self, module: nn.Module, layout: Layout, casting: Callable[[], AbstractContextManager[Any]]) -> None:
        """A forward pass runs in the block that `casting` gives."""
        self.module, self.layout, self._casting = module, layout, casting

    @contextlib.contextmanager
    def on(self, weights: Weights) -> Iterator[None]:
        """In this block the module has one client's weights, to which any change that it makes to them goes."""
        layout, held = self.layout, self.layout.held()
        with without_function_modes():  # A recorder need not look at any of this.
            own = {name: (held[name].data, held[name].grad) for name in layout.parameters}
            for name in layout.parameters:
                held[name].data, held[name].grad = weights[name].to(held[name].dtype), None
            layout.put({name: weights[name] for name in layout.buffers})
            given = {name: memory_of(tensor) for name, tensor in layout.held().items()}
        try:
            yield
        finally:
            with without_function_modes():
                for name, tensor in layout.held().items():
                    if memory_of(tensor) != given[name]:
                        weights[name].copy_(tensor.detach())
                for name, (data, gradient) in own.items():
                    held[name].data, held[name].grad = data, gradient
                layout.put(held)

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str], into: Gradients
    ) -> Tensor:
        """`Passes.backward`, for a stack of one client."""
        batch = batch.map(operator.itemgetter(0))
        with self.on({name: stack[0] for name, stack in weights.items()}), torch.enable_grad():
            leaves = self.layout.held() | ({FEATURES: batch.x.detach().requires_grad_()} if FEATURES in names else {})
            with self._casting():
                x = leaves[FEATURES].clone() if FEATURES in names else batch.x
                losses = options.losses(self.module, replace(batch, x=x))
            # Given edges in place of tensors, torch lets a recorder see what Python does in the backward pass.
            edges = [get_gradient_edge(leaves[name]) for name in names]
            torch.autograd.backward([get_gradient_edge((losses * shares[0]).sum())], inputs=edges)
            for name in names:
                if (gradient := leaves[name].grad) is not None:
                    into[name].dense.append(gradient.to_dense().to(weights.get(name, gradient).dtype)[None])
        return losses.detach()
