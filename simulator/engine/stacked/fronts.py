"""A model's frozen front, computed once for each sample.

The front of a record is what follows from the features and frozen weights alone: no weight that can change, no buffer
and no draw flows into it. If it keeps the samples apart, a look-up by row can take its place. Rows are computed when
first needed, in fixed chunks, so their bits don't depend on who needed them first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from simulator.data.tensors import tensors_of
from simulator.engine.batches.loader import Loader
from simulator.kernels.rewrites import with_convolutions, with_products
from simulator.record.batching import run_stacked
from simulator.record.graph import Call, Record, Value, memory_of
from simulator.record.padding import pads_alike
from simulator.record.recorder import unrecorded
from simulator.runtime.transfers import to_device
from simulator.torch_internals import version_of

CHUNK = 32
MOST_BYTES = 2**30
"""Of a split's results in one process."""
LEAST_SHARE = 0.2  # Of a record's multiplications.

Traced = tuple[Record, Sequence[Value]]
"""A functional record, and those of its inputs that are the features."""


def front_of(graph: Record, features: Sequence[Value], module: nn.Module) -> Record | None:
    """As a record of its own, if it is worth keeping. Its outputs are what the rest of the graph takes of it."""
    varying, of_features, makers = set(graph.inputs) - set(features), set(features), graph.producers()
    needed, frozen = dict[Value, None](), {memory_of(weight)[0] for weight in module.parameters()}
    # Any other tensor from outside may change unseen.
    varying.update(value for value in graph.constants if value.storage not in frozen and not value.is_literal)

    def need(value: Value) -> None:
        while value in of_features and value in makers and makers[value].operator.is_view:
            value = makers[value].inputs[0]
        if value in of_features and value in makers:
            needed[value] = None

    for call in graph.calls:
        if call.name == "rand" or not varying.isdisjoint(call.inputs):
            varying.update(filter(None, call.outputs))
            for value in call.inputs:
                need(value)
        elif not of_features.isdisjoint(call.inputs):
            of_features.update(filter(None, call.outputs))
    for value in graph.outputs:
        need(value)
    front = replace(graph.giving(list(needed)), inputs=list(features))
    return front if _products(front) >= max(LEAST_SHARE * _products(graph), 1) else None


def _products(graph: Record) -> int:
    def of(call: Call) -> int:
        if call.name.startswith("convolution"):
            given = call.named()
            return math.prod((given.get("grad_output") or call.output).shape + given["weight"].shape[1:])
        is_product = call.name in ("mm", "addmm", "bmm", "baddbmm")
        return math.prod(call.output.shape) * call.args[-2].shape[-1] if is_product else 0

    return sum(map(of, graph.calls))


def _are_alike(one: Record, other: Record, sizes: tuple[int, int]) -> bool:
    outputs = [list(map(each.numbering(), each.outputs)) for each in (one, other)]
    by_sample = all(value.shape[:1] == sizes[:1] for value in one.outputs)
    return by_sample and outputs[0] == outputs[1] and pads_alike(one, other, sizes)


@dataclass
class _Kept:
    front: Record
    tables: list[Tensor]
    """For each output, every row's numbers [N, ...]."""
    is_done: np.ndarray
    """By chunk."""
    versions: Sequence[int] = ()
    """Of the frozen weights that those were computed with."""


class Fronts:
    """For one loader, whose features must be the same whenever a row is fetched."""

    def __init__(self, module: nn.Module, loader: Loader, kernels: bool) -> None:
        self._module = module
        self._frozen = [weight for weight in module.parameters() if not weight.requires_grad]
        self._loader, self._kernels, self._kept = loader, kernels, dict[str, _Kept]()
        self._order = loader.rows_by_client()
        self._chunk_of, self._rows = np.argsort(self._order) // CHUNK, self._order[:0]

    def need(self, rows: np.ndarray) -> None:
        """Call it before any record looks these up."""
        self._rows = rows
        for kept in self._kept.values():
            self._fill(kept)

    def looking_up(self, traced: Traced, rows: Value, trace: Callable[[int], Traced]) -> Record:
        """The record with a look-up of its `rows` for a front. `trace` records the same function on so many samples."""
        graph, size = traced[0], rows.shape[0]
        if (own := front_of(*traced, self._module)) is None or (usual := front_of(*trace(CHUNK), self._module)) is None:
            return graph
        other, sizes = (
            (own, (CHUNK, size)) if size != CHUNK else (front_of(*trace(CHUNK - 1), self._module), (CHUNK, CHUNK - 1))
        )
        if other is None or not _are_alike(usual, other, sizes) or (kept := self._kept_for(usual)) is None:
            return graph
        calls = []
        for value, table in zip(own.outputs, kept.tables, strict=True):
            stored = replace(value, shape=tuple(table.shape), stride=(), constant=table, identity=id(table))
            found = replace(value, shape=(size, table.shape[1]), stride=())
            calls.append(Call(torch.ops.aten.embedding.default, [stored, rows], {}, [found]))
            calls.append(Call(torch.ops.aten.view.default, [found, list(value.shape)], {}, [value]))
        # A call that has made one of those values may still be needed for another.
        rest = [replace(c, outputs=[replace(v) if v in own.outputs else v for v in c.outputs]) for c in graph.calls]
        return replace(graph, calls=calls + rest).giving(graph.outputs)

    def _kept_for(self, front: Record) -> _Kept | None:
        shapes = [(len(self._order), math.prod(value.shape[1:])) for value in front.outputs]
        if (
            sum(math.prod(shape) * value.dtype.itemsize for shape, value in zip(shapes, front.outputs, strict=True))
            > MOST_BYTES
        ):
            return None
        if (signature := front.signature()) not in self._kept:
            with unrecorded():
                tables = [
                    torch.empty(shape, dtype=v.dtype, device=v.device)
                    for shape, v in zip(shapes, front.outputs, strict=True)
                ]
            fast = with_products(with_convolutions(front)) if self._kernels else front
            self._kept[signature] = _Kept(fast, tables, np.zeros(-(-len(self._order) // CHUNK), bool))
            self._fill(self._kept[signature])
        return self._kept[signature]

    def _fill(self, kept: _Kept) -> None:
        if (versions := list(map(version_of, self._frozen))) != kept.versions:
            kept.versions, kept.is_done[:] = versions, False
        chunks = self._chunk_of[self._rows]
        with unrecorded(), torch.no_grad():
            for chunk in np.unique(chunks[~kept.is_done[chunks]]).tolist():
                rows = self._loader.index(np.resize(own := self._order[chunk * CHUNK :][:CHUNK], CHUNK))
                x = tensors_of(self._loader.fetch(rows[None])[0])
                found = run_stacked(kept.front, dict(zip(kept.front.inputs, x, strict=True)), {})
                for table, values in zip(kept.tables, found, strict=True):
                    table.index_copy_(0, to_device(own, table.device), values[0, : len(own)].reshape(len(own), -1))
                kept.is_done[chunk] = True
