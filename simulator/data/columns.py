"""Samples of several tensors, or of unequal size, as they are stored: a column for each tensor, in its own type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simulator.data.files.cache import Mapped, stored
from simulator.data.lazy import Features

TreePath = tuple[int | str, ...]
"""The places in tuples and the keys in dictionaries that lead to a tensor."""
SAMPLES_A_CHUNK = 256


def name_of(path: TreePath, stem: str = "x") -> str:
    return ".".join([stem, *map(str, path)])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For the starts [5, 0] and the lengths [2, 3]: [5, 6, 0, 1, 2]."""
    return np.asarray((starts - np.cumsum(lengths) + lengths).repeat(lengths) + np.arange(lengths.sum()))


@dataclass(frozen=True)
class Ragged:
    """A column of arrays of unequal size, whose numbers lie end to end. Indexing picks samples, and copies none."""

    values: np.ndarray | Mapped
    starts: np.ndarray
    sizes: np.ndarray
    """Each sample's shape [N, axes]."""
    largest: tuple[int, ...]
    """On each axis, among the samples of all splits."""
    axes: tuple[int, ...]
    """Those on which they differ."""

    @classmethod
    def of(cls, splits: Sequence[Sequence[np.ndarray]], dtype: Any, axes: tuple[int, ...] = ()) -> list["Ragged"]:
        """A column for each split. The `axes` count as ragged even if all samples agree on them."""
        samples = [own for split in splits for own in split]
        sizes = np.array([own.shape for own in samples], np.int64)
        chunks = (samples[start : start + SAMPLES_A_CHUNK] for start in range(0, len(samples), SAMPLES_A_CHUNK))
        values = stored(np.concatenate(chunk, None, dtype=dtype, casting="unsafe") for chunk in chunks)
        counts, ends = sizes.prod(1), np.cumsum(list(map(len, splits)))
        axes = tuple(sorted({*axes, *np.flatnonzero(np.ptp(sizes, 0)).tolist()}))
        whole = cls(values, np.cumsum(counts) - counts, sizes, tuple(sizes.max(0).tolist()), axes)
        return [whole[end - len(split) : end] for split, end in zip(splits, ends, strict=True)]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> "Ragged":
        return replace(self, starts=self.starts[rows], sizes=self.sizes[rows])

    def __iter__(self) -> Iterator[np.ndarray]:
        for part in self.chunks():
            pieces = np.split(part.flat(), np.cumsum(part.sizes.prod(1))[:-1])
            yield from (own.reshape(shape) for own, shape in zip(pieces, part.sizes.tolist(), strict=True))

    def chunks(self) -> Iterator["Ragged"]:
        return (self[start : start + SAMPLES_A_CHUNK] for start in range(0, len(self), SAMPLES_A_CHUNK))

    def flat(self) -> np.ndarray:
        places = ranges(self.starts, self.sizes.prod(1))
        return self.values.load(places) if isinstance(self.values, Mapped) else np.asarray(self.values)[places]

    def real(self, shape: Sequence[int]) -> np.ndarray:
        """Where the samples lie, once they are padded to this shape [N, ...]."""
        inside = np.ones((len(self), *shape), bool)
        for axis in self.axes:
            along = np.arange(shape[axis]) < self.sizes[:, axis, None]
            inside &= along.reshape(len(self), *(size if each == axis else 1 for each, size in enumerate(shape)))
        return inside

    def padded(self, filler: float, shape: Sequence[int] | None = None) -> np.ndarray:
        """By default to the largest of these samples."""
        shape = self.sizes.max(0, initial=0).tolist() if shape is None else shape
        table = np.full((len(self), *shape), filler, np.result_type(self.dtype, np.min_scalar_type(filler)))
        table[self.real(shape)] = self.flat()
        return table


Column = Features | Ragged


@dataclass(frozen=True)
class Tree:
    """The columns of N samples. It stands where an array [N] of such samples would."""

    columns: dict[TreePath, Column]
    ndim, dtype = 1, np.dtype(object)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self),)

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(column, Ragged) for column in self.columns.values())

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: np.ndarray | slice) -> "Tree":
        return Tree({path: column[rows] for path, column in self.columns.items()})

    def __iter__(self) -> Iterator[Any]:
        """Each sample as it was given: an array, or a tuple or a dictionary of them."""
        columns = [own if isinstance(own, Ragged) else np.asarray(own) for own in self.columns.values()]
        return (nested(dict(zip(self.columns, sample, strict=True))) for sample in zip(*columns, strict=True))


Stored = Features | Tree


def columns_of(samples: Stored) -> dict[TreePath, Column]:
    return samples.columns if isinstance(samples, Tree) else {(): samples}


def bytes_in_memory(samples: Stored) -> int:
    arrays = (own.values if isinstance(own, Ragged) else own for own in columns_of(samples).values())
    return sum(own.nbytes for own in arrays if isinstance(own, np.ndarray))


def nested(leaves: dict[TreePath, Any]) -> Any:
    """The tuples and dictionaries that these paths stand for."""
    if () in leaves:
        return leaves[()]
    keys = dict.fromkeys(path[0] for path in leaves)
    branches = {key: nested({path[1:]: each for path, each in leaves.items() if path[0] == key}) for key in keys}
    return tuple(branches[place] for place in range(len(keys))) if 0 in keys else branches
