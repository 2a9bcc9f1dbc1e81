"""Copies between the host and a device that don't make the host wait, so that it can queue the next pack's work."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.runtime.platforms import platform_of
from simulator.torch_internals import tree_leaves, tree_map

# The host waits early rather than let queued callbacks hold more memory than this.
HELD_BYTES = 2**30


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    return platform_of(device).upload(tensor, device) if tensor.is_cpu else tensor


def index_of(places: np.ndarray, device: torch.device) -> slice | Tensor:
    """What selects these places of a tensor on the device: a slice if they are consecutive, since that is free."""
    if places[-1] - places[0] == len(places) - 1 and (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return to_device(places, device)


def take(stack: Tensor, index: slice | Tensor) -> Tensor:
    """`stack[index]`, in less time."""
    return stack[index] if isinstance(index, slice) else stack.index_select(0, index)


def put(stack: Tensor, index: slice | Tensor, values: Tensor) -> None:
    """`stack[index] = values`, by operators that every device has for floats."""
    stack[index].copy_(values) if isinstance(index, slice) else stack.index_copy_(0, index, values)


class Readback:
    """Values that the host needs of a device. They are fetched together, at the cost of one wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._platform = device, platform_of(device)
        self.is_immediate = not self._platform.is_asynchronous
        self._queued: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._held = 0

    def later(self, callback: Callable[..., object], *values: Any, holding: int = 0) -> None:
        """Call `callback` with host copies of tensors, or of dictionaries of them, as they are now.

        Callbacks run in order, by the next `wait`; on the CPU at once, and with the very tensors.
        `holding` is the bytes that the callback keeps alive on the device.
        """
        if self.is_immediate:
            callback(*values)
            return
        self._queued.append((callback, tree_map(self._platform.download, values)))
        self._held += holding + sum(tensor.nbytes for tensor in tree_leaves(values))
        if self._held > HELD_BYTES:
            self.wait()

    def wait(self) -> None:
        queued, self._queued, self._held = self._queued, [], 0
        if queued:
            self._platform.synchronize(self._device)
        for callback, values in queued:
            callback(*values)
