"""Hooks that turn a batch `x` into the arguments of the user's `forward`, masks included."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from simulator.data.inputs import Inputs, Leaf, TreePath, name_of
from simulator.errors import ConfigError
from simulator.notes import Notes

ATTENTION_MASK = "attention_mask"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Signature:
    """Of a module's `forward`."""

    names: list[str]
    required: int
    takes_any_keyword: bool

    @classmethod
    def of(cls, module: nn.Module) -> "Signature":
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # Compiled code may have none.
            parameters = []
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        required = sum(each.default is each.empty and not each.name.endswith("mask") for each in named)
        return cls([each.name for each in named], required, any(each.kind is each.VAR_KEYWORD for each in parameters))


class Hook:
    """One of ours, which a module that is handed back to the user no longer has."""


@dataclass
class Unpacker(Hook):
    inputs: Inputs
    takes_integers: bool
    way: str
    """How the tensors are given: as a `tree`, `whole` in one argument, or `joined` side by side."""
    left_out: list[str] = field(default_factory=list)
    """Keys that `forward` doesn't take."""
    masks: dict[TreePath, str] = field(default_factory=dict)
    """The keyword for the mask of each ragged tensor that has one."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        (x,), tensors, masks = args, {}, {}
        for leaf, start in zip(self.inputs.leaves, self.inputs.starts, strict=False):
            tensors[leaf.path] = self._tensor(leaf, x[:, start : start + leaf.size]) if self.inputs.is_packed else x
            if keyword := self.masks.get(leaf.path):
                mask = _mask(leaf, x[:, start + leaf.size : start + leaf.width])
                masks[keyword] = mask.long() if keyword == ATTENTION_MASK else mask
        if self.way == "joined":
            return (torch.cat([each.reshape(len(x), -1).to(x.dtype) for each in tensors.values()], 1),), {}
        tree = _tree(tensors)
        if self.way == "whole":
            return (next(iter(tensors.values())) if len(tensors) == 1 else tree,), masks | kwargs
        if isinstance(tree, tuple):
            return tree, masks | kwargs
        return (), masks | {key: value for key, value in tree.items() if key not in self.left_out} | kwargs

    def _tensor(self, leaf: Leaf, columns: Tensor) -> Tensor:
        as_integers = leaf.kind == "integer" and self.takes_integers
        dtype = torch.bool if leaf.kind == "bool" else torch.int64 if as_integers else columns.dtype
        return columns.to(dtype, copy=True).contiguous().view(len(columns), *leaf.shape)

    def explain(self, notes: Notes) -> None:
        if self.way == "joined":
            names = ", ".join(name_of(leaf.path) for leaf in self.inputs.leaves)
            notes.info(f"a built-in model takes one tensor, so it gets {names} flattened and side by side")
        if self.left_out:
            notes.warn(f"the model's forward has no argument for {', '.join(self.left_out)}, which it doesn't get")
        given = [leaf for leaf in self.inputs.leaves if not leaf.path or leaf.path[0] not in self.left_out]
        has_mask = self.masks or any(str(leaf.path[-1]).endswith("mask") for leaf in given if leaf.path)
        if (ragged := [leaf for leaf in given if leaf.ragged]) and not has_mask:
            notes.warn(
                f"'{name_of(ragged[0].path)}' differs in size between samples, and is padded with zeros to "
                f"{ragged[0].shape}. The model can't tell them from data, since its forward has no argument `mask`"
            )


def unpacker(module: nn.Module, inputs: Inputs, is_users: bool, takes_integers: bool) -> Unpacker:
    """The way of giving these inputs that the module's `forward` accepts."""
    if not is_users:
        return Unpacker(inputs, takes_integers, "joined" if len(inputs.leaves) > 1 else "whole")
    signature, keys = Signature.of(module), list(dict.fromkeys(key for leaf in inputs.leaves for key in leaf.path[:1]))
    own = [name for name in signature.names if not name.endswith("mask")]
    by_name = [key for key in keys if isinstance(key, str)]
    unknown = [] if signature.takes_any_keyword else [key for key in by_name if key not in signature.names]
    if not keys or (unknown == keys and signature.required <= 1) or (not by_name and len(own) == 1 < len(keys)):
        way, unknown = "whole" if not keys or by_name or len(signature.names) < len(keys) else "tree", []
    elif unknown == keys:
        raise ConfigError(f"model: its forward takes {', '.join(own)}, but a sample has the keys {', '.join(unknown)}")
    else:
        way = "tree"
    taken = by_name if way == "tree" and by_name else signature.names[: len(keys) if way == "tree" else 1]
    masks: dict[TreePath, str] = {}
    for leaf in (leaf for leaf in inputs.leaves if leaf.ragged and not set(leaf.path[:1]) & set(unknown)):
        last = leaf.path[-1] if leaf.path else 0
        name = last if isinstance(last, str) else "".join(signature.names[last : last + 1])
        takes = [*signature.names, *([ATTENTION_MASK] if signature.takes_any_keyword and name == "input_ids" else [])]
        for keyword in (f"{name}_mask", "mask", ATTENTION_MASK):
            if keyword in takes and keyword not in (*taken, *masks.values()):
                masks.setdefault(leaf.path, keyword)
    return Unpacker(inputs, takes_integers, way, unknown, masks)


def _tree(tensors: dict[TreePath, Tensor]) -> Any:
    if () in tensors:
        return tensors[()]
    keys = dict.fromkeys(path[0] for path in tensors)
    branches = {key: _tree({path[1:]: each for path, each in tensors.items() if path[0] == key}) for key in keys}
    return tuple(branches[place] for place in range(len(keys))) if 0 in keys else branches


def _mask(leaf: Leaf, sizes: Tensor) -> Tensor:
    """True for data and false for padding, with an axis for the batch and for each ragged one."""
    mask = sizes[:, 0] >= 0
    for place, axis in enumerate(leaf.ragged):
        inside = torch.arange(leaf.shape[axis], device=sizes.device) < sizes[:, place, None]
        mask = mask.unsqueeze(-1) & inside.view(len(sizes), *[1] * place, -1)
    return mask


@dataclass
class TokenMask(Hook):
    """Gives a layer that is called with padded token ids, and with no mask, its `attention_mask`."""

    padding: int
    place: int
    """Of the mask among the layer's arguments."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        ids = args[0] if args else kwargs.get("input_ids")
        has_mask = len(args) > self.place or kwargs.get(ATTENTION_MASK) is not None
        if has_mask or not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() != 2:
            return args, kwargs
        tokens_from_here = (ids != self.padding).flip(1).cumsum(1).flip(1)
        return args, kwargs | {ATTENTION_MASK: (tokens_from_here > 0).long()}


def mask_takers(module: nn.Module) -> list[nn.Module]:
    """The outermost layers whose `forward` takes an attention mask."""
    if ATTENTION_MASK in Signature.of(module).names:
        return [module]
    return list(dict.fromkeys(layer for child in module.children() for layer in mask_takers(child)))


def give_attention_masks(module: nn.Module, padding: int | None) -> None:
    """With `padding`, masks are made from the token ids. Otherwise they come with the samples."""
    for layer in mask_takers(module) if padding is not None else ():
        hook = TokenMask(int(padding or 0), Signature.of(layer).names.index(ATTENTION_MASK))
        layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)


def explain_hooks(module: nn.Module, notes: Notes) -> None:
    for hook in (hook for layer in module.modules() for hook in layer._forward_pre_hooks.values()):
        if isinstance(hook, Unpacker):
            hook.explain(notes)


def remove_hooks(module: nn.Module) -> None:
    for layer in module.modules():
        for key in [key for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, Hook)]:
            del layer._forward_pre_hooks[key]
