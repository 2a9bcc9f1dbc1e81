"""Passes without training, from a record of a measure on one client's chunk."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.data.tensors import Tensors, cloned, picked, tensors_of
from simulator.engine.batches.chunks import ClientChunks, MaskedMeasure, Measured
from simulator.engine.batches.loader import Loader
from simulator.engine.stacked.fronts import Fronts, Traced
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.weights import Weights
from simulator.kernels.rewrites import with_convolutions, with_products
from simulator.record.batching import run_stacked
from simulator.record.draws import NotRecordable
from simulator.record.functional import functional
from simulator.record.graph import Record
from simulator.record.padding import Padding, pads_alike
from simulator.runtime import signals
from simulator.runtime.transfers import index_of, to_device
from simulator.torch_internals import tree_flatten, tree_unflatten

# A measure is known by its record on so many samples, since it is usually a new function in each call.
SAMPLES = 8
MOST_MEASURES = 6

Chunk = tuple[Tensor, Tensor, Tensors, Tensors]
"""1 for each sample and 0 for padding; their rows; the features; and the targets."""


class _Record(NamedTuple):
    plain: Record
    stacked: Record
    alone: Record
    names: list[str]
    forks: dict[Hashable, Record]


def _are_alike(one: Record, other: Record, sizes: tuple[int, int]) -> bool:
    """What a measure makes of its mask is its own affair."""
    return pads_alike(one, other, sizes, trusted=one.inputs[:1])


class Measures:
    """Keeps the records of a trainer's latest measures, for each shape of chunk."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._known: dict[str, tuple[dict[Hashable, _Record], Padding]] = {}

    def recorded(
        self, measure: MaskedMeasure, weights: Weights, loader: Loader, fronts: Fronts | None
    ) -> "RecordedMeasure":
        """`weights` are one client's."""
        found = RecordedMeasure(self._tracer, measure, weights, loader, fronts, {}, Padding(SAMPLES, _are_alike))
        signature = self._tracer.signature(found.signature, [measure], self._known)
        self._known[signature] = self._known.pop(signature, (found.records, found.padding))
        found.records, found.padding = self._known[signature]
        if len(self._known) > MOST_MEASURES:
            del self._known[next(iter(self._known))]
        return found


@dataclass
class RecordedMeasure:
    tracer: Tracer
    measure: MaskedMeasure
    weights: Weights
    loader: Loader
    fronts: Fronts | None
    records: dict[Hashable, _Record]
    padding: Padding

    def signature(self) -> str:
        graph, names = self._traced(self._example(SAMPLES))
        return f"{graph.signature()}{names}{self.fronts and id(self.fronts)}"

    def of_one(self, rows: np.ndarray) -> dict[str, Tensor]:
        record = self._record(chunk := self._chunk(rows, torch.ones(len(rows), device=self.loader.device)))
        given = *tensors_of(chunk), *self.weights.values()
        found = run_stacked(
            record.alone, {value: t[None] for value, t in zip(record.alone.inputs, given, strict=True)}, {}
        )
        return {name: tensor[0] for name, tensor in zip(record.names, found, strict=True)}

    def of_stacks(self, weights: Weights, chunks: ClientChunks, may_pad: bool) -> Iterator[Measured]:
        """A layer whose weights the clients share takes all their samples as one batch."""
        device, shapes = self.loader.device, self.tracer.eager.layout.shapes
        for members, counts, rows in chunks.stacks(
            lambda size: may_pad and self.padding.allows(size, lambda n: self._record(self._example(n)).plain)
        ):
            signals.check()
            real = to_device((np.arange(rows.shape[1]) < counts[:, None]).astype(np.float32), device)
            stack, places = self._chunk(rows, real), index_of(members, device)
            record = self._record(picked(stack, 0))
            graph = record.alone if len(members) == 1 else record.stacked
            own = dict(zip(graph.inputs, tensors_of(stack), strict=False))
            given = dict(zip(graph.inputs[len(own) :], (weights[name] for name in shapes), strict=True))
            own |= {value: tensor[places] for value, tensor in given.items() if tensor.shape != value.shape}
            if chunks.other:
                if (key := (graph, *chunks.other)) not in record.forks:
                    inputs = dict(zip(shapes, given, strict=True))
                    record.forks[key] = graph.forked([inputs[name] for name in chunks.other])
                graph = record.forks[key]
                given |= zip(graph.inputs[-len(chunks.other) :], chunks.other.values(), strict=True)
            found = run_stacked(graph, own, {value: tensor for value, tensor in given.items() if value not in own})
            parts = (dict(zip(record.names, found[at:], strict=False)) for at in (0, len(record.names)))
            yield Measured(members.tolist(), counts.tolist(), *parts)

    def _example(self, size: int) -> Chunk:
        rows = self.loader.index(np.zeros(size, int))
        return (
            torch.ones(size, device=self.loader.device),
            to_device(rows, self.loader.device),
            *self.loader.fetch(rows),
        )

    def _chunk(self, rows: np.ndarray, real: Tensor) -> Chunk:
        if self.fronts:
            self.fronts.need(rows.ravel())
        index = self.loader.index(rows)
        return real, to_device(index, self.loader.device), *self.loader.fetch(index)

    def _of_size(self, size: int) -> Traced:
        graph = functional(self._traced(chunk := self._example(size))[0])[0]
        return graph.giving(graph.outputs), graph.inputs[2:][: len(tensors_of(chunk[2]))]

    def _record(self, chunk: Chunk) -> _Record:
        if (size := tuple(tensor.shape for tensor in tensors_of(chunk))) not in self.records:
            with self.tracer.unchanging(self.measure):
                graph, names = self._traced(chunk)
            graph, changed = functional(graph)
            if not changed.keys().isdisjoint(graph.inputs[len(size) :]):
                raise NotRecordable("it changes the module's weights")
            graph = fast = graph.giving(graph.outputs)
            if self.fronts:
                features = graph.inputs[2:][: len(tensors_of(chunk[2]))]
                fast = self.fronts.looking_up((graph, features), graph.inputs[1], self._of_size)
            fast = with_convolutions(fast) if self.tracer.kernels else fast
            self.records[size] = _Record(graph, fast, with_products(fast) if self.tracer.kernels else fast, names, {})
        return self.records[size]

    def _traced(self, chunk: Chunk) -> tuple[Record, list[str]]:
        eager, names, (tensors, form) = self.tracer.eager, list[str](), tree_flatten(cloned(chunk))
        weights = [self.weights[name].clone(memory_format=torch.contiguous_format) for name in eager.layout.shapes]

        @torch.no_grad()
        def measured(*given: Tensor) -> list[Tensor]:
            real, _, x, y = tree_unflatten(given[: len(tensors)], form)
            with eager.on(dict(zip(eager.layout.shapes, given[len(tensors) :], strict=True))):
                found = self.measure(eager.module, x, y, real)
                names[:] = found
                return [tensor.detach() for tensor in found.values()]

        graph = self.tracer.record(measured, [*tensors, *weights])
        if any(call.name == "rand" for call in graph.calls):
            raise NotRecordable("it draws random numbers")
        if eager.module.training:
            raise NotRecordable("it takes the module out of evaluation mode")
        return graph, names
