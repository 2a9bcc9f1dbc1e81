"""One call of `fit`, laid out for steps of fixed shapes."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path

from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.stacked.optimizers import fresh_moments
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.runtime.transfers import index_of, to_device

SHARES = 0, "shares"


def rounded_up(count: int, most: int) -> int:
    """The smallest of most, most / 2, most / 4 and so on that holds `count`, so that shapes are few."""
    while most > 1 and -(-most // 2) >= count:
        most = -(-most // 2)
    return most


class Fit:
    def __init__(self, trainer: Trainer, weights: Weights, plan: Plan, options: FitOptions, may_pad: bool) -> None:
        layout, device, clients = trainer.layout, trainer.loader.device, len(plan.seeds)
        self.plan, self.options, self.may_pad, self._loader = plan, options, may_pad, trainer.loader
        self.trained = tuple(options.only or layout.parameters)
        batch = rounded_up(int(plan.count.max(initial=1)), trainer.local.batch_size) if may_pad else 1
        self._columns = -(-plan.count // batch) * batch
        """Each entry's samples, with the padding."""
        self._steps = np.bincount(plan.member, minlength=clients)
        self._by_member = np.argsort(plan.member, kind="stable")
        self.batches = trainer.step_batches(plan, options.views, int(self._columns.max(initial=1)))
        real = self.batches[0].real
        self._shares = to_device(plan.shares(real), device)

        stack = layout.stacked(weights, clients)
        taken = torch.ones(len(plan.step), dtype=torch.bool, device=device)
        self.result = FitResult(stack, torch.zeros_like(self._shares), real, taken)
        moments = options.moments or fresh_moments(trainer.local, {name: stack[name] for name in self.trained})
        scales = options.scales.tensors() if options.scales else {}
        is_dynamic = bool(options.scales and options.scales.dynamic)
        self.changing: dict[str, Any] = {"moments": moments, "scales": scales if is_dynamic else {}}
        """What a step changes for each client [K, ...], besides its weights."""
        self.changing["memory"] = options.memory
        self.constant: dict[str, Any] = {
            "scales": {} if is_dynamic else scales,
            "anchor": layout.expanded(options.anchor or weights, clients) if options.proximal else {},
            "correction": options.correction or {},
            "extras": options.client_extras,
        }
        """What a step only reads of each client [K, ...]."""

    @property
    def loss_code(self) -> Hashable:
        """The same for a loss and a gradient hook that are defined anew in each round."""
        functions: list[Any] = [getattr(each, "func", each) for each in (self.options.loss, self.options.gradient)]
        return tuple(getattr(function, "__code__", function.__class__) for function in functions)

    def kind(self) -> Hashable:
        """Equal for two fits whose steps can share their tensors and graphs."""
        own, shared = (
            tree_flatten_with_path(tree)[0] for tree in ([self.changing, self.constant], self.options.extras)
        )
        shapes = [(path, t.shape[1:], t.dtype) for path, t in own] + [(path, t.shape, t.dtype) for path, t in shared]
        return self.loss_code, self.trained, self.options.views, len(self.batches), *shapes

    def steps(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """The steps of some members, as those who go together, their entries of the plan, and their columns.

        Clients needn't keep in step. The widest batches go first, so short last batches wait for others of their size.
        """
        ends = np.cumsum(self._steps)[members]
        places = ends - self._steps[members]
        while len(training := np.flatnonzero(places < ends)):
            entries = self._by_member[places[training]]
            columns = self._columns[entries]
            going = columns == (widest := int(columns.max()))
            places[training[going]] += 1
            yield members[training[going]], entries[going], widest

    def inputs(self, entries: np.ndarray, columns: int) -> tuple[slice | Tensor, dict[tuple[int, str], Tensor]]:
        """The index of some entries on the device, and all that their step needs there, by batch and name."""
        device = self._loader.device
        index = index_of(entries, device)
        inputs = {SHARES: self._shares[index, :columns]}
        for number, batches in enumerate(self.batches):
            if self._loader.is_resident:
                cells = {name: table[index, :columns] for name, table in batches.tables.items()}
            else:
                cells = {name: t[index_of(entries, t.device), :columns] for name, t in batches.tables.items()}
                cells = {name: to_device(tensor, device) for name, tensor in batches.fetched(cells).items()}
            inputs |= {(number, name): tensor for name, tensor in cells.items()}
        return index, inputs
