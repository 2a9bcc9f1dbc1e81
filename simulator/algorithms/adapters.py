"""Finding a module's LoRA adapters, as the peft package lays them out. A layer computes with W + s * B A."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from simulator import ConfigError, require


class Adapter(NamedTuple):
    """By the names of its parameters."""

    a: str
    b: str
    base: str
    scale: float
    is_transposed: bool
    """Whether W is [inputs, outputs], as in GPT-2."""

    def oriented(self, matrix: Tensor) -> Tensor:
        """From the shape of B A to that of W, or back."""
        return matrix.mT if self.is_transposed else matrix

    def product(self, weights: Mapping[str, Tensor]) -> Tensor:
        """What it adds to W, for weights with or without a client axis."""
        return self.oriented(self.scale * weights[self.b] @ weights[self.a])


def find_adapters(module: nn.Module) -> list[Adapter]:
    """The plain ones on linear layers."""
    names, found = {id(parameter): name for name, parameter in module.named_parameters()}, []
    for layer in module.modules():
        for a, b, base, scale in _adapters_in(layer):
            if a.dim() == b.dim() == base.dim() == 2 and id(base) in names and b.requires_grad:
                is_transposed = getattr(layer, "fan_in_fan_out", False)
                found.append(Adapter(names[id(a)], names[id(b)], names[id(base)], float(scale), is_transposed))
    return found


def adapters_of(module: nn.Module, algorithm: str) -> list[Adapter]:
    """Refuses a module that has none, or others."""
    found = find_adapters(module)
    known = {name for adapter in found for name in (adapter.a, adapter.b)}
    if odd := [
        name for name, p in module.named_parameters() if "lora_" in name and p.requires_grad and name not in known
    ]:
        raise ConfigError(f"algorithm={algorithm}: takes plain LoRA adapters on linear layers, which {odd[0]} is not")
    if not found:
        raise ConfigError(
            f"algorithm={algorithm}: the model has no LoRA adapter. "
            "Give it some with model.lora.rank or, in a model of your own, with peft.get_peft_model"
        )
    return found


def check_merging(module: nn.Module, adapters: list[Adapter], algorithm: str) -> None:
    """For a method that adds to each W."""
    layers = Counter(id(own) for layer in module.modules() for own in layer.parameters(recurse=False))
    for each in adapters:
        if layers[id(base := module.get_parameter(each.base))] > 1:
            raise ConfigError(
                f"algorithm={algorithm}: adds to the frozen {each.base}, which another layer shares and would "
                "change with it. Untie that weight, or leave its layer without an adapter"
            )
        if hasattr(base, "quant_state"):
            raise ConfigError(f"algorithm={algorithm}: adds to the frozen {each.base}, which is quantised")
        fits = module.get_parameter(each.a).requires_grad and not base.requires_grad
        require(fits, "algorithm", algorithm, f"given a model in which {each.base} is frozen, and its A is not")


def _adapters_in(layer: Any) -> Iterator[tuple[Tensor, Tensor, Tensor, float]]:
    if isinstance(getattr(layer, "lora_A", None), nn.ModuleDict):
        for key in (key for key in layer.active_adapters if key in layer.lora_A):
            yield layer.lora_A[key].weight, layer.lora_B[key].weight, layer.get_base_layer().weight, layer.scaling[key]
