"""Training one model on pooled samples, under DistributedDataParallel.

The ranks' float gradients are added in an order that depends on their number, so this repeats exactly only on the
same number of ranks. Each rank has its own BatchNorm statistics during an epoch; they are averaged at its end.
"""

import functools
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.engine.batches.batch import Batches, Loss
from simulator.engine.batches.loader import SampleLoader
from simulator.engine.batches.plan import Plan
from simulator.engine.local import LocalConfig
from simulator.engine.step.learner import Learner
from simulator.engine.step.loss_scales import SMALLEST, LossScales
from simulator.engine.trainer import smallest_batch
from simulator.engine.weights import Layout, Weights, buffer_change, moved
from simulator.errors import Diverged
from simulator.runtime import signals
from simulator.runtime.group import Group
from simulator.runtime.precision import Precision
from simulator.runtime.sums import NotFinite, OrderlessSum
from simulator.tasks.task import TaskChoice


@dataclass(frozen=True)
class Pool:
    """The samples to train on."""

    loader: SampleLoader
    rows: np.ndarray
    sharded: bool = False
    """Whether rank r can fetch only `rows[r::ranks]`. Each rank then shuffles its own."""


@dataclass(frozen=True)
class Epoch:
    state: dict[str, Any]
    """`model`, and the optimiser's `moments` and `loss_scale` to go on with."""
    loss: float | None
    samples_a_second: float
    steps: int
    skipped_steps: int


def most_ranks(local: LocalConfig, module: nn.Module, task: TaskChoice) -> int:
    """How many ranks can share a batch."""
    return local.batch_size // smallest_batch(module, task)


class CentralTrainer:
    """Every rank has one, and makes the same calls on it. `local.batch_size` is that of all ranks together."""

    def __init__(
        self,
        module: nn.Module,
        task: TaskChoice,
        local: LocalConfig,
        precision: Precision,
        group: Group,
        device: torch.device,
    ) -> None:
        self.module, self.layout = module, Layout(module)
        self._local, self._scaling, self._group, self._device = local, precision.scaling, group, device
        self._criterion = functools.partial(task.losses, label_smoothing=local.label_smoothing)
        self._fewest, self._views, self._advice = smallest_batch(module, task), task.views, task.advice
        self._learner = Learner(module, self.layout.parameters, local, precision, device)
        self._parallel: Any = group.parallel(self._learner.module)

    def epoch(self, state: dict[str, Any], pool: Pool, loss: Loss, lr: float, key: int, label: str) -> Epoch:
        """One pass over the pool, from `state["model"]`. `key` draws their order; `label` begins errors."""
        group, learner, local, started = self._group, self._learner, self._local, time.perf_counter()
        plan = self._plan(pool, key)
        batches, counts = Batches(pool.loader, plan, local.batch_size, self._criterion, self._views), plan.count
        randomness.seed_globals(randomness.key(key, "layers", group.rank), self._device)
        learner.begin(state["model"], lr, state.get("moments"))
        scales = self._scales(state)

        losses, taken = torch.zeros(len(counts), device=self._device), np.ones(len(counts), bool)
        pace = _Pace(group)
        for step, count in enumerate(counts.tolist()):
            pace.check()
            step_batches = [
                functools.partial(self._share, loss, batches, step, start, count)
                for start in range(0, count, local.batch_size)
            ]
            with group.watching():
                losses[step], taken[step] = learner.step(step_batches, scales, agree=lambda own: any(group.gather(own)))

        means = np.array(group.gather(losses.cpu().numpy()), float).sum(0) / group.size
        counted = taken | np.isfinite(means)
        mean = float(np.average(means[counted], weights=plan.totals[counted])) if counted.any() else None
        weights = self._averaged(learner.weights(), state["model"])
        if not math.isfinite(mean or 0) or weights is None or (scales and scales.value < SMALLEST):
            raise Diverged(f"{label}: the central model diverged. Try a lower learning rate or clipping{self._advice}")
        kept = {"loss_scale": scales.tensors()} if scales and scales.dynamic else {}
        speed = int(counts.sum()) / (time.perf_counter() - started)
        return Epoch(
            {"model": weights, "moments": learner.moments(), **kept}, mean, speed, int(taken.sum()), int((~taken).sum())
        )

    def _plan(self, pool: Pool, key: int) -> Plan:
        local, rows, rng = self._local, pool.rows.copy(), randomness.generator(key, "order")
        shards = self._group.size if pool.sharded else 1
        for shard in range(shards * local.shuffle):
            rng.shuffle(rows[shard::shards])
        used = len(rows) - (self._fewest > 1 and len(rows) % local.batch_size == 1)
        first = np.arange(0, used, local.samples_a_step)
        counts = np.minimum(used - first, local.samples_a_step)
        by_entry = first, counts, np.arange(len(first)), np.zeros_like(first)
        return Plan(rows, *by_entry, np.array([key], np.uint64), weights=pool.loader.weights)

    def _share(self, loss: Loss, batches: Batches, step: int, start: int, count: int) -> Tensor:
        """This rank's part of one batch, scaled so that DDP's mean over ranks is the mean over a step's samples."""
        group, stop = self._group, min(start + self._local.batch_size, count)
        own = range(start + (group.rank - step * self._local.samples_a_step - start) % group.size, stop, group.size)
        columns: Any = slice(own.start, stop, group.size)
        if len(own) < self._fewest:
            # A short last batch leaves this rank too few. It must take part all the same, with some that don't count.
            columns = [*own, *(column for column in range(start, stop) if column not in own)][: self._fewest]
        batch = batches.batch(slice(step, step + 1), columns).map(lambda tensor: tensor[0].contiguous())
        self._parallel.require_backward_grad_sync = stop == count  # What DDP's no_sync() sets.
        shares = batches.shares[step, own.start : stop : group.size]
        return (loss(self._parallel, batch)[: len(own)].float() * shares).sum() * group.size

    def _scales(self, state: dict[str, Any]) -> LossScales | None:
        if self._scaling is None:
            return None
        dynamic = self._scaling == "dynamic"
        tensors = state.get("loss_scale") if dynamic else None
        tensors = tensors or LossScales.first(self._scaling, self._device)
        return LossScales(**{name: tensor.reshape(1).clone() for name, tensor in tensors.items()}, dynamic=dynamic)

    def _averaged(self, trained: Weights, start: Weights) -> Weights | None:
        """A copy with the ranks' mean buffers, or None if anything is not finite on any rank."""
        group, total = self._group, OrderlessSum(self._device)
        sound = bool(torch.stack([trained[name].isfinite().all() for name in self.layout.parameters]).all())
        try:
            total.add({name: buffer_change(trained[name], start[name]) / group.size for name in self.layout.buffers})
        except NotFinite:
            sound = False
        verdicts, extents = zip(*group.gather((sound, total.extents)), strict=True)
        if not all(verdicts):
            return None
        changes = total.total(group, extents)
        weights = {name: trained[name].clone() for name in self.layout.parameters}
        return weights | {name: moved(start[name], changes[name]) for name in self.layout.buffers}


class _Pace:
    """Lets the ranks stop together on a signal. They confer about twice a second, rather than at every step."""

    def __init__(self, group: Group) -> None:
        self._group, self._stride, self._left = group, 1, 1

    def check(self) -> None:
        signals.beat()
        self._left -= 1
        if not self._left:
            before = self._group.clock
            self._group.together(lambda: None)
            self._left = self._stride = 2 * self._stride if self._group.clock - before < 0.25 else -(-self._stride // 2)
