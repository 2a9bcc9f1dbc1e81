"""Passes without training, from a record of a measure on one client's chunk."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.data.tensors import Tensors, cloned, count_of, picked, tensors_of
from simulator.engine.batches.chunks import ClientChunks, MaskedMeasure, Measured
from simulator.engine.batches.loader import Loader
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.weights import Weights
from simulator.kernels.rewrites import with_pooled_convolutions, with_products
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

Chunk = tuple[Tensor, Tensors, Tensors]
"""1 for each sample and 0 for padding; the features; and the targets."""


class _Record(NamedTuple):
    plain: Record
    stacked: Record
    alone: Record
    names: list[str]


def _are_alike(one: Record, other: Record, sizes: tuple[int, int]) -> bool:
    """What a measure makes of its mask is its own affair."""
    return pads_alike(one, other, sizes, trusted=one.inputs[:1])


class Measures:
    """Keeps the records of a trainer's latest measures, for each shape of chunk."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._known: dict[str, tuple[dict[Hashable, _Record], Padding]] = {}

    def recorded(self, measure: MaskedMeasure, weights: Weights, loader: Loader) -> "RecordedMeasure":
        """`weights` are one client's."""
        found = RecordedMeasure(self._tracer, measure, weights, loader, {}, Padding(SAMPLES, _are_alike))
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
    records: dict[Hashable, _Record]
    padding: Padding

    def signature(self) -> str:
        graph, names = self._traced(self._example(SAMPLES))
        return f"{graph.signature()}{names}"

    def of_one(self, x: Tensors, y: Tensors) -> dict[str, Tensor]:
        record = self._record(chunk := (torch.ones(count_of(x), device=self.loader.device), x, y))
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
            stack, places = (real, *self.loader.fetch(self.loader.index(rows))), index_of(members, device)
            record = self._record(picked(stack, 0))
            graph = record.alone if len(members) == 1 else record.stacked
            own = dict(zip(graph.inputs, tensors_of(stack), strict=False))
            given = dict(zip(graph.inputs[len(own) :], (weights[name] for name in shapes), strict=True))
            own |= {value: tensor[places] for value, tensor in given.items() if tensor.shape != value.shape}
            found = run_stacked(graph, own, {value: tensor for value, tensor in given.items() if value not in own})
            yield Measured(members.tolist(), counts.tolist(), dict(zip(record.names, found, strict=True)))

    def _example(self, size: int) -> Chunk:
        return torch.ones(size, device=self.loader.device), *self.loader.fetch(self.loader.index(np.zeros(size, int)))

    def _record(self, chunk: Chunk) -> _Record:
        if (size := tuple(tensor.shape for tensor in tensors_of(chunk))) not in self.records:
            with self.tracer.unchanging(self.measure):
                graph, names = self._traced(chunk)
            graph, changed = functional(graph)
            if not changed.keys().isdisjoint(graph.inputs[len(size) :]):
                raise NotRecordable("it changes the module's weights")
            graph = graph.giving(graph.outputs)
            fast = with_pooled_convolutions(graph) if self.tracer.kernels else graph
            self.records[size] = _Record(graph, fast, with_products(fast) if self.tracer.kernels else fast, names)
        return self.records[size]

    def _traced(self, chunk: Chunk) -> tuple[Record, list[str]]:
        eager, names, (tensors, form) = self.tracer.eager, list[str](), tree_flatten(cloned(chunk))
        weights = [self.weights[name].clone(memory_format=torch.contiguous_format) for name in eager.layout.shapes]

        @torch.no_grad()
        def measured(*given: Tensor) -> list[Tensor]:
            real, x, y = tree_unflatten(given[: len(tensors)], form)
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
