"""What clients send in an exchange, and how one rank folds it in, pack by pack."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.runtime.group import Group
from simulator.runtime.platforms import platform_of
from simulator.runtime.sums import LARGEST, NotFinite, OrderlessSum, peaks_of
from simulator.runtime.transfers import Readback, to_device


@dataclass(frozen=True)
class Message:
    """A tensor that leads with the pack's client axis, or a dictionary of them."""

    value: Tensor | dict[str, Tensor]
    counted: bool = True
    """Whether real clients would send it, so that it counts in `bytes/up`."""


class Mean(Message):
    """Averaged over the cohort: by the samples that each client holds, unless the aggregator weighs all alike."""


@dataclass(frozen=True)
class Update(Mean):
    """The change to the global weights, under the key `update`. The parts of a `UpdatePipeline` act on it."""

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


class MessageReducer:
    """It is complete once its `readback` has waited."""

    def __init__(self, device: torch.device, readback: Readback) -> None:
        self._device, self._readback = device, readback
        self._sum = OrderlessSum(device)
        self._gathered: dict[Hashable, list[tuple[np.ndarray, np.ndarray]]] = {}

    def add(self, places: np.ndarray, shares: Tensor, messages: dict[str, Message], blame: Blame) -> int:
        """Fold in one pack, given its clients' places in the cohort and their shares of a mean. Returns its bytes."""
        terms: dict[Hashable, Tensor] = {}
        added, size = {}, 0

        def gather(key: str, name: str | None, is_checked: bool, values: Tensor) -> None:
            if is_checked:
                refuse_infinite(values.numpy(), name or key, blame)
            self._gathered.setdefault((key, name), []).append((places, values.numpy().copy()))

        for key, message in messages.items():
            tensors = message.value if isinstance(message.value, dict) else {None: message.value}
            for name, tensor in tensors.items():
                if tensor.shape[:1] != (len(places),):
                    raise ValueError(f"message {key!r} has shape {tuple(tensor.shape)} in a pack of {len(places)}")
                size += tensor.nbytes * message.counted
                if isinstance(message, Gather):
                    self._readback.later(functools.partial(gather, key, name, message.counted), tensor.detach())
                else:
                    added[name or key] = tensor = to_device(tensor.detach().float(), self._device)
                    factors = shares if isinstance(message, Mean) else torch.ones_like(shares)
                    terms[key, name] = platform_of(self._device).weighted_sum(factors, tensor)
        if terms:
            self._add_up(terms, added, blame)
        return size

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
        self._readback.later(fold, peaks_of(terms.values()), sent, holding=sum(t.nbytes for t in terms.values()))

    @property
    def header(self) -> Any:
        """The small part, which every rank needs of every other before they add up the large one."""
        return self._sum.extents, self._gathered

    def total(self, group: Group, headers: list[Any]) -> dict[str, Any]:
        results: dict[Any, Tensor] = dict(self._sum.total(group, [extents for extents, _ in headers]))
        for path in dict.fromkeys(path for _, gathered in headers for path in gathered):
            places, values = zip(*(piece for _, gathered in headers for piece in gathered.get(path, [])), strict=True)
            results[path] = torch.from_numpy(np.concatenate(values)[np.argsort(np.concatenate(places))])
        nested: dict[str, Any] = {}
        for (key, name), tensor in results.items():
            if name is None:
                nested[key] = tensor
            else:
                nested.setdefault(key, {})[name] = tensor
        return nested
