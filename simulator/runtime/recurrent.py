"""Recurrent layers in float32 during mixed precision, where a platform would not run them in the type asked for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from simulator.runtime.platforms import platform_of
from simulator.torch_internals import tree_map_only


@contextlib.contextmanager
def supported_rnns(module: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """For a forward pass of `module` that is otherwise in `dtype`."""
    with contextlib.ExitStack() as stack:
        if modes := platform_of(device).float32_rnns(dtype):
            layers = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase) and layer.mode in modes]
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(_like_its_weights))
            if layers:
                stack.enter_context(_InFloat32(modes))
        yield


def _like_its_weights(layer: nn.Module, inputs: Any) -> Any:
    """Outside autocast, as under Apex O1, the layer refuses any other input."""
    return _cast(inputs, next(layer.parameters()).dtype)


class _InFloat32(TorchFunctionMode):
    def __init__(self, modes: tuple[str, ...]) -> None:
        super().__init__()
        self._functions = [getattr(torch, mode.lower()) for mode in modes]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._functions:
            return func(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return _cast(func(*_cast(args, torch.float32)), args[0].dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)
