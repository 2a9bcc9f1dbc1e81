"""The tensors that last from fit to fit, since a graph always works on the same memory.

A client is copied into a slot to train, and out again when it finishes or must wait. A step is as wide as one of a few
fixed widths. The spare slots within that width hold some client's copy, at a learning rate of 0, and are never read.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from simulator.engine.captured.fit import Fit
from simulator.engine.loss_scales import LossScales
from simulator.engine.options import FitOptions
from simulator.engine.weights import Weights
from simulator.runtime.transfers import index_of


class Slots:
    """For one kind of fit. The `weights` [capacity, ...] serve all kinds."""

    def __init__(self, weights: Weights, fit: Fit) -> None:
        first = next(iter(weights.values()))
        self.capacity, self._device = len(first), first.device

        def slots(tensor: Tensor) -> Tensor:
            return tensor.new_zeros(self.capacity, *tensor.shape[1:])

        self._weights = weights
        self._changing, self._constant = tree_map(slots, fit.changing), tree_map(slots, fit.constant)
        self._extras = tree_map(lambda tensor: tensor.new_zeros(tensor.shape), fit.options.extras)
        self._lr, self._proximal = torch.zeros(self.capacity, device=self._device), torch.zeros((), device=self._device)
        self._members = np.zeros(0, int)
        """Whom the first slots hold."""

    def begin(self, fit: Fit) -> None:
        self._members = self._members[:0]
        self._proximal.fill_(fit.options.proximal)
        for own, given in zip(tree_leaves(self._extras), tree_leaves(fit.options.extras), strict=True):
            own.copy_(given)

    def hold(self, fit: Fit, members: np.ndarray, width: int) -> None:
        """Have the first slots hold these members. Whoever else they held is copied back into the fit's tensors."""
        count = len(members)
        kept = count if np.array_equal(self._members[:count], members) else 0
        if kept == count == len(self._members):
            return
        pairs = [(slots, fit.result.weights[name]) for name, slots in self._weights.items()]
        pairs += zip(tree_leaves(self._changing), tree_leaves(fit.changing), strict=True)
        if len(leaving := self._members[kept:]):
            index = index_of(leaving, self._device)
            for slots, home in pairs:
                home[index] = slots[kept : kept + len(leaving)]
        if count > kept:
            index = index_of(members, self._device)
            for slots, home in (*pairs, *zip(tree_leaves(self._constant), tree_leaves(fit.constant), strict=True)):
                slots[:count] = home[index]
                if count < width:
                    slots[count:width] = slots[:1]
            self._lr[:count].fill_(fit.options.lr)
        if 0 < count < self.capacity:
            self._lr[count:].zero_()
        self._members = members

    def changing(self, width: int) -> list[list[Tensor]]:
        """What a step of this width changes: the weights, the optimisers' state, loss scales and a hook's memory."""
        return [[slots[:width] for slots in tree_leaves(tree)] for tree in (self._weights, *self._changing.values())]

    def narrowed(self, options: FitOptions, width: int) -> tuple[Weights, FitOptions]:
        """The weights in the first slots, and the options with all that may change taken from there."""
        trees: Any = tree_map(lambda slots: slots[:width], (self._weights, self._changing, self._constant))
        weights, changing, constant = trees
        return weights, replace(
            options,
            lr=self._lr[:width],
            proximal=self._proximal if constant["anchor"] else 0.0,
            anchor=constant["anchor"],
            moments=changing["moments"],
            memory=changing["memory"],
            scales=options.scales
            and LossScales(**changing["scales"], **constant["scales"], dynamic=options.scales.dynamic),
            correction=constant["correction"],
            extras=self._extras,
            client_extras=constant["extras"],
        )
