"""Sums of float32 tensors whose bits don't depend on the order of the terms, or on which rank holds which.

A term is written in base 2**42, on a grid that is the same for every term, and digits are added as int64, which is
exact. Places far below a tensor's largest term are left out. Which ones depends only on that largest term, so every
order of adding ends with the same places and the same digits. This is binned summation (Demmel and Nguyen, "Parallel
Reproducible Summation"). It needs no scale chosen in advance, and a usual update takes one place.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simulator.runtime.group import Group
from simulator.runtime.transfers import to_device

WIDTH = 42  # Bits a place, which leaves room for 2**22 terms.
LOWEST = -3  # Its unit is 2**-126, the smallest normal float32.
LARGEST = 2.0**127  # A term from here up could round to infinity.

# Bits kept below the largest term. A small tensor can afford many, and may need them: BatchNorm's variances follow
# the scales of the user's features.
PRECISION, SMALL_PRECISION, SMALL = 28, 84, 4096


AddDigits = Callable[[Tensor, Tensor, int, bool], None]


@dataclass(frozen=True)
class Rows:
    """A table that is 0 but for some rows, or a stack of such tables. A row that is named twice has the sum."""

    index: np.ndarray
    """[R] or [K, R]."""
    values: Tensor
    """[R, width] or [K, R, width]."""
    shape: tuple[int, ...]
    """Of the whole."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.values.itemsize

    def added_to(self, tables: Tensor) -> Tensor:
        """For a stack. `tables` are shared or each client's own, and stay as they are."""
        index = to_device(self.index, self.values.device)[..., None].expand_as(self.values)
        return tables.expand(self.shape).scatter_add(1, index, self.values)

    def weighted_sum(self, factors: Tensor) -> "Rows":
        """Of a stack, which is used up. The clients are added in their order."""
        is_named = np.zeros(self.shape[1], bool)
        is_named[self.index] = True
        places = to_device((np.cumsum(is_named) - 1)[self.index], self.values.device)
        total = self.values.new_zeros(int(is_named.sum()), self.shape[2])
        total.index_add_(0, places.flatten(), self.values.mul_(factors[:, None, None]).flatten(0, 1))
        return Rows(np.flatnonzero(is_named), total, self.shape[1:])


def values_of(term: Tensor | Rows) -> Tensor:
    return term.values if isinstance(term, Rows) else term


@dataclass(frozen=True)
class Extent:
    """A tensor's shape, and the largest magnitude in any of its terms."""

    shape: tuple[int, ...]
    peak: float
    rows: np.ndarray | None = None
    """If its terms are `Rows`, those that any of them has."""

    @property
    def held(self) -> tuple[int, ...]:
        """The shape of its digits."""
        return self.shape if self.rows is None else (len(self.rows), *self.shape[1:])

    @property
    def places(self) -> range:
        """From the highest down. A digit in place p stands for 2 ** (WIDTH * p)."""
        if not self.peak:
            return range(0)
        bits = math.frexp(self.peak)[1]
        precision = SMALL_PRECISION if math.prod(self.shape) <= SMALL else PRECISION
        return range(bits // WIDTH, max((bits - precision) // WIDTH, LOWEST) - 1, -1)


class NotFinite(ArithmeticError):
    pass


def peaks_of(terms: Iterable[Tensor | Rows]) -> Tensor:
    """The largest magnitude in each."""
    ends = [end for term in map(values_of, terms) for end in (term.aminmax() if term.numel() else [term.sum()] * 2)]
    return torch.stack(ends).abs().view(-1, 2).amax(1)


def _add_digits(digits: Tensor, numbers: Tensor, exponent: int, keeps_rest: bool) -> None:
    """Add the numbers, as whole multiples of 2 ** exponent. With `keeps_rest`, what that leaves stays in them."""
    whole = (numbers * 2.0**-exponent if keeps_rest else numbers.mul_(2.0**-exponent)).round_()
    if keeps_rest:
        numbers.sub_(whole, alpha=2.0**exponent)
    digits += whole.long()


class OrderlessSum:
    """One rank's share of the sums of some named tensors."""

    def __init__(self, device: torch.device, add_digits: AddDigits | None = None) -> None:
        """`add_digits` may be a faster way to the same digits."""
        self.extents: dict[Hashable, Extent] = {}
        self._device, self._add_digits = device, add_digits or _add_digits
        self._digits: dict[tuple[Hashable, int], list[tuple[np.ndarray | None, Tensor]]] = defaultdict(list)
        """By name and place: one tensor, or one for each term of `Rows`."""

    def add(self, terms: Mapping[Hashable, Tensor | Rows], known_peaks: Tensor | None = None) -> None:
        """Add float32 tensors, which are used up. It waits for the device, unless it has their `peaks_of`."""
        if not terms:
            return
        peaks = (peaks_of(terms.values()) if known_peaks is None else known_peaks).tolist()
        if not all(peak < LARGEST for peak in peaks):
            raise NotFinite
        for (name, term), peak in zip(terms.items(), peaks, strict=True):
            rows, values = term.index if isinstance(term, Rows) else None, values_of(term).contiguous()
            places = self._widen(name, Extent(tuple(term.shape), peak, rows)).places
            for place in (place for place in places if peak >= 2.0 ** (WIDTH * place) / 2):
                if rows is not None or not self._digits[name, place]:
                    self._digits[name, place].append((rows, torch.zeros_like(values, dtype=torch.int64)))
                self._add_digits(self._digits[name, place][-1][1], values, WIDTH * place, place != places[-1])

    def total(self, group: Group, extents: Sequence[dict[Hashable, Extent]]) -> dict[Hashable, Tensor]:
        """The sums over all ranks, by one all-reduce. Every rank gives all ranks' `extents`, in their order."""
        order = {name: self._widen(name, extent) for own in extents for name, extent in own.items()}
        keys = [(name, place) for name, extent in order.items() for place in reversed(extent.places)]
        sizes = [math.prod(order[name].held) for name, _ in keys]
        wire = torch.empty(sum(sizes), dtype=torch.int64, device=self._device)
        parts = {key: part.view(order[key[0]].held) for key, part in zip(keys, wire.split(sizes or [0]), strict=False)}
        for key, part in parts.items():
            own, everyones = self._digits.pop(key, []), order[key[0]].rows
            part.copy_(own.pop()[1]) if own and everyones is None else part.zero_()
            for rows, digits in own:
                part.index_add_(0, to_device(np.searchsorted(everyones, rows), self._device), digits)  # type: ignore[arg-type]
        if keys:
            group.add(wire)
        sums: dict[Hashable, Tensor] = {}
        for (name, place), part in parts.items():
            term = part.float().mul_(2.0 ** (WIDTH * place))
            sums[name] = sums[name].add_(term) if name in sums else term
        for name, extent in order.items():
            if name not in sums:
                sums[name] = torch.zeros(extent.shape, device=self._device)
            elif extent.rows is not None:
                whole = torch.zeros(extent.shape, device=self._device)
                sums[name] = whole.index_copy_(0, to_device(extent.rows, self._device), sums[name])
        return {name: sums[name] for name in order}

    def _widen(self, name: Hashable, extent: Extent) -> Extent:
        known = self.extents.setdefault(name, extent)
        if known is not extent and (extent.peak > known.peak or extent.rows is not None):
            rows = None if extent.rows is None else np.union1d(known.rows, extent.rows)  # type: ignore[arg-type]
            self.extents[name] = Extent(extent.shape, max(known.peak, extent.peak), rows)
        return self.extents[name]
