"""What the two trainers have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from simulator.engine.batches import Plan
from simulator.engine.feed import Feed, Loss, task_loss
from simulator.engine.learner import Moments
from simulator.engine.loader import Loader
from simulator.engine.local import Local
from simulator.engine.scales import Scales
from simulator.engine.weights import Layout, Weights
from simulator.models.parts import batch_norms
from simulator.runtime.precision import Precision
from simulator.tasks.task import Task


@dataclass(frozen=True)
class Lesson:
    """What each of a pack's K clients is to minimise, and how."""

    lr: float
    proximal: float = 0.0
    anchor: Weights | None = None
    """The loss gains proximal / 2 * |w - anchor|^2. By default the anchor is the start."""
    loss: Loss = task_loss
    only: Sequence[str] | None = None
    """The parameters to train; by default all."""
    views: int = 0
    moments: Moments | None = None
    """The optimisers' state [K, ...], which is changed in place. By default it is fresh."""
    scales: Scales | None = None
    correction: Weights | None = None
    """Added to the gradient at every step [K, ...]."""


@dataclass(frozen=True)
class Outcome:
    weights: Weights
    """New tensors [K, ...]."""
    losses: np.ndarray
    """The summed loss of each of the plan's entries [S]."""
    taken: np.ndarray
    """Whether each entry's step was taken [S], rather than skipped for an overflow."""


class Trainer(ABC):
    def __init__(self, module: nn.Module, task: Task, local: Local, precision: Precision, loader: Loader) -> None:
        self.module, self.task, self.local, self.precision, self.loader = module, task, local, precision, loader
        self.layout = Layout(module)
        self.criterion = functools.partial(task.losses, label_smoothing=local.label_smoothing)

    def feed(self, plan: Plan, views: int) -> Feed:
        return Feed(self.loader, plan, self.local.batch_size, self.criterion, views or self.task.views)

    @abstractmethod
    def fit(self, weights: Weights, plan: Plan, lesson: Lesson) -> Outcome:
        """Train each of the plan's K clients from `weights`, which are shared or lead with a client axis."""


def smallest_batch(module: nn.Module, task: Task) -> int:
    """2 where BatchNorm needs several samples, and otherwise 1."""
    module.train()
    return 1 + (not task.large_samples and any(layer.training for layer in batch_norms(module)))
