"""A narrower copy of any module: each hidden layer keeps its first channels, a corner of the whole's weights."""

import contextlib
import copy
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from simulator.data.tensors import Tensors, cloned, map_tensors
from simulator.errors import ConfigError, one_line
from simulator.models.outputs import first_of
from simulator.models.tying import named_aliases
from simulator.torch_internals import AnyNormWithStatistics, hooks_of, with_hooks

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
MIXING_NORMS = nn.GroupNorm, nn.LayerNorm
NORMS = *MIXING_NORMS, AnyNormWithStatistics


def corner(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view of the first entries along each of the last axes."""
    index: tuple[Any, ...] = (..., *map(slice, shape))
    return tensor[index]


def narrowed(module: nn.Module, x: Tensors, width: float, keeps_features: bool) -> nn.Module:
    """A copy on the CPU with ceil(width * channels) in each hidden layer, and weights that mean nothing.

    With `keeps_features`, the input of the last layer keeps its size. It draws from torch's global generator.
    """
    if not 0 < width <= 1:
        raise ConfigError(f"a model's width must be above 0 and at most 1, not {width}")
    whole, x = _randomised(copy.deepcopy(module).cpu().eval()), map_tensors(Tensor.cpu, x)
    sizes = _output_sizes(whole, x)
    names = list(sizes)
    choices = [names[-1:]]
    if keeps_features:  # If the features are a residual sum, all its terms must stay whole.
        choices = [names[-2:], names[-1:] + [name for name in names if sizes[name] == sizes[names[-2:][0]]]]
    reason = "it has no linear or convolutional layer"
    for kept in choices if names else ():
        narrow = copy.deepcopy(whole)
        try:
            _cut(narrow, x, width, kept)
        except Exception as error:
            reason = f"its forward fails on fewer channels ({one_line(error)})"
            continue
        if set(kept) == set(names):
            reason = "it has no hidden layer" + (" but that of the features" if keeps_features else "")
        elif _is_a_corner(narrow, copy.deepcopy(whole), x):
            return with_hooks(narrow, hooks_of(module))
        else:
            reason = "a layer's first inputs are not the first channels of the layer before, as after torch.cat"
    if aliases := named_aliases(module):
        reason += f"; note that {next(iter(aliases))} shares another weight's memory"
    raise ConfigError(f"model: can't be narrowed to a width of {width:g}, since {reason}")


@torch.no_grad()
def _randomised(module: nn.Module) -> nn.Module:
    """With weights that hide no fault, and that don't depend on where training stands."""
    for parameter in (p for p in module.parameters() if p.requires_grad):
        parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 1)
    for layer in module.modules():
        if isinstance(layer, AnyNormWithStatistics):
            layer.reset_running_stats()
    return module


@torch.no_grad()
def _output_sizes(module: nn.Module, x: Tensors) -> dict[str, int]:
    """Of the linear and convolutional layers, in the order in which `forward` calls them."""
    sizes: dict[str, int] = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in module.named_modules():
            if isinstance(layer, (nn.Linear, *CONVOLUTIONS)):
                note = lambda layer, _, name=name: sizes.update({name: len(layer.weight)})  # noqa: E731
                hooks.enter_context(layer.register_forward_pre_hook(note))
        module(cloned(x))
    return sizes


@torch.no_grad()
def _cut(module: nn.Module, x: Tensors, width: float, kept: Collection[str]) -> None:
    """In one forward pass, fit each layer to the input that reaches it."""
    waiting = {layer: name for name, layer in module.named_modules()}

    def fit(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if (name := waiting.pop(layer, None)) is None:
            return
        given = inputs[0].shape[-1 if isinstance(layer, nn.Linear | nn.LayerNorm) else 1]
        shape: tuple[int, ...] = (given,)
        if isinstance(layer, nn.LayerNorm):
            shape = layer.normalized_shape = tuple(inputs[0].shape[-len(layer.normalized_shape) :])
        elif isinstance(layer, nn.GroupNorm):
            layer.num_channels, layer.num_groups = given, math.gcd(layer.num_groups, given)
        elif isinstance(layer, NORMS):
            layer.num_features = given
        elif getattr(layer, "groups", 1) > 1 and layer.groups == layer.in_channels:  # Depthwise.
            shape, layer.groups = (len(layer.weight) // layer.groups * given, 1), given
        else:
            outputs = len(layer.weight) if name in kept else math.ceil(round(width * len(layer.weight), 6))
            shape = outputs, given // getattr(layer, "groups", 1)
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            tensor.data = tensor[tuple(map(slice, shape[: tensor.dim()]))].clone()

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, (nn.Linear, *CONVOLUTIONS, *NORMS)):
                hooks.enter_context(layer.register_forward_pre_hook(fit))
        module(cloned(x))


@torch.no_grad()
def _is_a_corner(narrow: nn.Module, whole: nn.Module, x: Tensors) -> bool:
    """Whether it computes what the whole does with all other parameters at 0, norms over channels aside."""
    for small, large in zip(narrow.parameters(), whole.parameters(), strict=True):
        corner(large.zero_(), small.shape).copy_(small)
    outputs = []
    for module in (narrow, whole):
        with contextlib.ExitStack() as hooks:
            for layer in (layer for layer in module.modules() if isinstance(layer, MIXING_NORMS)):
                hooks.enter_context(layer.register_forward_hook(lambda _, inputs, y: inputs[0]))
            torch.manual_seed(0)
            outputs.append(first_of(module(cloned(x))))
    return outputs[0].shape == outputs[1].shape and bool((outputs[0] - outputs[1]).norm() <= 1e-3 * outputs[1].norm())
