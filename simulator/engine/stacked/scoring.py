"""Passes without training, from a record of a measure on one client's chunk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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

# A measure is known by its record on so many samples, since it is usually a new function in each call.
SAMPLES = 8
MOST_MEASURES = 6


class _Record(NamedTuple):
    plain: Record
    stacked: Record
    alone: Record
    names: list[str]


def _are_alike(one: Record, other: Record, sizes: tuple[int, int]) -> bool:
    """What a measure makes of its mask is its own affair."""
    return pads_alike(one, other, sizes, trusted=one.inputs[2:3])


class Measures:
    """Keeps the records of a trainer's latest measures, for each size of chunk."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._known: dict[str, tuple[dict[int, _Record], Padding]] = {}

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
    records: dict[int, _Record]
    padding: Padding

    def signature(self) -> str:
        graph, names = self._traced(SAMPLES)
        return f"{graph.signature()}{names}"

    def of_one(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        record = self._record(len(x))
        given = x, y, torch.ones(len(x), device=x.device), *self.weights.values()
        found = run_stacked(
            record.alone, {value: t[None] for value, t in zip(record.alone.inputs, given, strict=True)}, {}
        )
        return {name: tensor[0] for name, tensor in zip(record.names, found, strict=True)}

    def of_stacks(self, weights: Weights, chunks: ClientChunks, may_pad: bool) -> Iterator[Measured]:
        """A layer whose weights the clients share takes all their samples as one batch."""
        device, shapes = self.loader.device, self.tracer.eager.layout.shapes
        for members, counts, rows in chunks.stacks(
            lambda size: may_pad and self.padding.allows(size, lambda n: self._record(n).plain)
        ):
            signals.check()
            record, places = self._record(rows.shape[1]), index_of(members, device)
            real = to_device((np.arange(rows.shape[1]) < counts[:, None]).astype(np.float32), device)
            graph = record.alone if len(members) == 1 else record.stacked
            given = dict(zip(graph.inputs[3:], (weights[name] for name in shapes), strict=True))
            own = dict(zip(graph.inputs, (*self.loader.fetch(self.loader.index(rows)), real), strict=False))
            own |= {value: tensor[places] for value, tensor in given.items() if tensor.shape != value.shape}
            found = run_stacked(graph, own, {value: tensor for value, tensor in given.items() if value not in own})
            yield Measured(members.tolist(), counts.tolist(), dict(zip(record.names, found, strict=True)))

    def _record(self, size: int) -> _Record:
        if size not in self.records:
            with self.tracer.unchanging(self.measure):
                graph, names = self._traced(size)
            graph, changed = functional(graph)
            if not changed.keys().isdisjoint(graph.inputs[3:]):
                raise NotRecordable("it changes the module's weights")
            graph = graph.giving(graph.outputs)
            fast = with_pooled_convolutions(graph) if self.tracer.kernels else graph
            self.records[size] = _Record(graph, fast, with_products(fast) if self.tracer.kernels else fast, names)
        return self.records[size]

    def _traced(self, size: int) -> tuple[Record, list[str]]:
        eager, names = self.tracer.eager, list[str]()
        x, y = self.loader.fetch(self.loader.index(np.zeros(size, int)))
        weights = [self.weights[name].clone(memory_format=torch.contiguous_format) for name in eager.layout.shapes]

        @torch.no_grad()
        def measured(x: Tensor, y: Tensor, real: Tensor, *own: Tensor) -> list[Tensor]:
            with eager.on(dict(zip(eager.layout.shapes, own, strict=True))):
                found = self.measure(eager.module, x, y, real)
                names[:] = found
                return [tensor.detach() for tensor in found.values()]

        graph = self.tracer.record(measured, [x, y, torch.ones(size, device=x.device), *weights])
        if any(call.name == "rand" for call in graph.calls):
            raise NotRecordable("it draws random numbers")
        if eager.module.training:
            raise NotRecordable("it takes the module out of evaluation mode")
        return graph, names
