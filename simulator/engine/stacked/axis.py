"""`torch.vmap` over the clients of a pack, opened up so that a layer can be computed on the whole stack instead.

It uses torch's private functorch calls, since the public `torch.vmap` gives no way into a mapped
tensor short of an `autograd.Function`, which costs more than a small model's whole step.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._C import _functorch

# An operator without a batching rule is looped over the clients. That is right, if slow, so it needs no warning.
_functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]


class ClientAxis:
    """Inside this block, a mapped tensor looks like one client's and stands for all K of them."""

    def __init__(self, clients: int, randomness: str) -> None:
        self.clients, self._randomness = clients, randomness

    def __enter__(self) -> "ClientAxis":
        self._level = _functorch._vmap_increment_nesting(self.clients, self._randomness)
        return self

    def __exit__(self, *_: object) -> None:
        _functorch._vmap_decrement_nesting()

    def hide(self, stack: Tensor, axis: int = 0) -> Tensor:
        """The mapped tensor for a stack whose `axis` runs over the clients."""
        return _functorch._add_batch_dim(stack, axis, self._level)

    def show(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """A view with the clients on `axis`. A tensor that they share is expanded."""
        return _functorch._remove_batch_dim(tensor, self._level, self.clients, axis)

    def is_innermost(self) -> bool:
        return _functorch.maybe_current_level() == self._level

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """For a block that has only whole stacks. An `autograd.Function` in it is spared vmap's costly handling."""
        layer = _functorch.pop_dynamic_layer_stack()
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            _functorch.push_dynamic_layer_stack(layer)


def is_mapped(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _functorch.is_batchedtensor(value)
