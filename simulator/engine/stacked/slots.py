"""The tensors that a recorded step works on. They last from fit to fit, since a replay always uses the same memory.

A client is copied into a slot to train, and out again when it finishes or must wait. A step is as wide as one of a few
fixed widths. The spare slots within that width hold some client's copy, and are never read.
"""

import numpy as np

from simulator.engine.stacked.fit import SHARED, Fit, Tensors
from simulator.runtime.transfers import index_of, put


class Slots:
    """For one kind of fit."""

    def __init__(self, fit: Fit, capacity: int) -> None:
        self.capacity = capacity
        self.changing = {key: _label(*key, fit) for key in (*fit.starts, *fit.in_place)}
        """What a step changes, each with a name for those of like units."""
        self.tensors = {
            key: tensor.new_empty(tensor.shape if key[0] == SHARED else (capacity, *tensor.shape[1:]))
            for key, tensor in fit.tensors.items()
        }
        self._members = np.zeros(0, int)
        """Whom the first slots hold."""

    def load(self, tensors: Tensors, members: np.ndarray, width: int) -> "Slots":
        """Copy these members into the first slots, and the first of them into the others up to `width`."""
        index = index_of(
            np.append(members, members[:1].repeat(width - len(members))), next(iter(tensors.values())).device
        )
        for key, slots in self.tensors.items():
            slots.copy_(tensors[key]) if key[0] == SHARED else slots[:width].copy_(tensors[key][index])
        self._members = self._members[:0]
        return self

    def hold(self, fit: Fit, members: np.ndarray, width: int) -> None:
        """Have the first slots hold these members. Whoever else they held is copied back to the fit's `homes`."""
        count = len(members)
        if self.capacity > 1:  # A client may have to wait, and its fresh moments with it.
            fit.homes |= {key: t.new_empty(t.shape) for key, t in fit.starts.items() if key not in fit.homes}
        kept = count if np.array_equal(self._members[:count], members) else 0
        if len(leaving := self._members[kept:]):
            index, fit.begun[leaving] = index_of(leaving, fit.device), True
            for key, home in fit.homes.items():
                put(home, index, self.tensors[key][kept : kept + len(leaving)])
        if count > kept and fit.begun[members].any():
            fit.begin(members)
            self.load(fit.tensors | fit.homes, members, width)
        elif count > kept:
            self.load(fit.tensors, members, width)
        self._members = members

    def forget(self) -> None:
        """For a new fit, after one that may have been cut short."""
        self._members = self._members[:0]

    def narrowed(self, width: int) -> Tensors:
        return {key: slots if key[0] == SHARED else slots[:width] for key, slots in self.tensors.items()}


def _label(group: str, name: str, fit: Fit) -> str:
    if group == "moments":
        return f"optimiser's {name.partition('/')[0]}"
    return "buffers" if group == "weights" and name in fit.trainer.layout.buffers else group
