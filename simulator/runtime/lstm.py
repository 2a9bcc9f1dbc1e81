"""LSTM layers in float32 during mixed precision, for a platform that has no other kernel for them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from simulator.runtime.platforms import platform_of


@contextlib.contextmanager
def supported_lstms(module: nn.Module, device: torch.device) -> Iterator[None]:
    """For a forward pass of `module` in mixed precision."""
    with contextlib.ExitStack() as stack:
        if not platform_of(device).has_half_lstm:
            layers = [layer for layer in module.modules() if isinstance(layer, nn.LSTM)]
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(_like_its_weights))
            if layers:
                stack.enter_context(_InFloat32())
        yield


def _like_its_weights(layer: nn.Module, inputs: Any) -> Any:
    """Outside autocast, as under Apex O1, the layer refuses any other input."""
    return _cast(inputs, next(layer.parameters()).dtype)


class _InFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.lstm:
            return func(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return _cast(func(*_cast(args, torch.float32)), args[0].dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)
