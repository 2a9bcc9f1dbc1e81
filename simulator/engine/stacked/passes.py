"""A stack's gradients, from a record of one client's forward and backward pass."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from simulator.data.tensors import picked
from simulator.engine.batches.batch import Batch
from simulator.engine.stacked.fronts import Fronts, Traced
from simulator.engine.stacked.tracing import Tracer
from simulator.engine.step.gradients import Gradient, Gradients
from simulator.engine.step.hook import Passes
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Weights
from simulator.kernels.rewrites import with_convolutions
from simulator.record.batching import run_stacked
from simulator.record.functional import functional
from simulator.record.graph import Call, Record, Value, memory_of
from simulator.record.padding import pads_alike
from simulator.record.recorder import unrecorded
from simulator.torch_internals import tree_flatten, tree_leaves, tree_unflatten

Term = tuple[Value] | tuple[Value, Value, bool]
"""Of a gradient: a tensor; or two factors, and whether their product is to be transposed."""


@dataclass(frozen=True)
class ClientRecord:
    graph: Record
    """Its outputs are the losses, the weights that the pass changes, and the values of the `terms`."""
    changed: list[str]
    terms: dict[str, list[Term]]
    forward: Record
    """Of the losses and those weights alone, before any rewrite."""
    operators: collections.Counter[object]
    """Those of both passes that compute something."""

    @property
    def sizes_seen(self) -> list[object]:
        return self.forward.sizes_seen


class RecordedPasses:
    """For one loss. It keeps a record for each shape of the batch's tensors."""

    stacks = True

    def __init__(self, tracer: Tracer, fronts: Fronts | None = None) -> None:
        """With `fronts`, a batch's features must be those of its rows."""
        self.layout, self._tracer, self._fronts = tracer.eager.layout, tracer, fronts
        self._records: dict[Hashable, ClientRecord] = {}

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str], into: Gradients
    ) -> Tensor:
        record = self.record(weights, batch, options, shares, names)
        values, (own, shared) = record.graph.inputs, self._inputs(weights, batch, shares)
        with torch.enable_grad():  # The CPU's LSTM asks, before it keeps what its backward pass needs.
            found = run_stacked(
                record.graph, dict(zip(values, own, strict=False)), dict(zip(values[len(own) :], shared, strict=True))
            )
        # A result may be a view of a weight, which is about to change.
        storages = {memory_of(w)[0] for w in weights.values()}
        losses, *rest = (tensor.clone() if memory_of(tensor)[0] in storages else tensor for tensor in found)
        tensors = iter(rest)
        for name in record.changed:
            weights[name].copy_(next(tensors))
        for name, terms in record.terms.items():
            gradient = Gradient()
            for term in terms:
                if len(term) == 1:
                    gradient.dense.append(next(tensors))
                else:
                    left, right = next(tensors), next(tensors)
                    gradient.products.append((right.mT, left.mT) if term[2] else (left, right))
            gradient = gradient.joined()
            into[name].dense += gradient.dense
            into[name].products += gradient.products
        return losses

    def record(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str]
    ) -> ClientRecord:
        key = *names, *(tensor.shape[1:] for tensor in tree_leaves((batch.x, batch.y, batch.partner)))
        if key not in self._records:
            with unrecorded(), self._tracer.unchanging(options.loss):
                trace = functools.partial(self._of_size, weights, batch, options, shares, names)
                self._records[key] = self.rewritten(*self.traced(weights, batch, options, shares, names), batch, trace)
        return self._records[key]

    def _of_size(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str], size: int
    ) -> Traced:
        x, y, rows, member, shares = picked(
            (batch.x, batch.y, batch.rows, batch.member, shares), (slice(1), [0] * size)
        )
        graph = functional(
            self.traced(weights, replace(batch, x=x, y=y, rows=rows, member=member), options, shares, names)[0]
        )[0]
        return graph.giving(graph.outputs), self.samples_in(graph, batch)[0]

    def samples_in(self, graph: Record, batch: Batch) -> tuple[list[Value], Value]:
        """Among a record's inputs, the batch's features and its rows."""
        first, count = len(self.layout.shapes) + 1, len(tree_leaves(batch.x))
        return graph.inputs[first : first + count], graph.inputs[first + count + len(tree_leaves(batch.y))]

    def traced(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str]
    ) -> tuple[Record, list[str]]:
        """The first client's passes as they ran, and which `names` have a gradient."""
        own, shared = self._inputs(weights, batch, shares)
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in (*(t[0] for t in own), *shared)]
        gradients, (_, trees) = (
            Gradients(),
            tree_flatten((_samples(batch, shares), batch.client_extras, batch.shared_extras)),
        )

        def passes(*given: Tensor) -> list[Tensor]:
            gradients.clear()
            stacks = iter([*(tensor[None] for tensor in given[: len(own)]), *given[len(own) :]])
            at = {name: next(stacks) for name in self.layout.shapes}
            (its_shares, x, y, rows, member, partner), client_extras, shared_extras = tree_unflatten(
                list(stacks), trees
            )
            one = Batch(x, y, rows, member, batch.criterion, partner, shared_extras, client_extras)
            losses = self._tracer.eager.backward(at, one, options, its_shares, names, gradients)
            return [losses, *(gradient.tensor()[0] for gradient in gradients.values())]

        return self._tracer.record(passes, inputs), list(gradients)

    def _inputs(self, weights: Weights, batch: Batch, shares: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Those with a client axis, and those without."""
        own = tree_leaves((_samples(batch, shares), batch.client_extras))
        return [*(weights[name] for name in self.layout.shapes), *own], tree_leaves(batch.shared_extras)

    def rewritten(
        self, graph: Record, names: list[str], batch: Batch, trace: Callable[[int], Traced] | None = None
    ) -> ClientRecord:
        graph, after = functional(graph)
        losses, *gradients = graph.outputs
        changed = {
            name: after[value] for name, value in zip(self.layout.shapes, graph.inputs, strict=False) if value in after
        }
        graph = graph.giving([*graph.outputs, *changed.values()])
        forward = graph.giving([losses, *changed.values()])
        operators = collections.Counter(c.operator for c in graph.calls if not c.operator.is_view and c.name != "clone")
        if self._fronts and trace:
            features, rows = self.samples_in(graph, batch)
            graph = self._fronts.looking_up((graph, features), rows, trace)
        if self._tracer.kernels:
            graph = with_convolutions(graph)
        producers = graph.producers()
        terms = {name: _terms(gradient, producers) for name, gradient in zip(names, gradients, strict=True)}
        values = [value for own in terms.values() for term in own for value in term[:2]]
        return ClientRecord(graph.giving([*forward.outputs, *values]), list(changed), terms, forward, operators)


class BySample:
    """For one client's batch of a size that won't recur: single samples have a record, and the whole has none."""

    stacks = True

    def __init__(self, recorded: Passes, eager: Passes) -> None:
        self.layout, self._recorded, self._eager = eager.layout, recorded, eager

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str], into: Gradients
    ) -> Tensor:
        passes = self._recorded if shares.shape[1] == 1 else self._eager
        return passes.backward(weights, batch, options, shares, names, into)


def _samples(batch: Batch, shares: Tensor) -> tuple[object, ...]:
    return shares, batch.x, batch.y, batch.rows, batch.member, batch.partner


def are_alike(one: ClientRecord, other: ClientRecord, sizes: tuple[int, int]) -> bool:
    """Torch's own gradients are linear, so a padded sample with no share of the loss adds nothing to them."""
    is_plain = not (one.graph.has_own_backward or other.graph.has_own_backward)
    return is_plain and one.operators == other.operators and pads_alike(one.forward, other.forward, sizes)


def _terms(gradient: Value, producers: dict[Value, Call]) -> list[Term]:
    """A gradient as a sum, in which a thin product stays its two factors."""
    found, waiting = list[Term](), [(gradient, False)]
    while waiting:
        value, is_turned = waiting.pop()
        call = producers.get(value)
        parts = [each for each in call.inputs if (each.shape, each.dtype) == (value.shape, value.dtype)] if call else []
        if call and call.name == "t":
            waiting.append((call.inputs[0], not is_turned))
        elif call and call.name == "add" and len(parts) == 2 and not call.kwargs:
            waiting += [(part, is_turned) for part in parts]
        elif call and call.name == "mm" and value.dtype == torch.float32 and _is_thin(*call.inputs):
            found.append((call.inputs[0], call.inputs[1], is_turned))
        elif not is_turned:
            found.append((value,))
        else:
            return [(gradient,)]
    return found if any(len(term) > 1 for term in found) else [(gradient,)]


def _is_thin(left: Value, right: Value) -> bool:
    return math.prod(left.shape) + math.prod(right.shape) <= 4 * left.shape[0] * right.shape[1]
