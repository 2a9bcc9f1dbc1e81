"""One call of `fit`, laid out for steps of a few fixed shapes."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.engine.batches.batch import Batches
from simulator.engine.batches.plan import Plan
from simulator.engine.stacked.optimizers import fresh_moments
from simulator.engine.step.loss_scales import LossScales
from simulator.engine.step.options import FitOptions
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.runtime.transfers import index_of, put, take, to_device
from simulator.torch_internals import tree_flatten, tree_unflatten

Tensors = dict[tuple[str, str], Tensor]
"""What a step has of each client [K, ...], or of all, by group and name."""
Cells = dict[tuple[int, str], Tensor]
"""What it has of each sample [K, B, ...], by batch and name."""

SHARES = -1, "shares"
SHARED = "extras"
# No batch is padded to less, unless all are shorter: another shape would cost more than those samples.
SHORTEST = 32


def rounded_up(count: int, most: int) -> int:
    """The smallest of most, most / 2, most / 4 and so on that holds `count`, so that shapes are few."""
    while most > 1 and -(-most // 2) >= count:
        most = -(-most // 2)
    return most


class Fit:
    def __init__(self, trainer: Trainer, weights: Weights, plan: Plan, options: FitOptions, on_device: bool) -> None:
        """`on_device` leaves gathering and augmenting to the step, so that a device's graph holds those too."""
        layout, device, clients = trainer.layout, trainer.loader.device, len(plan.seeds)
        self.plan, self.options, self.trainer, self.device = plan, options, trainer, device
        self.trained = tuple(options.only or layout.parameters)
        self.columns = plan.count
        """Each entry's samples, with any padding."""
        self.by_member = np.argsort(plan.member, kind="stable")
        self._prepares = not (on_device and trainer.loader.is_resident and not trainer.loader.poisoning)

        stacks, scales = layout.expanded(weights, clients), options.scales
        is_dynamic = bool(scales and scales.dynamic)
        fresh = {} if options.moments else fresh_moments(trainer.local, {n: stacks[n][:1] for n in self.trained})
        self.starts = _named(weights=stacks, moments={key: t.expand(clients, *t.shape[1:]) for key, t in fresh.items()})
        """What a step changes in a copy of its own."""
        self.in_place = _named(
            moments=options.moments or {},
            memory=options.memory,
            scales=scales.tensors() if scales and is_dynamic else {},
        )
        """What it changes in the caller's tensors."""
        (own, self._own_tree), (shared, self._shared_tree) = map(_flattened, (options.client_extras, options.extras))
        numbers = {"lr": options.lr} | ({"proximal": options.proximal} if options.proximal else {})
        self.constant = _named(
            numbers={name: torch.full((1,), float(n), device=device).expand(clients) for name, n in numbers.items()},
            scales=scales.tensors() if scales and not is_dynamic else {},
            anchor=layout.expanded(options.anchor or weights, clients) if options.proximal else {},
            correction=options.correction or {},
            client_extras=own,
            extras=shared,
        )
        self.tensors = self.starts | self.in_place | self.constant
        self.homes = {
            key: t.new_empty(t.shape) for key, t in self.starts.items() if key[0] == "weights"
        } | self.in_place
        """Where what has changed is kept. What it `starts` from is not there until a client has `begun`."""
        self.begun = np.zeros(clients, bool)
        self.begin(np.flatnonzero(np.bincount(plan.member, minlength=clients) == 0))

        batch_size, most = trainer.local.batch_size, int(plan.count.max(initial=1))
        self._unit = rounded_up(most, batch_size)
        self.batches: list[Batches] = trainer.step_batches(plan, options.views, -(-most // self._unit) * self._unit)
        self._shares = self.batches[0].shares
        trained = {name: home for (group, name), home in self.homes.items() if group == "weights"}
        taken = torch.ones(len(plan.step), dtype=torch.bool, device=device)
        self.result = FitResult(trained, torch.zeros_like(self._shares), self.batches[0].amounts, taken)

    @functools.cached_property
    def functions(self) -> tuple[object, ...]:
        """The same for a loss and a gradient hook that are defined anew in each round."""
        given = [getattr(each, "func", each) for each in (self.options.loss, self.options.gradient)]
        return tuple(getattr(function, "__code__", type(function)) for function in given)

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for two fits whose steps can share their tensors."""
        shapes = [(key, t.shape[key[0] != SHARED :], t.dtype) for key, t in self.tensors.items()]
        trees = str(self._own_tree), str(self._shared_tree)
        return self.functions, self.trained, self.options.views, len(self.batches), trees, *shapes

    def batch_shapes(self, columns: int, cells: Cells | None = None) -> tuple[tuple[int, ...], ...]:
        """Of all the tensors of one client's step with so many samples. For ragged ones, only its `cells` can tell."""
        if cells and self.trainer.loader.is_ragged:
            return tuple((columns, *tensor.shape[2:]) for tensor in cells.values())
        loader, tables = self.trainer.loader, (table for each in self.batches for table in each.tables.values())
        return tuple((columns, *shape) for shape in (loader.shape, loader.target_shape, *(t.shape[2:] for t in tables)))

    def pad(self, is_safe: Callable[[int, int], bool]) -> bool:
        """Lengthen each short batch for which `is_safe(samples, padded)`. Returns False if only refusals came."""
        rests = self.plan.count % self.trainer.local.batch_size
        padding, is_refused = np.bincount(rests).tolist(), False
        for rest in range(1, len(padding)):
            padded = rounded_up(max(rest, SHORTEST), self._unit) if padding[rest] else rest
            padding[rest] = padded - rest if padded > rest and is_safe(rest, padded) else 0
            is_refused |= 1 < rest < padded and not padding[rest]
        self.columns = self.plan.count + np.array([0, *padding[1:]])[rests]
        return any(padding[1:]) or not is_refused

    def begin(self, members: np.ndarray) -> None:
        """Give those of the members who have none yet the copies that they start from."""
        if len(members := members[~self.begun[members]]):
            index, self.begun[members] = index_of(members, self.device), True
            for key in self.homes.keys() & self.starts:
                put(self.homes[key], index, self.starts[key][index])

    def steps(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """The steps of some members, as those who go together, their entries of the plan, and their columns.

        Clients needn't keep in step. The widest batches go first, so short last batches wait for others of their size.
        """
        counts = np.bincount(self.plan.member, minlength=len(self.plan.seeds))
        ends = np.cumsum(counts)[members]
        places = ends - counts[members]
        while len(training := np.flatnonzero(places < ends)):
            entries = self.by_member[places[training]]
            columns = self.columns[entries]
            going = columns == (widest := int(columns.max()))
            places[training[going]] += 1
            yield members[training[going]], entries[going], widest

    def cells(self, entries: np.ndarray, columns: int, of_first_row: bool = False) -> Cells:
        """What the step of some entries needs of their samples, or of the data's first one, on the device."""
        index = {device: index_of(entries, device) for device in {self.device, self.batches[0].tables["rows"].device}}
        found = {SHARES: take(self._shares, index[self.device])[:, :columns]}
        for number, batches in enumerate(self.batches):
            cells = {name: take(table, index[table.device])[:, :columns] for name, table in batches.tables.items()}
            if of_first_row:
                cells["rows"] = 0 * cells["rows"]
            cells = batches.prepared(cells) if self._prepares else cells
            found |= {
                (number, name): t if t.device == self.device else to_device(t, self.device) for name, t in cells.items()
            }
        return found

    def on(self, tensors: Tensors) -> tuple[Weights, FitOptions]:
        """The weights among some other `tensors`, and the options with all else taken from there."""
        groups: dict[str, Weights] = {
            group: {} for group in ("moments", "memory", "anchor", "correction", "client_extras", SHARED)
        }
        for (group, name), tensor in tensors.items():
            groups.setdefault(group, {})[name] = tensor
        scales = self.options.scales
        return groups["weights"], replace(
            self.options,
            **groups["numbers"],  # type: ignore[arg-type]
            **{group: groups[group] for group in ("moments", "memory", "anchor", "correction")},  # type: ignore[arg-type]
            scales=scales and LossScales(**groups["scales"], dynamic=scales.dynamic),
            extras=tree_unflatten(groups[SHARED].values(), self._shared_tree) if self._shared_tree else {},
            client_extras=tree_unflatten(groups["client_extras"].values(), self._own_tree) if self._own_tree else {},
        )


def _named(**groups: Weights) -> Tensors:
    return {(group, name): tensor for group, tensors in groups.items() for name, tensor in tensors.items()}


def _flattened(extras: dict[str, object]) -> tuple[Weights, Any]:
    tensors, tree = tree_flatten(extras) if extras else ([], None)
    return {str(place): tensor for place, tensor in enumerate(tensors)}, tree
