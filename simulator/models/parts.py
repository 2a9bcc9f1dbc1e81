"""Finding and tapping the parts of any module, the user's too: its head, its stem and its BatchNorm layers."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from simulator.data.tensors import Tensors, cloned, count_of, picked
from simulator.errors import ConfigError, nearest
from simulator.models.outputs import first_of
from simulator.models.unpacking import by_size_of
from simulator.torch_internals import AnyBatchNorm


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The module's BatchNorm layers."""
    return [layer for layer in module.modules() if isinstance(layer, AnyBatchNorm)]


def input_of(module: nn.Module, layer: str, x: Tensors) -> tuple[Tensor, Tensor]:
    """What a layer is last given [B, d], and the module's output."""

    def tapped(x: Tensors) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        with module.get_submodule(layer).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1))):
            output = module(x)
        return seen[-1].float(), output

    return by_size.map(tapped, x) if (by_size := by_size_of(module)) else tapped(x)


def output_of(module: nn.Module, layer: str, x: Tensors) -> tuple[Tensor, Tensor]:
    """What a layer first returns, and the module's output."""
    seen: list[Tensor] = []
    # A copy, since the next layer may work in place.
    with module.get_submodule(layer).register_forward_hook(lambda _, inputs, y: seen.append(y.clone())):
        output = module(x)
    return seen[0], output


def find_head(module: nn.Module, x: Tensors, name: str | None, key: str = "algorithm.head") -> str:
    """Check the head that the setting `key` names, or find the last linear layer that `forward` calls.

    A model that has none, and gives an output for each pixel, has its last convolution for a head.
    """
    calls = _calls(module, x)
    if name is None:
        linear = [each for each, _, _ in calls if isinstance(module.get_submodule(each), nn.Linear)]
        if not linear and isinstance(output := first_of(calls[-1][2]), Tensor) and output.dim() == 4:
            linear = [each for each, _, _ in calls if isinstance(module.get_submodule(each), nn.Conv2d)]
        if not linear:
            raise ConfigError(f"{key}: the model calls no nn.Linear, so name its head, as in {key}=fc")
        name = linear[-1]
    _check_called(module, calls, key, name)
    inside = {id(p) for p in module.get_submodule(name).parameters() if p.requires_grad}
    if not inside:
        raise ConfigError(f"{key}={name}: has no trainable parameter")
    if all(id(p) in inside for p in module.parameters() if p.requires_grad):
        raise ConfigError(f"{key}={name}: leaves no trainable body to share; use a deeper model")
    return name


def find_feature_head(module: nn.Module, x: Tensors, name: str | None) -> str:
    """`find_head`, for a method that takes the head's input for each sample's features."""
    head = find_head(module, x, name)
    x = picked(x, [0] * count_of(x)) if by_size_of(module) else x  # Samples of one size make one call.
    _check_called(module, _calls(module, x), "algorithm.head", head, 1)
    rows = next(len(given) for layer, given, _ in reversed(_calls(module, x)) if layer == head)
    if rows != count_of(x):
        raise ConfigError(
            f"algorithm.head={head}: gets {rows} rows for {count_of(x)} samples, so its input is not each sample's "
            "features. Name a layer whose input leads with the batch"
        )
    return head


def find_cut(module: nn.Module, x: Tensors, name: str | None) -> tuple[str, Tensor, Tensor]:
    """Check the layer at which a model is cut. Also returns its output and the module's, for `x`."""
    if name is None:
        raise ConfigError("algorithm.cut: name the layer of this model whose output the clients upload")
    if by_size_of(module):
        raise ConfigError("algorithm.cut: needs a model that takes padded batches, with a `mask` for the padding")
    _check_called(module, _calls(module, x), "algorithm.cut", name, 2)
    with torch.no_grad():
        return name, *output_of(module, name, cloned(x))


def layers_up_to(module: nn.Module, x: Tensors, name: str) -> list[nn.Module]:
    """The layers that have returned when the layer `name` first does, itself included."""
    names = [each for each, _, _ in _calls(module, x)]
    return [module.get_submodule(each) for each in names[: names.index(name) + 1]]


def _calls(module: nn.Module, x: Tensors) -> list[tuple[str, Any, Any]]:
    """The name, first input and output of each layer that `forward` calls, in the order in which they return."""
    calls: list[tuple[str, Any, Any]] = []
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, layer in (each for each in module.named_modules() if not isinstance(each[1], torch.jit.ScriptModule)):
            note = lambda _, inputs, y, name=name: calls.append((name, next(iter(inputs), None), y))  # noqa: E731
            hooks.enter_context(layer.register_forward_hook(note))
        module.eval()(cloned(x))
    return calls


def _check_called(module: nn.Module, calls: list[tuple[str, Any, Any]], key: str, name: str, tapped: int = 0) -> None:
    """If it is `tapped`, the layer's input (1) or output (2) must be one tensor for the batch."""
    layers = [each for each, _ in module.named_modules() if each]
    if name and name not in layers:
        raise ConfigError(f"{key}={name}: the model has no such layer. {nearest(name, layers, layers[-8:])}")
    values = [call[tapped] for call in calls if call[0] == name]
    if not values:
        raise ConfigError(f"{key}={name}: must be a layer that forward calls")
    if tapped and not all(isinstance(value, Tensor) and value.dim() >= 2 for value in values):
        raise ConfigError(f"{key}={name}: must be a layer that forward calls, with one tensor in and one out")
