"""What clients send in an exchange, and how one rank folds it in, pack by pack."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.errors import ConfigError, RunError
from simulator.kernels.program import add_digits
from simulator.models.narrowing import corner
from simulator.runtime.group import Group
from simulator.runtime.platforms import platform_of
from simulator.runtime.sums import LARGEST, NotFinite, OrderlessSum, Rows, peaks_of, values_of
from simulator.runtime.transfers import Readback, index_of, to_device


@dataclass(frozen=True)
class Message:
    """A tensor that leads with the pack's client axis, or a dictionary of them."""

    value: Tensor | dict[str, Tensor]
    counted: bool = True
    """Whether real clients would send it, so that it counts in `bytes/up`."""


@dataclass(frozen=True)
class Mean(Message):
    """Averaged over the cohort: by the samples that each client holds, unless the aggregator weighs all alike."""

    weights: Tensor | np.ndarray | Mapping[str, Tensor] | None = field(default=None, kw_only=True)
    """To average by instead: [K], or as many of a value's leading axes as wanted. Where they add up to 0, so does
    the mean. A dictionary has those of each name."""
    groups: Tensor | np.ndarray | None = field(default=None, kw_only=True)
    """Each client's group [K], a whole number. The result is then a dictionary of the groups' means."""


@dataclass(frozen=True)
class Update(Mean):
    """The change to the global weights, under the key `update`. Attacks, defences and the like act on it."""

    each: bool = field(default=False, kw_only=True)
    """Whether the server also gets every client's update as it arrives, gathered under the key `updates`."""


class Sum(Message):
    """Added up over the cohort."""


class Gather(Message):
    """Kept for each client, on the host and in the cohort's order. Meant for small values."""


Blame = Callable[[int, str], Exception]
"""The error for a client's message that is not finite, given its place in the pack and what it is."""


def refuse_infinite(rows: np.ndarray, label: str, blame: Blame) -> None:
    if not (sound := np.isfinite(rows.reshape(len(rows), -1)).all(1)).all():
        raise blame(int(sound.argmin()), f"what it sends for {label}")


class _Path(NamedTuple):
    """Where a sum belongs in the result."""

    key: str
    name: str | None
    group: int | None = None
    is_divisor: bool = False


class MessageReducer:
    """It is complete once its `readback` has waited."""

    def __init__(
        self,
        device: torch.device,
        readback: Readback,
        whole: Mapping[str, torch.Size] | None = None,
        constant: frozenset[str] = frozenset(),
        has_kernels: bool = False,
    ) -> None:
        """Where clients differ in width, `whole` has the shapes of the weights, of which each sends a corner.

        The `constant` buffers cost no bytes.
        """
        self._device, self._readback, self._whole, self._constant = device, readback, whole or {}, constant
        self._sum = OrderlessSum(device, add_digits if has_kernels else None)
        self._gathered: dict[Hashable, list[tuple[np.ndarray, np.ndarray]]] = {}

    def add(self, places: np.ndarray, shares: Tensor, messages: dict[str, Message], blame: Blame) -> int:
        """Fold in one pack, given its clients' places in the cohort and their shares of a mean. Returns its bytes."""
        terms: dict[Hashable, Any] = {}
        added, size = {}, 0

        def gather(key: str, name: str | None, is_checked: bool, values: Tensor) -> None:
            if is_checked:
                refuse_infinite(values.numpy(), name or key, blame)
            self._gathered.setdefault(_Path(key, name), []).append((places, values.numpy().copy()))

        for key, message in messages.items():
            tensors = message.value if isinstance(message.value, dict) else {None: message.value}
            for name, tensor in tensors.items():
                if tensor.shape[:1] != (len(places),):
                    raise ValueError(f"message {key!r} has shape {tuple(tensor.shape)} in a pack of {len(places)}")
                size += tensor.nbytes * (message.counted and name not in self._constant)
                if isinstance(tensor, Rows):
                    added[name or key], terms[_Path(key, name)] = tensor.values, tensor.weighted_sum(shares)
                elif isinstance(message, Gather):
                    stack = self._padded(name, tensor.detach())
                    self._readback.later(functools.partial(gather, key, name, message.counted), stack)
                else:
                    added[name or key] = tensor = to_device(tensor.detach().float(), self._device)
                    terms.update(self._terms(_Path(key, name), message, tensor, shares))
        if terms:
            self._add_up(terms, added, blame)
        return size

    def _terms(self, path: _Path, message: Message, stack: Tensor, shares: Tensor) -> Iterator[tuple[_Path, Tensor]]:
        """The pack's sums for one tensor, and what the totals are to be divided by if that is not 1."""
        summed, name = platform_of(self._device).weighted_sum, path.name
        if not isinstance(message, Mean):
            yield path, self._padded(name, summed(torch.ones_like(shares), stack))
            return
        if message.weights is None and message.groups is None and name not in self._whole:
            yield path, summed(shares, stack)
            return
        weights = shares if message.weights is None else self._weights(path, message.weights, stack)
        for group, members in _groups(path, message.groups, len(stack), self._device):
            own, factors = stack[members], weights[members]
            spread = factors.view(*factors.shape, *[1] * (own.dim() - factors.dim()))
            total, divisor = summed(factors, own) if factors.dim() == 1 else (own * spread).sum(0), spread.sum(0)
            if name in self._whole:
                total, divisor = self._padded(name, total), self._padded(name, divisor.expand_as(total).clone())
            yield path._replace(group=group), total
            yield path._replace(group=group, is_divisor=True), divisor

    def _weights(self, path: _Path, given: Any, stack: Tensor) -> Tensor:
        if isinstance(given, Mapping) and path.name not in given:
            raise ConfigError(f"message {path.key!r}: its weights= lack {path.name!r}")
        weights = torch.as_tensor(given[path.name] if isinstance(given, Mapping) else given)
        if not weights.dim() or weights.shape != stack.shape[: weights.dim()]:
            raise ConfigError(
                f"message {path.key!r}: weights= of shape {tuple(weights.shape)} are not the leading axes of "
                f"{path.name or 'its value'}, which has shape {tuple(stack.shape)}"
            )
        weights = to_device(weights.detach().float(), self._device)
        self._readback.later(functools.partial(_refuse_negative, path.key), weights.amin(), weights.amax())
        return weights

    def _padded(self, name: str | None, tensor: Tensor) -> Tensor:
        """A narrow client's tensor as a corner of the whole, whose other entries are 0."""
        if name is None or (shape := self._whole.get(name)) is None:
            return tensor
        own = tensor.shape[tensor.dim() - len(shape) :]
        whole = tensor.new_zeros(*tensor.shape[: tensor.dim() - len(shape)], *shape) if own != shape else tensor
        if whole is not tensor:
            corner(whole, own).copy_(tensor)
        return whole

    def _add_up(self, terms: dict[Hashable, Tensor], sent: dict[str, Tensor], blame: Blame) -> None:
        """`terms` are the sums over the pack of what its clients have `sent`."""

        def fold(peaks: Tensor, stacks: dict[str, Tensor]) -> None:
            try:
                self._sum.add(terms, peaks)
            except NotFinite:
                for label, stack in stacks.items():
                    refuse_infinite(stack.where(stack.abs() < LARGEST / len(stack), torch.inf).numpy(), label, blame)
                raise

        if not self._readback.is_immediate:
            # Each client's largest value is enough to find the one at fault, and lets the stacks be freed.
            sent = {label: t.reshape(len(t), -1).norm(torch.inf, 1) for label, t in sent.items() if t.numel()}
        self._readback.later(
            fold, peaks_of(terms.values()), sent, holding=sum(values_of(t).nbytes for t in terms.values())
        )

    @property
    def header(self) -> Any:
        """The small part, which every rank needs of every other before they add up the large one."""
        return self._sum.extents, self._gathered

    def total(self, group: Group, headers: list[Any]) -> dict[str, Any]:
        results: dict[Any, Tensor] = dict(self._sum.total(group, [own for own, _ in headers]))
        for path in dict.fromkeys(path for _, gathered in headers for path in gathered):
            places, values = zip(*(piece for _, gathered in headers for piece in gathered.get(path, [])), strict=True)
            results[path] = torch.from_numpy(np.concatenate(values)[np.argsort(np.concatenate(places))])
        nested: dict[Any, Any] = {}
        for path in sorted((path for path in results if not path.is_divisor), key=lambda path: path.group or 0):
            tensor, divisor = results[path], results.get(path._replace(is_divisor=True))
            *outer, last = (part for part in (path.key, path.group, path.name) if part is not None)
            within = functools.reduce(lambda level, part: level.setdefault(part, {}), outer, nested)
            within[last] = tensor if divisor is None else tensor / divisor.where(divisor != 0, 1)
        return nested


def _groups(path: _Path, groups: Any, clients: int, device: torch.device) -> list[tuple[int | None, slice | Tensor]]:
    """Each group in a pack, and its members."""
    if groups is None:
        return [(None, slice(None))]
    numbers = groups.cpu().numpy() if isinstance(groups, Tensor) else np.asarray(groups)
    if numbers.shape != (clients,) or numbers.dtype.kind not in "iub":
        raise ConfigError(
            f"message {path.key!r}: groups= must be a whole number for each of the pack's {clients} clients, "
            f"not {numbers.dtype} of shape {numbers.shape}"
        )
    return [(int(group), index_of(np.flatnonzero(numbers == group), device)) for group in np.unique(numbers)]


def _refuse_negative(key: str, least: Tensor, most: Tensor) -> None:
    if not (least >= 0 and most < torch.inf):
        raise RunError(f"message {key!r}: its weights= must be finite and at least 0, but run from {least} to {most}")
