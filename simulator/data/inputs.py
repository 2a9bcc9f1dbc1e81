"""What a model must know of samples that are trees of tensors, or of unequal size: each tensor's name and kind."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from simulator.data.channels import come_last
from simulator.data.columns import Column, Ragged, Tree, TreePath, name_of
from simulator.data.scaling import Scaling

INPUT_IDS, ATTENTION_MASK, DECODER_IDS = "input_ids", "attention_mask", "decoder_input_ids"
CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Leaf:
    """One tensor of a sample."""

    path: TreePath
    shape: tuple[int, ...]
    """The largest among the samples."""
    kind: str
    """float, pixels, integer or bool."""
    ragged: tuple[int, ...] = ()
    """The axes whose size differs between samples."""

    @classmethod
    def of(cls, path: TreePath, column: Column) -> "Leaf":
        shape, ragged = (column.largest, column.axes) if isinstance(column, Ragged) else (column.shape[1:], ())
        kind = {"f": "float", "b": "bool"}.get(column.dtype.kind, "integer")
        return cls(path, shape, "pixels" if column.dtype == np.uint8 and len(shape) > 1 else kind, ragged)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pooled_axes(self) -> tuple[int, ...]:
        """Standardising goes by feature in a vector or a ragged series, and by channel in a picture."""
        axes = range(len(self.shape))
        if len(axes) == 1 or (len(axes) == 2 and self.ragged):
            return self.ragged
        channels = (2 if come_last(self.shape) else 0) if len(axes) == 3 else None
        return tuple(axis for axis in axes if axis != channels or axis in self.ragged)

    def standardised(self, column: Column, rows: np.ndarray) -> Scaling:
        """Padding doesn't count."""
        axes, moments = (0, *(axis + 1 for axis in self.pooled_axes)), np.zeros(())
        for chunk in np.array_split(rows, min(len(rows), 1 + len(rows) * self.size // CHUNK_VALUES)):
            part = column[chunk]
            values = np.asarray(part.padded(np.nan) if isinstance(part, Ragged) else part, np.float64)
            terms = ~np.isnan(values), values, values**2
            moments = moments + [np.nansum(term, axes, keepdims=True)[0] for term in terms]
        mean, squares = moments[1:] / np.maximum(moments[0], 1)
        deviation = np.sqrt(np.maximum(squares - mean**2, 0))
        return Scaling(np.array(mean, np.float32), np.where(deviation > 1e-6 * abs(mean), deviation, 1).astype("f"))


@dataclass(frozen=True)
class Inputs:
    leaves: tuple[Leaf, ...]
    main: str | None = None
    """A key such as `image`, which stands for the model's first argument, whatever that is called."""
    collate: str | None = None
    """The name of the function that makes the model's input of a list of samples, if they aren't just stacked."""
    are_pairs: bool = False
    """Whether each tensor holds two texts [2, T], the shorter filled up with -1. A model gets them as two rows."""

    @classmethod
    def of(cls, tree: Tree) -> "Inputs":
        return cls(tuple(Leaf.of(path, column) for path, column in tree.columns.items()))

    @property
    def token_ids(self) -> TreePath | None:
        """The ragged tensor that a language model would take for its text."""
        found = [leaf.path for leaf in self.leaves if leaf.kind == "integer" and leaf.ragged == (0,)]
        return min(found, key=lambda path: path[-1:] != (INPUT_IDS,), default=None)

    @property
    def is_ragged(self) -> bool:
        return any(leaf.ragged for leaf in self.leaves)

    @property
    def is_tree(self) -> bool:
        """If not, `x` is the one tensor as it is, and only has a name."""
        return len(self.leaves) > 1 or self.is_ragged

    def plain(self) -> list[dict[str, Any]]:
        """It leaves out how large the largest sample is, which may be private."""
        return [
            {
                "name": name_of(leaf.path),
                "kind": leaf.kind,
                "shape": [None if axis in leaf.ragged else size for axis, size in enumerate(leaf.shape)],
            }
            for leaf in self.leaves
        ]

    def scalings(self, x: Tree, rows: np.ndarray, normalize: bool) -> dict[str, Scaling]:
        """By each tensor's name. Whole numbers stay as they are."""
        found = {}
        for leaf in self.leaves:
            if normalize and leaf.kind in ("float", "pixels"):
                found[name_of(leaf.path)] = leaf.standardised(x.columns[leaf.path], rows)
            elif leaf.kind == "pixels":
                found[name_of(leaf.path)] = Scaling(np.array(0, np.float32), np.array(255, np.float32))
        return found
