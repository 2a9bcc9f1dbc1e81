"""Layers that the user has put in evaluation mode for good, as a frozen backbone with its BatchNorm."""

import functools
from collections.abc import Iterator

from torch import nn

from simulator.torch_internals import AnyDropout, AnyNormWithStatistics


def hold_modes(module: nn.Module) -> nn.Module:
    """Make such layers of a newly built module deaf to `train()`, in place."""
    for layer in list(_meant_to_stay(module, True)):
        vars(layer)["train"] = functools.partial(_evaluate, layer)
    return module


def release_modes(module: nn.Module) -> nn.Module:
    """Undo `hold_modes`."""
    for layer in filter(_is_held, module.modules()):
        del vars(layer)["train"]
    return module


def held_layers(module: nn.Module) -> list[str]:
    """The names of those that would act differently in training, since they have statistics or dropout."""
    held = ((name, layer) for name, layer in module.named_modules() if _is_held(layer))
    return [
        name
        for name, layer in held
        if any(isinstance(each, AnyNormWithStatistics | AnyDropout) for each in layer.modules())
    ]


def _meant_to_stay(parent: nn.Module, is_root: bool) -> Iterator[nn.Module]:
    """A whole model may be in evaluation mode by chance, as after `from_pretrained`. That alone holds no layer."""
    for layer in parent.children():
        trains, is_norm = [p.requires_grad for p in layer.parameters()], isinstance(layer, AnyNormWithStatistics)
        is_singled_out = parent.training and (is_norm or not any(trains))
        is_frozen = bool(trains) and not any(trains) and (is_norm or is_root)
        if (is_singled_out or is_frozen) and not any(each.training for each in layer.modules()):
            yield layer
        else:
            yield from _meant_to_stay(layer, False)


def _evaluate(layer: nn.Module, mode: bool = True) -> nn.Module:
    return type(layer).train(layer, False)


def _is_held(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("train"), "func", None) is _evaluate


def _dropouts(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each layer with a rate of dropout above 0, and that attribute's name."""
    for layer in module.modules():
        for name, rate in vars(layer).items():
            is_rate = name == "p" if isinstance(layer, AnyDropout) else name.endswith("dropout")
            if is_rate and isinstance(rate, float) and rate > 0:
                yield layer, name


def has_dropout(module: nn.Module) -> bool:
    return any(_dropouts(module))


def turn_dropout_off(module: nn.Module) -> None:
    for layer, name in list(_dropouts(module)):
        setattr(layer, name, 0.0)
