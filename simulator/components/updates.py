"""A cohort's updates as a rule or an attack sees them: a matrix that no rank has to hold whole."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.custom import described, seeded
from simulator.errors import ConfigError

OfBlock = Callable[[Tensor, slice], Tensor]
"""Takes a block [K, some coordinates] of the updates, and which coordinates those are."""
Numbers = Tensor | np.ndarray | Sequence[float]


class Blocks(Protocol):
    def __call__(self, function: OfBlock) -> Iterator[Tensor]:
        """The function's result for each block, in the order of the blocks."""

    def changed(self, change: Callable[[Tensor], Tensor], is_kept: bool) -> "Blocks":
        """Those that `change` makes of these. If they are kept, that is done once, and each rank holds its own."""


class Updates:
    """K updates of d numbers each, on the host and in the cohort's order. Every rank must make the same calls.

    Each call is a pass over blocks of coordinates, which the ranks share. Sums are taken in float64.
    """

    def __init__(
        self,
        blocks: Blocks,
        shapes: dict[str, torch.Size],
        clients: np.ndarray,
        sizes: np.ndarray,
        steps: np.ndarray,
        seed: int,
        on_server: Callable[[int], dict[str, Tensor]],
    ) -> None:
        self.shapes = shapes
        """Of the parameters, in the order in which they make up the d numbers."""
        self.clients, self.sizes, self.steps = clients, sizes, steps
        """Who sent each [K], the samples that it holds, and the steps that it took."""
        self._blocks, self._on_server = blocks, on_server
        self._seed, self._passes = seed, itertools.count()

    def __len__(self) -> int:
        return len(self.clients)

    @property
    def width(self) -> int:
        """d."""
        return sum(shape.numel() for shape in self.shapes.values())

    def __getitem__(self, rows: Any) -> "Updates":
        """Some of them, by a slice, a mask or a list of places."""
        places = np.arange(len(self))[rows.numpy() if isinstance(rows, Tensor) else rows]
        if places.ndim != 1:
            raise ConfigError(
                "updates[rows]: takes a slice, a mask or a list; for one update, write updates[[k]]"
            ).by_all()
        if not len(places):
            raise ConfigError("updates[rows]: picks none of the updates").by_all()
        index = torch.from_numpy(places.copy())
        return self._changed(lambda block: block[index], self.clients[places], self.sizes[places], self.steps[places])

    def mixed(self, weights: Numbers) -> "Updates":
        """M others, `weights` [M, K] times these. Unless M is K, they have no clients (-1), and mixed sizes."""
        matrix = _checked("mixed", weights, (*np.shape(weights)[:1], len(self)))
        facts: tuple[np.ndarray, ...] = self.clients, self.sizes, self.steps
        if len(matrix) != len(self):
            facts = np.full(len(matrix), -1), matrix.numpy() @ self.sizes, matrix.numpy() @ self.steps
        return self._changed(lambda block: (matrix @ block.double()).float(), *facts, is_kept=len(matrix) < len(self))

    def matrix(self) -> Tensor:
        """All of them [K, d], on every rank."""
        return self._joined(lambda block, _: block)

    def by_coordinate(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """What `function` gives [..., b] for each block [K, b] of coordinates, joined [..., d]."""
        number = next(self._passes)

        def of_block(block: Tensor, columns: slice) -> Tensor:
            with seeded(randomness.key(self._seed, "block", number, columns.start)):
                found = function(block.clone())  # It may be kept for other passes.
            if not isinstance(found, Tensor) or found.shape[-1:] != (columns.stop - columns.start,):
                raise ConfigError(
                    f"updates.by_coordinate: for a block of shape {[len(self), columns.stop - columns.start]}, the "
                    f"function must return a tensor with a value for each column, not {described(found)}"
                )
            return found

        return self._joined(of_block)

    def mean(self) -> Tensor:
        """Their plain mean [d]."""
        return self._joined(lambda block, _: mean_of(block))

    def std(self) -> Tensor:
        """Each coordinate's standard deviation [d], with divisor K - 1. It is 0 for one update."""

        def of_block(block: Tensor, _: slice) -> Tensor:
            rows = block.double()
            return (rows.sub_(rows.mean(0)).square_().sum(0) / max(len(self) - 1, 1)).sqrt().float()

        return self._joined(of_block)

    def weighted_sum(self, weights: Numbers) -> Tensor:
        """The sum [d] of each update times its weight [K]."""
        factors = _checked("weighted_sum", weights, (len(self),))
        return self._joined(lambda block, _: (factors @ block.double()).float())

    def dot(self, vector: Numbers) -> Tensor:
        """Each one's inner product [K] with a vector [d]."""
        other = _checked("dot", vector, (self.width,))
        return self._summed(lambda block, columns: block.double() @ other[columns])

    def norms(self, center: Numbers | None = None) -> Tensor:
        """Each one's length [K], or its distance from a `center` [d]."""
        point = _checked("norms", torch.zeros(self.width) if center is None else center, (self.width,))
        return self._summed(lambda block, columns: _squares(block.double().sub_(point[columns]))).sqrt()

    def squared_distances(self) -> Tensor:
        """Between each two [K, K]."""

        def of_block(block: Tensor, _: slice) -> Tensor:
            rows = block.double()  # In which the products of float32 numbers are exact.
            products = rows @ rows.T
            return products.diagonal()[:, None] + products.diagonal() - (products + products.T)

        return self._summed(of_block).clamp_(min=0)

    def server_update(self, steps: int) -> Tensor:
        """What so many local steps on the server's own samples change in the global model [d]."""
        change = self._on_server(int(steps))
        return torch.cat([change[name].flatten() for name in self.shapes]).float().cpu()

    def _joined(self, function: OfBlock) -> Tensor:
        return torch.cat(list(self._blocks(function)), -1)

    def _summed(self, function: OfBlock) -> Tensor:
        return sum(self._blocks(function), torch.zeros((), dtype=torch.float64))

    def _changed(self, change: Callable[[Tensor], Tensor], *facts: np.ndarray, is_kept: bool = False) -> "Updates":
        other = copy.copy(self)
        other.clients, other.sizes, other.steps = facts
        other._blocks = self._blocks.changed(change, is_kept)
        return other


def _squares(rows: Tensor) -> Tensor:
    return torch.from_numpy(np.einsum("kb,kb->k", rows.numpy(), rows.numpy()))


def mean_of(rows: Tensor) -> Tensor:
    return torch.from_numpy(rows.numpy().mean(0, np.float64).astype(np.float32))


def _checked(call: str, values: Numbers, shape: tuple[int, ...]) -> Tensor:
    """A copy, in float64."""
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if tensor.shape != shape or not tensor.numel():
        raise ConfigError(f"updates.{call}: needs numbers of shape {list(shape)}, not {list(tensor.shape)}").by_all()
    return tensor.to("cpu", torch.float64, copy=True)
