"""A batch's `x` and `y`: each is one tensor, or a tuple or a dictionary of them, nested or not."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from simulator.data.columns import TreePath
from simulator.torch_internals import tree_leaves, tree_map

Tensors: TypeAlias = Any
"""A tensor, or such a tree. All its tensors lead with the same axes."""


class Padded(NamedTuple):
    """Samples of unequal size, filled up with zeros."""

    values: Tensor
    sizes: Tensor
    """Each sample's own shape [B, axes]."""

    def mask(self, axis: int = 0) -> Tensor:
        """True for data and false for padding, along one of a sample's axes [B, length]."""
        places = torch.arange(self.values.shape[self.sizes.dim() - 1 + axis], device=self.sizes.device)
        return places < self.sizes[..., axis, None]


def map_tensors(change: Callable[..., Tensor], x: Tensors, *others: Tensors) -> Tensors:
    """A batch's `x` or `y` with each of its tensors changed. `change` also gets the same tensor of any `others`."""
    return change(x, *others) if isinstance(x, Tensor) else tree_map(change, x, *others)


def tensors_of(x: Tensors) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else tree_leaves(x)


def first_tensor(x: Tensors) -> Tensor:
    """It tells the device, and the number of samples."""
    return x if isinstance(x, Tensor) else tensors_of(x)[0]


def count_of(x: Tensors) -> int:
    return len(first_tensor(x))


def cloned(x: Tensors) -> Tensors:
    return map_tensors(Tensor.clone, x)


def picked(x: Tensors, index: Any) -> Tensors:
    """`x[index]`, for each of its tensors."""
    return map_tensors(lambda tensor: tensor[index], x)


def leaf_at(x: Tensors, path: TreePath) -> Tensor | Padded:
    for step in path:
        x = x[step]
    found: Tensor | Padded = x
    return found


def shown(x: Tensors) -> str:
    """For a message about a batch."""
    leaves = tree_leaves(x, lambda each: isinstance(each, Padded))
    tensors = (each.values if isinstance(each, Padded) else each for each in leaves)
    return "; ".join(f"shape {tuple(each.shape)} and type {each.dtype}" for each in tensors)
