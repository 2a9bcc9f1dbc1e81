"""Finding a module's LoRA adapters, as the peft package lays them out. A layer computes with W + s * B A."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from simulator import ConfigError


class Adapter(NamedTuple):
    """By the names of its parameters."""

    a: str
    b: str
    base: str
    scale: float
    is_transposed: bool
    """Whether W is [inputs, outputs], as in GPT-2."""


def adapters_of(module: nn.Module, algorithm: str) -> list[Adapter]:
    names, found = {id(parameter): name for name, parameter in module.named_parameters()}, []
    for layer in module.modules():
        for a, b, base, scale in _adapters_in(layer):
            if a.dim() == b.dim() == base.dim() == 2 and id(base) in names and b.requires_grad:
                is_transposed = getattr(layer, "fan_in_fan_out", False)
                found.append(Adapter(names[id(a)], names[id(b)], names[id(base)], float(scale), is_transposed))
    known = {name for adapter in found for name in (adapter.a, adapter.b)}
    if odd := [
        name for name, p in module.named_parameters() if "lora_" in name and p.requires_grad and name not in known
    ]:
        raise ConfigError(f"algorithm={algorithm}: takes plain LoRA adapters on linear layers, which {odd[0]} is not")
    if not found:
        raise ConfigError(
            f"algorithm={algorithm}: the model has no LoRA adapter. Give it some with peft.get_peft_model"
        )
    return found


def _adapters_in(layer: Any) -> Iterator[tuple[Tensor, Tensor, Tensor, float]]:
    if isinstance(getattr(layer, "lora_A", None), nn.ModuleDict):
        for key in (key for key in layer.active_adapters if key in layer.lora_A):
            yield layer.lora_A[key].weight, layer.lora_B[key].weight, layer.get_base_layer().weight, layer.scaling[key]
