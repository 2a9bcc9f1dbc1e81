"""What the two trainers have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import nn

from simulator.engine.batches import Plan
from simulator.engine.loader import Loader
from simulator.engine.local import Local
from simulator.engine.scales import Scales
from simulator.engine.weights import Layout, Weights
from simulator.runtime.precision import Precision
from simulator.tasks.task import Task


@dataclass(frozen=True)
class Lesson:
    """What each of a pack's K clients is to minimise, and how."""

    lr: float
    proximal: float = 0.0
    """The task's loss gains proximal / 2 * |w - start|^2."""
    scales: Scales | None = None


@dataclass(frozen=True)
class Outcome:
    weights: Weights
    """New tensors [K, ...]."""
    losses: np.ndarray
    """The summed task loss of each of the plan's entries [S]."""
    taken: np.ndarray
    """Whether each entry's step was taken [S], rather than skipped for an overflow."""


class Trainer(ABC):
    def __init__(self, module: nn.Module, task: Task, local: Local, precision: Precision, loader: Loader) -> None:
        self.module, self.task, self.local, self.precision, self.loader = module, task, local, precision, loader
        self.layout = Layout(module)

    @abstractmethod
    def fit(self, weights: Weights, plan: Plan, lesson: Lesson) -> Outcome:
        """Train each of the plan's K clients from `weights`, which are shared or lead with a client axis."""


def trains_batch_norm(module: nn.Module) -> bool:
    module.train()
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in module.modules())
