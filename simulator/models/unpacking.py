"""Hooks that turn a batch `x` into the arguments of the user's `forward`, masks included."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import locate
from simulator.data.columns import TreePath, nested
from simulator.data.inputs import ATTENTION_MASK, Inputs, Leaf
from simulator.data.tensors import Padded, Tensors, count_of, first_tensor, leaf_at, picked
from simulator.errors import ConfigError
from simulator.models.arguments import Arguments, Signature, is_mask, marks_padding
from simulator.models.outputs import first_of
from simulator.torch_internals import pre_hook_table, tree_map

Call = tuple[tuple[Any, ...], dict[str, Any]]
ByPath = dict[TreePath, Tensor]


@dataclass
class Unpacker:
    inputs: Inputs
    arguments: Arguments
    padding: int | None = None
    """If `x` is simply token ids: the one that fills up short texts there."""
    filler: int = 0
    """What the model gets in place of missing token ids."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given, keywords = self.call(*self.unpacked(args[0]))
        return (*given, *args[1:]), keywords | kwargs

    def leaves(self, x: Tensors) -> dict[TreePath, Tensor | Padded]:
        first = self.inputs.leaves[0]
        if self.padding is not None:
            return {first.path: Padded(x, _real_tokens(x, self.padding).sum(1, keepdim=True).clamp(min=1))}
        if isinstance(x, Tensor):
            sizes = torch.tensor(x.shape[1:], device=x.device).expand(len(x), -1) if first.ragged else None
            return {first.path: x if sizes is None else Padded(x, sizes)}
        found = {leaf.path: leaf_at(x, leaf.path) for leaf in self.inputs.leaves}
        return {path: _as_rows(own) for path, own in found.items()} if self.inputs.are_pairs else found  # type: ignore[arg-type]

    def sizes(self, x: Tensors) -> Tensor:
        """Of all the ragged tensors, on all their axes [B, axes]."""
        sizes = (own.sizes for own in self.leaves(x).values() if isinstance(own, Padded))
        return torch.cat([first_tensor(x).new_zeros(count_of(x) << self.inputs.are_pairs, 0).long(), *sizes], 1)

    def unpacked(self, x: Tensors, is_cut: bool = False) -> tuple[ByPath, dict[str, Tensor]]:
        """The tensors, and by keyword the masks, which are true for data. Samples of one size may be cut to it."""
        tensors, reals = {}, {}
        for leaf, own in zip(self.inputs.leaves, self.leaves(x).values(), strict=True):
            if isinstance(own, Padded):
                if is_cut:
                    own = Padded(_cut(own, 0, slice(None)), own.sizes)
                is_filled = leaf.path == self.inputs.token_ids and self.filler != (self.padding or 0)
                if is_filled or leaf.path in self.arguments.masks.values():
                    reals[leaf.path] = _mask(leaf, own)
                own = own.values.masked_fill(~reals[leaf.path], self.filler) if is_filled else own.values
            tensors[leaf.path] = own.contiguous()
        masks = {}
        for keyword, path in self.arguments.masks.items():
            if is_mask(path):
                said = tensors[path] == 0 if marks_padding(path[-1]) else tensors[path] != 0
                reals[path] = said & reals[path] if path in reals else said
            masks[keyword] = reals[path]
        return tensors, masks

    def call(self, tensors: ByPath, reals: dict[str, Tensor]) -> Call:
        masks = {
            keyword: ~real if marks_padding(keyword) else real.long() if keyword.endswith(ATTENTION_MASK) else real
            for keyword, real in reals.items()
        }
        tree = nested(tensors)
        if self.arguments.way == "whole":
            return (next(iter(tensors.values())) if len(tensors) == 1 else tree,), masks
        if isinstance(tree, tuple):
            return tree, masks
        named = self.arguments.keywords.items()
        return tuple(tree[key] for key, name in named if not name), masks | {
            name: tree[key] for key, name in named if name
        }


def _as_rows(pairs: Padded) -> Padded:
    real = (pairs.values >= 0) & pairs.mask(1)[:, None]
    return Padded(pairs.values.flatten(0, 1).clamp(min=0), real.sum(2).view(-1, 1))


def _cut(padded: Padded, row: int, rows: int | slice) -> Tensor:
    """Those `rows`, at the size of one."""
    index: tuple[Any, ...] = (rows, *map(slice, padded.sizes[row].tolist()))
    return padded.values[index]


def _mask(leaf: Leaf, padded: Padded) -> Tensor:
    """True for data and false for padding, with an axis for the batch and for each ragged one."""
    mask = padded.mask(leaf.ragged[0])
    for axis in leaf.ragged[1:]:
        mask = mask.unsqueeze(-1) & padded.mask(axis).view(len(mask), *[1] * (mask.dim() - 1), -1)
    return mask


def _real_tokens(ids: Tensor, padding: int) -> Tensor:
    return (ids != padding).flip(1).cumsum(1).flip(1) > 0


class OwnForward:
    """It stands in place of a module's `forward`, and takes `x`."""

    def __init__(self, unpacker: Unpacker, forward: Callable[..., Any]) -> None:
        self.unpacker, self.forward = unpacker, forward


class Collated(OwnForward):
    """Gives `forward` what a function makes of the unpadded samples. Outputs for each node get a batch's axis."""

    def __init__(self, unpacker: Unpacker, forward: Callable[..., Any], signature: Signature) -> None:
        super().__init__(unpacker, forward)
        self._collate, self._signature = locate(str(unpacker.inputs.collate), "data.collate"), signature

    def __call__(self, x: Tensors) -> Any:
        leaves, names = self.unpacker.leaves(x).items(), self._signature.names
        samples = [
            {path: _cut(own, row, row) if isinstance(own, Padded) else own[row] for path, own in leaves}
            for row in range(count_of(x))
        ]
        given = self._collate(list(map(nested, samples)))
        if isinstance(given, tuple | list) and self._signature.required > 1:
            output = self.forward(*given)
        elif hasattr(given, "keys") and names[:1] and names[0] in given:
            output = self.forward(
                **(given if isinstance(given, Mapping) else {n: given[n] for n in names if n in given})
            )
        else:
            output = self.forward(given)
        if not isinstance(first := first_of(output), Tensor) or not first.dim() or len(first) == len(samples):
            return output
        for path, own in leaves:
            if samples[0][path].dim() and sum(counts := [len(each[path]) for each in samples]) == len(first):
                width = (own.values if isinstance(own, Padded) else own).shape[1]
                nodes = nn.utils.rnn.pad_sequence(list(first.split(counts)), batch_first=True)
                return F.pad(nodes, (0, 0) * (first.dim() - 1) + (0, width - nodes.shape[1]))
        raise ConfigError(
            f"model: returns {len(first)} rows for {len(samples)} samples: neither one each, nor one a node"
        )


class BySize(OwnForward):
    """For a `forward` whose output padding would change: it calls that for the samples of each size in turn."""

    def __call__(self, x: Tensors, *args: Any, **kwargs: Any) -> Any:
        def unpadded(part: Tensors) -> Any:
            given, keywords = self.unpacker.call(*self.unpacker.unpacked(part, is_cut=True))
            return self.forward(*given, *args, **keywords | kwargs)

        return self.map(unpadded, x)

    def map(self, function: Callable[[Tensors], Any], x: Tensors) -> Any:
        """What `function` gives for each size's samples, joined in the order of `x`."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, sizes in enumerate(self.unpacker.sizes(x).tolist()):
            groups.setdefault(tuple(sizes), []).append(row)
        if len(groups) == 1:
            return function(x)
        # A lone sample goes twice, since a model that squeezes its output would lose the batch's axis.
        given = [rows * 2 if len(rows) == 1 else rows for rows in groups.values()]
        counts = [len(rows) for rows in groups.values()]
        order = torch.tensor([row for rows in groups.values() for row in rows], device=first_tensor(x).device).argsort()

        def joined(*parts: Any) -> Any:
            if not all(isinstance(part, Tensor) for part in parts):
                return parts[0]
            if not parts[0].dim():
                return sum(part * count for part, count in zip(parts, counts, strict=True)) / len(order)
            if any(len(part) != len(rows) for part, rows in zip(parts, given, strict=True)):
                return list(parts)
            return torch.cat([part[:count] for part, count in zip(_padded_alike(parts), counts, strict=True)])[order]

        return tree_map(joined, *(function(picked(x, rows)) for rows in given))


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
    if unpacker.inputs.collate:
        replace_forward(module, Collated(unpacker, module.forward, Signature.of(module)))
    elif by_size:
        replace_forward(module, BySize(unpacker, module.forward))
    else:
        module.register_forward_pre_hook(unpacker, with_kwargs=True, prepend=True)


def replace_forward(module: nn.Module, forward: OwnForward) -> None:
    _remove(module, Unpacker)
    vars(module)["forward"] = forward


def unpacker_of(module: nn.Module) -> Unpacker | None:
    """Of a module that gets padded batches."""
    return next((hook for hook in pre_hook_table(module).values() if isinstance(hook, Unpacker)), None)


def by_size_of(module: nn.Module) -> BySize | None:
    return forward if isinstance(forward := vars(module).get("forward"), BySize) else None


def remove_unpacking(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        _remove(layer, (Unpacker, TokenMask))
        if isinstance(own := vars(layer).get("forward"), OwnForward):
            del vars(layer)["forward"]
            if layer.forward != own.forward:
                vars(layer)["forward"] = own.forward


def _remove(layer: nn.Module, kinds: type | tuple[type, ...]) -> None:
    for key in [key for key, hook in pre_hook_table(layer).items() if isinstance(hook, kinds)]:
        del pre_hook_table(layer)[key]
