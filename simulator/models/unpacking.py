"""Hooks that turn a batch `x` into the arguments of the user's `forward`, masks included."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.data.inputs import Inputs, Leaf, TreePath
from simulator.models.arguments import ATTENTION_MASK, Arguments, Signature, is_mask, marks_padding
from simulator.torch_internals import pre_hook_table, tree_map

Call = tuple[tuple[Any, ...], dict[str, Any]]
Tensors = dict[TreePath, Tensor]


@dataclass
class Unpacker:
    inputs: Inputs
    arguments: Arguments
    takes_integers: bool
    padding: int | None = None
    """If `x` is simply token ids: the one that fills up short texts there."""
    filler: int = 0
    """What the model gets in place of missing token ids."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given, keywords = self.call(*self.unpacked(args[0]))
        return (*given, *args[1:]), keywords | kwargs

    def sizes(self, x: Tensor) -> Tensors:
        """Of each ragged tensor, on each of its ragged axes [B, axes]."""
        if self.padding is not None:
            return {(): _real_tokens(x, self.padding).sum(1, keepdim=True).clamp(min=1)}
        places = zip(self.inputs.leaves, self.inputs.starts, strict=False)
        return {leaf.path: x[:, start + leaf.size : start + leaf.width] for leaf, start in places if leaf.ragged}

    def unpacked(self, x: Tensor, is_cut: bool = False) -> tuple[Tensors, dict[str, Tensor]]:
        """The tensors, and by keyword the masks, which are true for data. Samples of one size may be cut to it."""
        tensors, sizes, reals = {}, self.sizes(x), {}
        for leaf, start in zip(self.inputs.leaves, self.inputs.starts, strict=False):
            is_packed = self.inputs.is_packed and self.padding is None
            own = self._tensor(leaf, x[:, start : start + leaf.size]) if is_packed else x
            is_filled = leaf.path == self.inputs.token_ids and self.filler != (self.padding or 0)
            if leaf.ragged and (is_filled or leaf.path in self.arguments.masks.values()):
                reals[leaf.path] = _mask(leaf, sizes[leaf.path])
                own = own.masked_fill(~reals[leaf.path], self.filler) if is_filled else own
            for place, axis in enumerate(leaf.ragged if is_cut else ()):
                own = own.narrow(axis + 1, 0, size := int(sizes[leaf.path][0, place])).contiguous()
                if leaf.path in reals:
                    reals[leaf.path] = reals[leaf.path].narrow(place + 1, 0, size).contiguous()
            tensors[leaf.path] = own
        masks = {}
        for keyword, path in self.arguments.masks.items():
            if is_mask(path):
                said = tensors[path] == 0 if marks_padding(path[-1]) else tensors[path] != 0
                reals[path] = said & reals[path] if path in reals else said
            masks[keyword] = reals[path]
        return tensors, masks

    def call(self, tensors: Tensors, reals: dict[str, Tensor]) -> Call:
        if self.arguments.way == "joined":
            flat = [each.reshape(len(each), -1) for each in tensors.values()]
            dtype = next((each.dtype for each in flat if each.is_floating_point()), torch.float32)
            return (torch.cat([each.to(dtype) for each in flat], 1),), {}
        masks = {
            keyword: ~real if marks_padding(keyword) else real.long() if keyword == ATTENTION_MASK else real
            for keyword, real in reals.items()
        }
        tree = _tree(tensors)
        if self.arguments.way == "whole":
            return (next(iter(tensors.values())) if len(tensors) == 1 else tree,), masks
        if isinstance(tree, tuple):
            return tree, masks
        named = self.arguments.keywords.items()
        return tuple(tree[key] for key, name in named if not name), masks | {
            name: tree[key] for key, name in named if name
        }

    def _tensor(self, leaf: Leaf, columns: Tensor) -> Tensor:
        as_integers = leaf.kind == "integer" and self.takes_integers
        dtype = torch.bool if leaf.kind == "bool" else torch.int64 if as_integers else columns.dtype
        return columns.to(dtype, copy=True).contiguous().view(len(columns), *leaf.shape)


def _tree(tensors: Tensors) -> Any:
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


def _real_tokens(ids: Tensor, padding: int) -> Tensor:
    return (ids != padding).flip(1).cumsum(1).flip(1) > 0


class BySize:
    """In place of a `forward` whose output padding would change: it calls that for the samples of each size in turn."""

    def __init__(self, unpacker: Unpacker, forward: Callable[..., Any]) -> None:
        self.unpacker, self.forward = unpacker, forward

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        def unpadded(part: Tensor) -> Any:
            given, keywords = self.unpacker.call(*self.unpacker.unpacked(part, is_cut=True))
            return self.forward(*given, *args, **keywords | kwargs)

        return self.map(unpadded, x)

    def map(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        """What `function` gives for each size's samples, joined in the order of `x`."""
        groups: dict[tuple[float, ...], list[int]] = {}
        for row, sizes in enumerate(torch.cat([*self.unpacker.sizes(x).values()], 1).tolist()):
            groups.setdefault(tuple(sizes), []).append(row)
        if len(groups) == 1:
            return function(x)
        # A lone sample goes twice, since a model that squeezes its output would lose the batch's axis.
        given = [rows * 2 if len(rows) == 1 else rows for rows in groups.values()]
        counts = [len(rows) for rows in groups.values()]
        order = torch.tensor([row for rows in groups.values() for row in rows], device=x.device).argsort()

        def joined(*parts: Any) -> Any:
            if not all(isinstance(part, Tensor) for part in parts):
                return parts[0]
            if not parts[0].dim():
                return sum(part * count for part, count in zip(parts, counts, strict=True)) / len(x)
            if any(len(part) != len(rows) for part, rows in zip(parts, given, strict=True)):
                return list(parts)
            return torch.cat([part[:count] for part, count in zip(_padded_alike(parts), counts, strict=True)])[order]

        return tree_map(joined, *(function(x[rows]) for rows in given))


def _padded_alike(parts: tuple[Tensor, ...]) -> list[Tensor]:
    """An output for each step, say, gets zeros after its last."""
    most = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    gaps = ([n for axis in range(part.dim() - 1, 0, -1) for n in (0, most[axis] - part.shape[axis])] for part in parts)
    return [F.pad(part, own) if any(own) else part for part, own in zip(parts, gaps, strict=True)]


@dataclass
class TokenMask:
    """Gives an inner layer that is called with padded token ids, and with no mask, its `attention_mask`."""

    padding: int
    place: int
    """Of the mask among the layer's arguments."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        ids = args[0] if args else kwargs.get("input_ids")
        has_mask = len(args) > self.place or kwargs.get(ATTENTION_MASK) is not None
        if has_mask or not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() != 2:
            return args, kwargs
        return args, kwargs | {ATTENTION_MASK: _real_tokens(ids, self.padding).long()}


def _mask_takers(module: nn.Module) -> list[nn.Module]:
    """The outermost layers whose `forward` takes an attention mask."""
    if ATTENTION_MASK in Signature.of(module).names:
        return [module]
    return list(dict.fromkeys(layer for child in module.children() for layer in _mask_takers(child)))


def give_inner_masks(module: nn.Module, padding: int) -> None:
    for layer in (layer for layer in _mask_takers(module) if layer is not module):
        hook = TokenMask(padding, Signature.of(layer).names.index(ATTENTION_MASK))
        layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)


def unpack_with(module: nn.Module, unpacker: Unpacker, by_size: bool) -> None:
    """From now on the module is called with `x`."""
    _remove(module, Unpacker)
    if by_size:
        vars(module)["forward"] = BySize(unpacker, module.forward)
    else:
        module.register_forward_pre_hook(unpacker, with_kwargs=True, prepend=True)


def unpacker_of(module: nn.Module) -> Unpacker | None:
    """Of a module that gets padded batches."""
    return next((hook for hook in pre_hook_table(module).values() if isinstance(hook, Unpacker)), None)


def by_size_of(module: nn.Module) -> BySize | None:
    return forward if isinstance(forward := vars(module).get("forward"), BySize) else None


def remove_unpacking(module: nn.Module) -> None:
    for layer in module.modules():
        _remove(layer, (Unpacker, TokenMask))
        if by_size := by_size_of(layer):
            del vars(layer)["forward"]
            if layer.forward != by_size.forward:
                vars(layer)["forward"] = by_size.forward


def _remove(layer: nn.Module, kinds: type | tuple[type, ...]) -> None:
    for key in [key for key, hook in pre_hook_table(layer).items() if isinstance(hook, kinds)]:
        del pre_hook_table(layer)[key]
