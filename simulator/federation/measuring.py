"""Passes over a pack's samples without training."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.data.tensors import Tensors, picked
from simulator.engine.batches.chunks import SERVER, ClientChunks, MaskedMeasure, Measured, summed_by_member
from simulator.engine.batches.plan import Plan
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.federation.members import Members

BARE = "the one tensor"


class Measuring(Members):
    @torch.no_grad()
    def apply(self, measure: Callable[..., Any], weights: Weights, split: str = "train", masked: bool = False) -> Any:
        """The tensor or dictionary that `measure(module, x, y)` returns, added up over each client's chunks [K, ...].

        The module is in evaluation mode with the client's weights, and the samples are not augmented. Chunks of equal
        size are stacked. A `masked` measure also gets `real` [B], which is 0 for padding, so that all chunks can be.
        """

        def of_chunk(module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> dict[str, Tensor]:
            found = measure(module, x, y, real) if masked else measure(module, x, y)
            values = found if isinstance(found, Mapping) else {BARE: found}
            if odd := [value for value in values.values() if not isinstance(value, Tensor)]:
                raise ConfigError(f"pack.apply: the measure gives a {type(odd[0]).__name__}, where a tensor is wanted")
            return dict(values)

        resources, found = self.resources, self.chunks(of_chunk, weights, split, masked)
        if found:
            totals = summed_by_member(found, len(self.clients), resources.device)
            if split != SERVER:
                self.count_pass(measure, weights, split, masked)
        else:
            # No client has samples, so one is borrowed to learn the shapes of the zeros.
            x, y = next(resources.splits.chunks(split, np.zeros(1, int)))
            shapes = of_chunk(resources.trainer.module.eval(), x, y, torch.ones(1, device=resources.device))
            totals = {name: tensor.new_zeros(len(self.clients), *tensor.shape) for name, tensor in shapes.items()}
        return totals.get(BARE, totals)

    def loss(self, weights: Weights) -> Tensor:
        """Each client's mean loss on its training samples [K], in evaluation mode; 0 if it has none."""
        task = self.resources.trainer.task

        def sums(module: nn.Module, x: Tensors, y: Tensors, real: Tensor) -> Tensor:
            amounts = real if (own := task.sample_weights(y)) is None else real * own
            return torch.stack([(task.losses(module(x), y) * amounts).sum(), amounts.sum()])

        losses, amounts = self.apply(sums, weights, masked=True).unbind(1)
        return losses / amounts.masked_fill(amounts == 0, 1)

    @torch.no_grad()
    def by_row(self, measure: Callable[..., Tensor], weights: Weights) -> list[Tensor]:
        """For each client, what `measure(module, x, y)` [B, ...] gives for its `rows`, in evaluation mode."""
        pieces: list[list[Tensor]] = [[] for _ in self.clients]
        for members, counts, values, _ in self.chunks(
            lambda *given: {BARE: measure(*given[:3])}, weights, "train", True
        ):
            for member, count, own in zip(members, counts, values[BARE], strict=True):
                pieces[member].append(own[:count])
        self.count_pass(measure, weights)
        return [torch.cat(own) if own else torch.zeros(0) for own in pieces]

    def server_outputs(self, weights: Weights) -> Tensor:
        """The outputs of each client's model for the server's N samples [K, N, ...], in evaluation mode."""
        pieces: list[list[Tensor]] = [[] for _ in self.clients]
        logits = self.resources.trainer.task.logits
        for members, _, values, _ in self.chunks(
            lambda module, x, *_: {BARE: logits(module(x))}, weights, SERVER, False
        ):
            for member, outputs in zip(members, values[BARE], strict=True):
                pieces[member].append(outputs)
        return torch.stack([torch.cat(own) for own in pieces])

    @torch.no_grad()
    def outputs(self, weights: Weights, batches: Plan) -> list[Tensor]:
        """Each client's outputs for its `last_batches`, as in training. One that took no step has none."""
        trainer, found = self.resources.trainer, [torch.zeros(0)] * len(self.clients)
        samples, views = np.bincount(batches.member, batches.count, len(self.clients)), trainer.task.views
        self.count_pass(
            lambda module, x, _: module(torch.stack([x] * views, 1) if views else x), weights, samples=samples
        )
        table, module = trainer.batches(batches, 0), trainer.module.train()
        for entry, (member, count) in enumerate(zip(batches.member.tolist(), batches.count.tolist(), strict=True)):
            trainer.layout.load(self._own(weights, member))
            randomness.seed_globals(int(batches.seeds[member]), self.resources.device)
            x, size = table.batch(slice(entry, entry + 1), slice(count)).x, trainer.local.batch_size
            found[member] = torch.cat([module(picked(x, (0, slice(at, at + size)))) for at in range(0, count, size)])
        return found

    def chunks(
        self, measure: MaskedMeasure, weights: Weights, split: str, may_pad: bool, other: Weights | None = None
    ) -> list[Measured]:
        """What `measure` returns for each chunk of each client's samples."""
        resources, clients = self.resources, self.clients.tolist()
        rows = resources.splits.rows_of_each(split, self.clients)
        if split == SERVER:
            self.events.add("server data")
        else:
            self._receive(weights)
        chunks = ClientChunks(
            resources.splits.loaders[split],
            rows,
            resources.splits.chunk,
            resources.splits.room,
            lambda member: randomness.key(resources.seed, f"apply {split}", self.info.number, clients[member]),
            other or {},
        )
        return resources.trainer.apply(measure, weights, chunks, may_pad)

    def count_pass(
        self,
        measure: Callable[..., Any],
        weights: Weights,
        split: str = "train",
        masked: bool = False,
        samples: np.ndarray | None = None,
    ) -> None:
        """Charge the clients for the arithmetic of `apply`, over a split or over so many `samples` [K]."""
        if meter := self.info.meter:
            splits, member = self.resources.splits, int(self.sizes.argmax())
            rows = splits.rows("train", self.clients[member]) if self.sizes.any() else self.resources.data.rows[:1]
            cost = meter.of_pass(
                self.resources.trainer, self._own(weights, member), self.info.model, rows, measure, masked
            )
            if samples is None:
                samples = np.array([len(own) for own in splits.rows_of_each(split, self.clients)])
            self.ledger.passes += cost * samples
