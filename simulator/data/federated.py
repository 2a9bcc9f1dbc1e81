"""A data set as training sees it: arrays and a client index, with no object for any one client."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Split:
    """Features [N, ...], class numbers [N], and each sample's client [N], which is -1 where it has none."""

    x: np.ndarray
    y: np.ndarray
    owner: np.ndarray


@dataclass(frozen=True)
class FederatedData:
    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray
    """Client k trains on `rows[offsets[k] : offsets[k + 1]]` of `x` and `y`, in the source's order."""
    offsets: np.ndarray
    held_out: dict[str, Split]
    """`val` and `test`, where they exist."""
    labels: np.ndarray
    """The source's label for each class number."""
    names: np.ndarray
    """The id by which the user knows each client."""
    scaling: tuple[np.ndarray, np.ndarray] | None
    """A model gets (x - shift) / divisor. Applying that to each batch lets images stay bytes."""
    keep_integers: bool = False
    """Whether integer features reach the model as integers, to be looked up in an embedding."""

    @property
    def clients(self) -> int:
        return len(self.offsets) - 1

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return self.offsets[clients + 1] - self.offsets[clients]

    def with_labels_as_classes(self, classes: int) -> "FederatedData":
        """The same data for a model whose outputs are numbered by the source's own whole-number labels."""
        held_out = {name: replace(split, y=self.labels[split.y]) for name, split in self.held_out.items()}
        return replace(self, y=self.labels[self.y], held_out=held_out, labels=np.arange(classes))

    @cached_property
    def split_hash(self) -> str:
        """Equal for two runs if their clients hold the same rows and labels."""
        digest = hashlib.sha256()
        held_out = [array for split in self.held_out.values() for array in (split.y, split.owner)]
        for array in (self.y, self.rows, self.offsets, *held_out):
            digest.update(np.ascontiguousarray(array, "<i8").data)
        return digest.hexdigest()[:16]
