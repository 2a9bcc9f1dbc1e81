"""Sums of float32 tensors whose bits don't depend on the order of the terms, or on which rank holds which.

A term is written in base 2**42, on a grid that is the same for every term, and digits are added as int64, which is
exact. Places far below a tensor's largest term are left out. Which ones depends only on that largest term, so every
order of adding ends with the same places and the same digits. This is binned summation (Demmel and Nguyen, "Parallel
Reproducible Summation"). It needs no scale chosen in advance, and a usual update takes one place.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from simulator.runtime.group import Group

WIDTH = 42  # Bits a place, which leaves room for 2**22 terms.
LOWEST = -3  # Its unit is 2**-126, the smallest normal float32.
LARGEST = 2.0**127  # A term from here up could round to infinity.

# Bits kept below the largest term. A small tensor can afford many, and may need them: BatchNorm's variances follow
# the scales of the user's features.
PRECISION, SMALL_PRECISION, SMALL = 28, 84, 4096


@dataclass(frozen=True)
class Extent:
    """A tensor's shape, and the largest magnitude in any of its terms."""

    shape: tuple[int, ...]
    peak: float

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


def peaks_of(terms: Iterable[Tensor]) -> Tensor:
    """The largest magnitude in each."""
    ends = [end for term in terms for end in (term.aminmax() if term.numel() else [term.sum()] * 2)]
    return torch.stack(ends).abs().view(-1, 2).amax(1)


class OrderlessSum:
    """One rank's share of the sums of some named tensors."""

    def __init__(self, device: torch.device) -> None:
        self.extents: dict[Hashable, Extent] = {}
        self._device = device
        self._digits: dict[tuple[Hashable, int], Tensor] = {}

    def add(self, terms: dict[Hashable, Tensor], known_peaks: Tensor | None = None) -> None:
        """Add float32 tensors, which are used up. It waits for the device, unless it has their `peaks_of`."""
        if not terms:
            return
        peaks = (peaks_of(terms.values()) if known_peaks is None else known_peaks).tolist()
        if not all(peak < LARGEST for peak in peaks):
            raise NotFinite
        for (name, term), peak in zip(terms.items(), peaks, strict=True):
            places = self._widen(name, Extent(tuple(term.shape), peak)).places
            for place in places:
                unit = 2.0 ** (WIDTH * place)
                if peak < unit / 2:
                    continue
                if place == places[-1]:
                    digits = term.mul_(1 / unit).round_()
                else:
                    digits = (term * (1 / unit)).round_()
                    term.sub_(digits, alpha=unit)
                if (name, place) in self._digits:
                    self._digits[name, place] += digits.long()
                else:
                    self._digits[name, place] = digits.long()

    def total(self, group: Group, extents: Sequence[dict[Hashable, Extent]]) -> dict[Hashable, Tensor]:
        """The sums over all ranks, by one all-reduce. Every rank gives all ranks' `extents`, in their order."""
        order = {name: self._widen(name, extent) for own in extents for name, extent in own.items()}
        keys = [(name, place) for name, extent in order.items() for place in reversed(extent.places)]
        sizes = [math.prod(order[name].shape) for name, _ in keys]
        wire = torch.empty(sum(sizes), dtype=torch.int64, device=self._device)
        parts = dict(zip(keys, wire.split(sizes), strict=True)) if keys else {}
        for key, part in parts.items():
            digits = self._digits.pop(key, None)
            part.zero_() if digits is None else part.copy_(digits.reshape(-1))
        if keys:
            group.add(wire)
        sums = {name: torch.zeros(extent.shape, device=self._device) for name, extent in order.items()}
        for (name, place), part in parts.items():
            sums[name].add_(part.view(order[name].shape).float(), alpha=2.0 ** (WIDTH * place))
        return sums

    def _widen(self, name: Hashable, extent: Extent) -> Extent:
        if name not in self.extents or extent.peak > self.extents[name].peak:
            self.extents[name] = extent
        return self.extents[name]
