"""What the trainers have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from simulator.data.tensors import count_of
from simulator.engine.batches.batch import Batches
from simulator.engine.batches.chunks import ClientChunks, MaskedMeasure, Measured
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.plan import Plan
from simulator.engine.local import LocalConfig
from simulator.engine.route import Route
from simulator.engine.step.options import FitOptions
from simulator.engine.weights import Layout, Weights
from simulator.models.parts import batch_norms
from simulator.randomness import seed_globals
from simulator.runtime.precision import Precision
from simulator.tasks.task import Measure, TaskChoice

Scorer = Callable[[Loader, np.ndarray], dict[str, Tensor]]
"""A measure of a chunk of a loader's rows."""


@dataclass(frozen=True)
class FitResult:
    """Its tensors are on the device, which may still be working on them."""

    weights: Weights
    """New tensors [K, ...]."""
    losses: Tensor
    """For each of the plan's entries, some mean losses [S, C]."""
    counts: np.ndarray
    """How much each of those counts [S, C]: as a rule, the samples that it stands for."""
    taken: Tensor
    """Whether each entry's step was taken [S], rather than skipped for an overflow."""


def summed(losses: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each entry's summed loss [S], from those of an `FitResult`."""
    return (np.where(counts > 0, losses, 0) * counts).sum(1, np.float64, where=counts > 0)


class Trainer(ABC):
    def __init__(
        self, module: nn.Module, task: TaskChoice, local: LocalConfig, precision: Precision, loader: Loader
    ) -> None:
        self.module, self.task, self.local, self.precision, self.loader = module, task, local, precision, loader
        self.layout = Layout(module)
        self.criterion = functools.partial(task.losses, label_smoothing=local.label_smoothing)
        self.route = Route()

    @property
    def stacks_passes(self) -> bool:
        """Whether `apply` takes many clients at once."""
        return False

    @property
    def has_kernels(self) -> bool:
        return False

    def batches(self, plan: Plan, views: int, columns: int | None = None) -> Batches:
        return Batches(self.loader, plan, self.local.batch_size, self.criterion, views or self.task.views, columns)

    def step_batches(self, plan: Plan, views: int, columns: int | None = None) -> list[Batches]:
        """The plan's own, and then those of its `others`."""
        return [self.batches(each, views, columns) for each in (plan, *plan.others)]

    def scorer(self, measure: Measure, weights: Weights, samples: int) -> Scorer:
        """For a pass of one model, in evaluation mode, over so many samples."""
        self.layout.load(weights)

        def score(loader: Loader, rows: np.ndarray) -> dict[str, Tensor]:
            self.layout.load_buffers(weights)  # Some modules change theirs even in evaluation.
            return measure(self.module.eval(), *loader.fetch(loader.index(rows)))

        return score

    @abstractmethod
    def fit(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        """Train each of the plan's K clients from `weights`, which are shared or lead with a client axis."""

    @torch.no_grad()
    def apply(self, measure: MaskedMeasure, weights: Weights, chunks: ClientChunks, may_pad: bool) -> list[Measured]:
        """What `measure` returns for each chunk, with the module in evaluation mode on its client's weights.

        A client's chunks come in their order. They are padded only if `may_pad`.
        """
        module, stack, found = self.module.eval(), self.layout.expanded(weights, len(chunks.rows)), []
        for member, rows in enumerate(chunks.rows):
            self.layout.load({name: tensor[member] for name, tensor in stack.items()})
            seed_globals(chunks.seed(member), self.loader.device)
            for x, y in chunks.loader.chunks(rows, chunks.size):
                values = measure(module, x, y, torch.ones(count := count_of(x), device=chunks.loader.device))
                found.append(Measured([member], [count], {name: value[None] for name, value in values.items()}))
        if chunks.other:
            again = Trainer.apply(self, measure, weights | chunks.other, replace(chunks, other={}), may_pad)
            found = [first._replace(with_other=second.values) for first, second in zip(found, again, strict=True)]
        return found


def smallest_batch(module: nn.Module, task: TaskChoice) -> int:
    """2 where BatchNorm needs several samples, and otherwise 1."""
    module.train()
    return 1 + (not task.large_samples and any(layer.training for layer in batch_norms(module)))
