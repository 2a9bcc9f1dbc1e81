"""The bytes that a pack's clients send and receive."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from simulator.federation.ledger import Ledger
from simulator.federation.resources import RoundInfo
from simulator.torch_internals import base_of, tree_leaves


class Traffic:
    def __init__(self, ledger: Ledger, info: RoundInfo, received: dict[int, Any]) -> None:
        """`received` has the tensors that have been counted, by id. The members of a cluster share it."""
        self.up = self.down = 0
        self.names: set[object] = set()
        """The keys under which tensors have been received."""
        self.is_declared = False
        """Whether the algorithm has said itself what the clients receive."""
        self.ledger, self._received, self._constant = ledger, received, info.constant
        received.update((id(info.model[name]), info.model[name]) for name in info.constant if name in info.model)
        self._model = set(map(_whole, info.model.values())) if len(info.polled) else set()
        self._lacks_model = ~np.isin(ledger.clients, info.polled) if len(info.polled) else True

    def count(self, up: int | np.ndarray = 0, down: int | np.ndarray = 0) -> None:
        self.up += _added(self.ledger.up, up)
        self.down += _added(self.ledger.down, down)

    def receive(self, value: Any, counted: bool = True, by: np.ndarray | bool = True) -> None:
        """Count the tensors in `value` as sent to all clients, or to those marked in `by`, unless they have been."""
        sizes: Any = 0
        for name, tensor in _named(value):
            self.names.add(name)
            if id(tensor) not in self._received and name not in self._constant:
                is_model = _whole(tensor) in self._model  # A narrower one is a view.
                sizes = sizes + tensor.nbytes * (by & (self._lacks_model if is_model else True))
                if by is True:
                    self._received[id(tensor)] = tensor
        if counted:
            self.count(down=sizes if isinstance(sizes, np.ndarray) else sizes * len(self.ledger.clients))


def _added(each: np.ndarray, size: int | np.ndarray) -> int:
    """Add each client's bytes, or its share of a total. Returns the total."""
    if isinstance(size, int) or not np.ndim(size):
        each += size / len(each)
        return int(size)
    each += size
    return int(np.sum(size))


def _named(value: Any, name: object = None) -> Iterator[tuple[object, Tensor | np.ndarray]]:
    """Each tensor, with the key that it stands under."""
    if isinstance(value, Tensor | np.ndarray):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else ((name, item) for item in value):
            yield from _named(item, key)
    else:
        yield from ((name, leaf) for leaf in tree_leaves(value) if isinstance(leaf, Tensor | np.ndarray))


def _whole(tensor: Tensor | np.ndarray) -> int:
    """The id of the tensor that this one is a view of, or else its own."""
    return id(base_of(tensor) if isinstance(tensor, Tensor) and base_of(tensor) is not None else tensor)
