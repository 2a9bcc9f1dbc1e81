"""A local step as a gradient hook sees it. Every trainer makes the same one, from its own passes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.data.tensors import Tensors, cloned, map_tensors, picked, tensors_of
from simulator.engine.batches.batch import Batch, Extras
from simulator.engine.step.gradients import Gradient, Gradients, StepGradient
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Layout, Weights, each
from simulator.errors import ConfigError
from simulator.record.draws import NotRecordable
from simulator.torch_internals import tree_map

FEATURES = ""
"""Stands for a batch's features among the names of gradients."""
SAMPLES_AT_ONCE, VALUES_AT_ONCE = 64, 2**22
"""Of all clients together, where each sample gets a gradient of its own."""


class Passes(Protocol):
    """How a trainer runs the model, forward and backward, on some clients' weights."""

    layout: Layout
    stacks: bool
    """Whether it takes any number of clients at once, and not just one."""

    def backward(
        self, weights: Weights, batch: Batch, options: FitOptions, shares: Tensor, names: Sequence[str], into: Gradients
    ) -> Tensor:
        """Add the gradients of sum(shares * losses) in these `names`, and return the losses [K, B].

        Buffers in `weights` change in place.
        """


class StepBatch(NamedTuple):
    """One of the batches that a step accumulates."""

    batch: Batch
    shares: Tensor
    """Of the step's mean loss [K, B]; 0 for padding."""
    losses: Tensor
    """Where each sample's loss is to be written [K, B]."""
    others: tuple[Batch, ...] = ()
    """Further batches of the same shape, for a hook that has asked for them."""


@dataclass
class Draws:
    """A step's random numbers. All passes over one batch get the same from the global generators."""

    seeds: np.ndarray | None
    """Each client's, for this step [K]. A step that is being recorded has none."""
    device: torch.device
    _starts: dict[int, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def of_batch(self, number: int) -> Iterator[None]:
        now = randomness.all_states(self.device)
        is_behind = self._starts.setdefault(number, now) != now
        if is_behind:
            randomness.restore_all(self._starts[number], self.device)
        yield
        if is_behind:
            randomness.restore_all(now, self.device)


class LocalStep:
    """One step of K clients. Tensors lead with a client axis.

    The first call of `gradient` gives the loss that is reported, and alone changes buffers such as BatchNorm's.
    """

    def __init__(
        self,
        passes: Passes,
        options: FitOptions,
        weights: Weights,
        trained: Sequence[str],
        batches: Sequence[StepBatch],
        draws: Draws,
    ) -> None:
        self.weights = {name: weights[name] for name in trained}
        """The parameters that the step will change. The hook must not change them."""
        self.memory = dict(options.memory)
        """What the hook keeps from step to step."""
        self._passes, self._options = passes, options
        self._all_weights, self._batches, self._draws = weights, batches, draws
        self._scale = options.scales.value if options.scales else None
        self._overflow: Tensor | float = 0.0
        """NaN for each client of which a pass has overflowed, and otherwise 0."""
        self._has_losses = False

    @property
    def x(self) -> Tensors:
        """The batch's features [K, B, ...], augmented."""
        return map_tensors(lambda *parts: torch.cat(parts, 1), *(part.batch.x for part in self._batches))

    @property
    def y(self) -> Tensors:
        return map_tensors(lambda *parts: torch.cat(parts, 1), *(part.batch.y for part in self._batches))

    @property
    def real(self) -> Tensor:
        """1 for a sample and 0 for padding [K, B]."""
        return torch.cat([part.shares for part in self._batches], 1).sign()

    @property
    def loss(self) -> Tensor:
        """Each client's mean loss [K], after the first call of `gradient`."""
        return torch.cat([part.shares * part.losses for part in self._batches], 1).sum(1)

    @property
    def extras(self) -> dict[str, Any]:
        """What `fit` was given as `extras`, and these clients' part of its `client_extras`."""
        return self._options.extras | self._options.client_extras

    def generators(self) -> list[np.random.Generator]:
        """One for each client, which depends only on the run's seed, the round, the fit and the step."""
        if self._draws.seeds is None:
            raise NotRecordable("its gradient hook draws from step.generators()")
        return [np.random.default_rng(seed) for seed in self._draws.seeds.tolist()]

    def gradient(
        self, weights: Weights | None = None, *, x: Tensor | None = None, batch: int = 0, extras: Extras | None = None
    ) -> StepGradient:
        """Of each client's mean loss. `batch` picks one of `batches`.

        `weights` and `x` stand in for the step's own, and `extras` for some of the fit's `client_extras`.
        """
        at, gradients = self._at(weights, keeps_buffers=self._has_losses), Gradients()
        with self._draws.of_batch(batch):
            for part, given in self._parts(x, batch):
                gradients.collapse()
                given = replace(given, client_extras=given.client_extras | (extras or {}))
                shares = self._scaled(part.shares)
                losses = self._passes.backward(at, given, self._options, shares, list(self.weights), gradients)
                if not self._has_losses:
                    part.losses.copy_(losses)
        self._has_losses = True
        return self._unscaled(gradients)

    def input_gradient(self, weights: Weights | None = None, *, x: Tensor | None = None, batch: int = 0) -> Tensor:
        """The gradient of each client's mean loss in its features [K, B, ...]."""
        at, found = self._at(weights, keeps_buffers=True), []
        with self._draws.of_batch(batch):
            for part, given in self._parts(x, batch):
                if not isinstance(given.x, Tensor):
                    raise ConfigError("step.input_gradient: needs samples that are one tensor each, all of one size")
                if not given.x.is_floating_point():
                    raise ConfigError("step.input_gradient: the features are whole numbers, which have no gradient")
                self._passes.backward(
                    at, given, self._options, self._scaled(part.shares), [FEATURES], own := Gradients()
                )
                found.append(own[FEATURES].tensor() if own else torch.zeros_like(given.x))
        return self._unscaled_tensor(torch.cat(found, 1))

    def sum_over_samples(self, factor: Callable[[Tensor], Tensor]) -> StepGradient:
        """The sum of each sample's own gradient times `factor` of its norm [K]. The model sees one sample at a time."""
        at, total = self._at(None, keeps_buffers=True), Gradients()
        clients, values = len(self._batches[0].shares), sum(w.numel() for w in at.values())
        most = max(min(SAMPLES_AT_ONCE // clients, VALUES_AT_ONCE // values), 1) if self._passes.stacks else 1
        for part in self._batches:
            for columns in (slice(start, start + most) for start in range(0, part.shares.shape[1], most)):
                gradient, losses = self._by_sample(at, part, columns)
                if not self._has_losses:
                    part.losses[:, columns] = losses
                factors = torch.stack([factor(own) for own in gradient.norms().view(clients, -1).unbind(1)], 1)
                for name, term in gradient.terms.items():
                    total[name].add_times(term, factors)
        self._has_losses = True
        return StepGradient(Gradients({name: term.joined() for name, term in total.items()}), self.weights)

    def _by_sample(self, at: Weights, part: StepBatch, columns: slice) -> tuple[StepGradient, Tensor]:
        """For S samples of each client, which pass as clients of their own: gradients [K * S, ...], losses [K, S]."""
        shares = self._scaled(part.shares[:, columns].sign())
        clients, samples = shares.shape

        def repeated(stack: Tensor) -> Tensor:
            return stack[:, None].expand(clients, samples, *stack.shape[1:]).flatten(0, 1)

        alone = part.batch.map(lambda tensor: tensor[:, columns].flatten(0, 1)[:, None].clone())
        given = self._options.with_extras(alone)
        given = replace(given, client_extras=tree_map(repeated, given.client_extras))
        weights = {name: repeated(w) for name, w in at.items()}
        weights |= {name: weights[name].clone() for name in self._passes.layout.buffers}
        losses = self._passes.backward(
            weights, given, self._options, shares.reshape(-1, 1), list(self.weights), own := Gradients()
        )
        return self._unscaled(own), losses.view(clients, samples)

    def run(self) -> Gradients:
        """What the hook returns, times any loss scale."""
        assert self._options.gradient is not None
        kept, found = dict(self.memory), self._options.gradient(self)
        if not self._has_losses:
            raise ConfigError("pack.fit: gradient= must call step.gradient or step.sum_over_samples")
        if self.memory.keys() != kept.keys():
            raise ConfigError("pack.fit: gradient= may change step.memory, but not add to it. Give it all as memory=")
        for name, tensor in kept.items():
            if self.memory[name] is not tensor:
                tensor.copy_(self.memory[name])
        gradients = found.terms if isinstance(found, StepGradient) else self._as_gradients(found)
        if self._scale is None:
            return gradients
        dense = {name: gradient.tensor() for name, gradient in gradients.items()}
        factors = self._scale + self._overflow
        return Gradients({name: Gradient([g * each(factors, g)]) for name, g in dense.items()})

    def _as_gradients(self, found: object) -> Gradients:
        if not isinstance(found, Mapping):
            raise ConfigError(f"pack.fit: gradient= gives a {type(found).__name__}, not a dictionary of gradients")
        self._check(found, "pack.fit: gradient= gives")
        # A copy of a weight's own memory, which the optimiser is about to change.
        owned = {w.untyped_storage() for w in self.weights.values()}
        copies = {n: g.clone() if g.untyped_storage() in owned else g for n, g in found.items()}
        return Gradients({name: Gradient([g.detach()]) for name, g in copies.items()})

    def _check(self, stacks: Mapping[str, Tensor], what: str) -> None:
        for name, stack in stacks.items():
            if name not in self.weights:
                raise ConfigError(f"{what} {name!r}, which is not among step.weights")
            if (shape := getattr(stack, "shape", None)) != (wanted := self.weights[name].shape):
                raise ConfigError(f"{what} {name} of shape {shape and tuple(shape)}, not {tuple(wanted)}")

    def _at(self, weights: Weights | None, keeps_buffers: bool) -> Weights:
        self._check(weights or {}, "a step's gradient is asked for at")
        buffers = self._passes.layout.buffers if keeps_buffers else ()
        return self._all_weights | {name: self._all_weights[name].clone() for name in buffers} | dict(weights or {})

    def _parts(self, x: Tensor | None, number: int) -> Iterator[tuple[StepBatch, Batch]]:
        """Each accumulated part with its batch, whose features are a copy, since a model may change them in place."""
        if not 0 <= number <= len(self._batches[0].others):
            raise ConfigError(f"step.gradient(batch={number}): needs pack.fit(batches={number + 1})")
        for given, own in zip(tensors_of(x), tensors_of(self.x), strict=False) if x is not None else ():
            if given.shape != own.shape:
                raise ConfigError(
                    f"a step's gradient is asked for with x of shape {tuple(given.shape)}, not {tuple(own.shape)}"
                )
        start = 0
        for part in self._batches:
            batch, stop = (part.batch, *part.others)[number], start + part.shares.shape[1]
            features = batch.x if x is None else picked(x, (slice(None), slice(start, stop)))
            yield part, self._options.with_extras(replace(batch, x=cloned(features)))
            start = stop

    def _scaled(self, shares: Tensor) -> Tensor:
        return shares if self._scale is None else shares * self._scale[:, None]

    def _unscaled(self, gradients: Gradients) -> StepGradient:
        terms = dict(gradients)
        if self._scale is not None:
            terms = {name: Gradient([self._unscaled_tensor(term.tensor())]) for name, term in terms.items()}
        return StepGradient(Gradients(terms), self.weights)

    def _unscaled_tensor(self, stack: Tensor) -> Tensor:
        """The hook sees zeros in place of an overflow, and the step is then skipped."""
        if self._scale is None:
            return stack
        by_client = stack.reshape(len(self._scale), -1)
        self._overflow = self._overflow + (0 * by_client).sum(1)
        return (by_client / self._scale[:, None]).nan_to_num(0, 0, 0).view(stack.shape)
