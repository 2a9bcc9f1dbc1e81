"""Tensors that share memory with a trainable parameter, as after `b.weight = nn.Parameter(a.weight.t())`.

Copying, moving or stacking a module would part them. So the parameter that covers the others, their owner, stays the
only weight, and each other name becomes an alias: a view of whichever tensor the module holds for the owner just then.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from simulator.errors import ConfigError
from simulator.torch_internals import (
    buffer_table,
    gradient_hooks,
    hooks_of,
    parameter_table,
    unsaved_buffers,
    with_hooks,
)

Kind = Literal["parameter", "buffer", "attribute"]
Steps = list[tuple[str, tuple[Any, ...]]]
"""Methods of a tensor, with their arguments."""


@dataclass(frozen=True)
class Alias:
    layer: nn.Module
    key: str
    """With `layer`, where the owner is."""
    steps: Steps
    kind: Kind
    has_gradient: bool
    is_saved: bool
    """Whether it is in a `state_dict`."""

    @property
    def owner(self) -> Tensor:
        owner: Tensor = getattr(self.layer, self.key)
        return owner

    def of(self, tensor: Tensor) -> Tensor:
        """Its value, if the owner's is `tensor`."""
        for method, arguments in self.steps:
            tensor = getattr(tensor, method)(*arguments)
        return tensor if self.has_gradient else tensor.detach()

    def as_it_was(self, owner: Tensor) -> Tensor:
        view = self.of(owner)
        return nn.Parameter(view, self.has_gradient) if self.kind == "parameter" else view


class _WithAliases(nn.Module):
    """Mixed into the class of a layer that has some."""

    _aliases: dict[str, Alias]

    def __getattr__(self, key: str) -> Any:
        alias = vars(self).get("_aliases", {}).get(key)
        return alias.of(alias.owner) if alias else super().__getattr__(key)

    def __setattr__(self, key: str, value: Any) -> None:
        # A plain attribute may be replaced, as spectral_norm does with `weight`. Its new value hides the alias.
        if key in self._aliases and self._aliases[key].kind != "attribute":
            raise ConfigError(f"{key} shares memory with a parameter, so it can't be replaced; start it from a clone")
        super().__setattr__(key, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (key for key, alias in self._aliases.items() if alias.is_saved):
            destination[prefix + key] = getattr(self, key) if keep_vars else getattr(self, key).detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for key in self._aliases:
            state_dict.pop(prefix + key, None)
        super()._load_from_state_dict(state_dict, prefix, *others)


def tie(module: nn.Module) -> nn.Module:
    """Turn the tensors that share an owner's memory into aliases, in place."""
    for place, alias in list(_ties(module)):
        layer, kind = place.layer, type(place.layer)
        if not isinstance(layer, _WithAliases):
            vars(layer)["_aliases"] = {}
            names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            layer.__class__ = type(kind.__name__, (_WithAliases, kind), names)
        delattr(layer, place.key)
        vars(layer)["_aliases"][place.key] = alias
    return module


def untie(module: nn.Module) -> nn.Module:
    """Undo `tie`: each layer has its own class again, and its aliases are tensors on their owners' memory."""
    for layer in (layer for layer in module.modules() if isinstance(layer, _WithAliases)):
        layer.__class__ = type(layer).__bases__[1]
        for key, alias in vars(layer).pop("_aliases").items():
            if alias.kind == "buffer":
                layer.register_buffer(key, alias.as_it_was(alias.owner), alias.is_saved)
            elif key not in vars(layer):
                setattr(layer, key, alias.as_it_was(alias.owner))
    return module


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy whose tensors share memory as the module's do, and whose parameters keep their hooks."""
    copies: dict[int, Any] = {}
    for parameter in (each for each in module.parameters() if type(each) is nn.Parameter):
        copies[id(parameter)] = nn.Parameter(copy.deepcopy(parameter.data, copies), parameter.requires_grad)
    for place, alias in _ties(module):
        copies.setdefault(id(place.tensor), alias.as_it_was(copy.deepcopy(alias.owner, copies)))
    # torch copies neither a lazy buffer, nor the weight that pruning and weight_norm work out anew for each call.
    for layer in module.modules():
        for tensor in (*buffer_table(layer).values(), *vars(layer).values()):
            if isinstance(tensor, nn.UninitializedBuffer):
                copies[id(tensor)] = nn.UninitializedBuffer(dtype=tensor.dtype)  # type: ignore[call-arg]
            elif isinstance(tensor, Tensor) and not tensor.is_leaf:
                copies.setdefault(id(tensor), tensor.detach().clone())
    return with_hooks(copy.deepcopy(module, copies), hooks_of(module))


def named_aliases(module: nn.Module) -> dict[str, Alias]:
    return {
        f"{name}.{key}".lstrip("."): alias
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, _WithAliases)
        for key, alias in layer._aliases.items()
    }


def owners(module: nn.Module) -> dict[str, Tensor]:
    """For each name in its `state_dict`, the very tensor that the module holds for it."""
    aliases, saved = named_aliases(module), module.state_dict(keep_vars=True)
    return {name: aliases[name].owner if name in aliases else tensor for name, tensor in saved.items()}


class _Place(NamedTuple):
    name: str
    layer: nn.Module
    key: str
    kind: Kind
    tensor: Tensor

    @property
    def trains(self) -> bool:
        return self.kind == "parameter" and self.tensor.requires_grad


def _ties(module: nn.Module) -> Iterator[tuple[_Place, Alias]]:
    for group in _neighbours(module):
        kept: list[_Place] = []
        for place in sorted(group, key=lambda p: (not p.trains, -p.tensor.numel(), not p.tensor.is_contiguous())):
            if place.trains and any(place.tensor is each.tensor for each in kept):
                continue  # One parameter under two names needs no help.
            if owner := next((each for each in kept if _overlap(each.tensor, place.tensor)), None):
                yield place, _alias(owner, place)
            elif place.trains:
                kept.append(place)


def _alias(owner: _Place, place: _Place) -> Alias:
    both = f"model: {owner.name} and {place.name} share memory"
    if (steps := _steps(owner.tensor, place.tensor)) is None:
        raise ConfigError(
            f"{both}, but no one trainable parameter has all of it, in one block and of one type. "
            "Keep one parameter and take views of it in forward, or clone one of the two"
        )
    if isinstance(place.layer, torch.jit.ScriptModule) or gradient_hooks(place.tensor):
        raise ConfigError(f"{both}, so the second can't be scripted or have a gradient hook. Take the view in forward")
    is_saved = place.kind != "attribute" and place.key not in unsaved_buffers(place.layer)
    return Alias(owner.layer, owner.key, steps, place.kind, place.tensor.requires_grad, is_saved)


def _neighbours(module: nn.Module) -> Iterator[list[_Place]]:
    """Groups of tensors whose ranges of addresses overlap, each in the module's order."""
    places: list[_Place] = []
    for name, layer in module.named_modules():
        tables: dict[Kind, Any] = {
            "parameter": parameter_table(layer),
            "buffer": buffer_table(layer),
            "attribute": vars(layer),
        }
        for kind, table in tables.items():
            for key, t in table.items():
                is_dense = isinstance(t, Tensor) and not nn.parameter.is_lazy(t) and t.layout == torch.strided
                if is_dense and not t.is_nested and t.numel() and t.data_ptr():
                    places.append(_Place(f"{name}.{key}".lstrip("."), layer, key, kind, t))
    groups, end = list[list[int]](), ("", 0)
    for start, number in sorted(((str(p.tensor.device), p.tensor.data_ptr()), n) for n, p in enumerate(places)):
        if start >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, (start[0], _end(places[number].tensor)))
    return ([places[number] for number in sorted(group)] for group in groups if len(group) > 1)


def _overlap(a: Tensor, b: Tensor) -> bool:
    if max(a.data_ptr(), b.data_ptr()) >= min(_end(a), _end(b)):
        return False
    if a.dtype != b.dtype or all(t.permute(_order(t)).is_contiguous() for t in (a, b)):
        return True
    # The columns of one matrix interleave, and yet share nothing.
    one, other = (torch.arange(t.data_ptr(), _end(t), t.itemsize).as_strided(t.shape, t.stride()) for t in (a, b))
    return bool(torch.isin(one.flatten(), other.flatten()).any())


def _steps(owner: Tensor, tensor: Tensor) -> Steps | None:
    """The way from the owner to the tensor. It goes by indices, since the owner's later values have other strides."""
    offset, odd = divmod(tensor.data_ptr() - owner.data_ptr(), owner.itemsize)
    if odd or offset < 0 or _end(tensor) > _end(owner) or tensor.dtype != owner.dtype:
        return None
    order, own = _order(owner), _order(tensor)
    whole, part, back = owner.permute(order), tensor.permute(own), [own.index(axis) for axis in range(len(own))]
    if whole.stride() == part.stride() and all(whole.stride()):
        cuts, rest = [], offset
        for axis, stride, size in zip(order, part.stride(), part.shape, strict=True):
            start, rest = divmod(rest, stride)
            cuts += [(axis, start, size)] if start or size != owner.shape[axis] else []
        if not rest and all(start + size <= owner.shape[axis] for axis, start, size in cuts):
            return [*(("narrow", cut) for cut in cuts), ("permute", ([order[axis] for axis in back],))]
    if not whole.is_contiguous():
        return None
    flat: Steps = [("permute", (order,)), ("reshape", (-1,)), ("narrow", (0, offset, _span(tensor)))]
    if part.is_contiguous():
        return [*flat, ("reshape", (part.shape,)), ("permute", (back,))]
    return [*flat, ("contiguous", ()), ("as_strided", (tensor.shape, tensor.stride()))]


def _order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost."""
    return sorted(range(tensor.dim()), key=lambda axis: (-tensor.stride()[axis], -tensor.shape[axis]))


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + _span(tensor) * tensor.itemsize
