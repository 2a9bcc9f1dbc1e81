"""The bytes that a pack's clients send and receive."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from simulator.federation.resources import RoundInfo


class Traffic:
    def __init__(self, clients: np.ndarray, info: RoundInfo, received: dict[int, Any]) -> None:
        """`received` has the tensors that have been counted, by id. The members of a cluster share it."""
        self.up = self.down = 0
        self.by_client = np.zeros(len(clients))
        self._received = received
        self._model = set(map(_whole, info.model.values())) if len(info.polled) else set()
        self._lacks_model = ~np.isin(clients, info.polled) if len(info.polled) else True

    def count(self, up: int | np.ndarray = 0, down: int | np.ndarray = 0) -> None:
        self.up += int(np.sum(up))
        self.down += int(np.sum(down))
        self.by_client += sum(size if np.ndim(size) else size / len(self.by_client) for size in (up, down))

    def receive(self, value: Any, counted: bool = True, by: np.ndarray | bool = True) -> None:
        """Count the tensors in `value` as sent to all clients, or to those marked in `by`, unless they have been."""
        sizes = np.zeros(len(self.by_client), int)
        for tensor in tree_leaves(value):
            if isinstance(tensor, Tensor | np.ndarray) and id(tensor) not in self._received:
                is_model = _whole(tensor) in self._model  # A narrower one is a view.
                sizes += tensor.nbytes * (by & (self._lacks_model if is_model else True))
                if by is True:
                    self._received[id(tensor)] = tensor
        if counted:
            self.count(down=sizes)


def _whole(tensor: Tensor | np.ndarray) -> int:
    """The id of the tensor that this one is a view of, or else its own."""
    return id(tensor._base if isinstance(tensor, Tensor) and tensor._base is not None else tensor)
