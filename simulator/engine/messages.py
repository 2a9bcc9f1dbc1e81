"""What clients send in an exchange, and how one rank folds it in, pack by pack."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.engine.sums import LARGEST, NotFinite, OrderlessSum
from simulator.runtime.group import Group


@dataclass(frozen=True)
class Message:
    """A tensor that leads with the pack's client axis, or a dictionary of them."""

    value: Tensor | dict[str, Tensor]
    counted: bool = True
    """Whether real clients would send it, so that it counts in `bytes/up`."""


class Mean(Message):
    """Averaged over the cohort: by the samples that each client holds, unless the aggregator weighs all alike."""


class Update(Mean):
    """The change to the global weights, under the key `update`. The parts of a `Route` act on it."""


class Sum(Message):
    """Added up over the cohort."""


class Gather(Message):
    """Kept for each client, on the host and in the cohort's order. Meant for small values."""


class BadMessage(ArithmeticError):
    """A client's message is not finite. Its arguments are the client's place in the pack, and the tensor's name."""


class Inbox:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sum = OrderlessSum(device)
        self._gathered: dict[Hashable, list[tuple[np.ndarray, np.ndarray]]] = {}

    def add(self, places: np.ndarray, shares: np.ndarray, messages: dict[str, Message]) -> int:
        """Fold in one pack, given its clients' places in the cohort and their shares of a mean. Returns its bytes."""
        mean = torch.from_numpy(shares.astype(np.float32)).to(self._device)
        terms: dict[Hashable, Tensor] = {}
        sent, size = {}, 0
        for key, message in messages.items():
            tensors = message.value if isinstance(message.value, dict) else {None: message.value}
            for name, tensor in tensors.items():
                if tensor.shape[:1] != (len(places),):
                    raise ValueError(f"message {key!r} has shape {tuple(tensor.shape)} in a pack of {len(places)}")
                sent[name or key] = tensor = tensor.detach()
                size += tensor.nbytes * message.counted
                if isinstance(message, Gather):
                    values = tensor.cpu().numpy().copy()
                    if message.counted and not (sound := np.isfinite(values.reshape(len(places), -1)).all(1)).all():
                        raise BadMessage(int(sound.argmin()), name or key)
                    self._gathered.setdefault((key, name), []).append((places, values))
                else:
                    factors = mean if isinstance(message, Mean) else torch.ones_like(mean)
                    terms[key, name] = torch.tensordot(factors, tensor.to(self._device, torch.float32), 1)
        try:
            self._sum.add(terms)
        except NotFinite:
            for label, tensor in sent.items():
                small = (tensor.reshape(len(places), -1).abs() < LARGEST / len(places)).all(1)
                if not small.all():
                    raise BadMessage(int(small.int().argmin()), label) from None
            raise
        return size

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
