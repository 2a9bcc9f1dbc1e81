"""What the two trainers have in common."""

from abc import ABC, abstractmethod

import numpy as np
from torch import nn

from simulator.engine.batches import Plan
from simulator.engine.loader import Loader
from simulator.engine.local import Local
from simulator.engine.weights import Layout, Weights
from simulator.tasks.task import Task


class Trainer(ABC):
    def __init__(self, module: nn.Module, task: Task, local: Local, loader: Loader) -> None:
        self.module, self.task, self.local, self.loader = module, task, local, loader
        self.layout = Layout(module)

    @abstractmethod
    def fit(self, weights: Weights, plan: Plan, lr: float, proximal: float) -> tuple[Weights, np.ndarray]:
        """Train each of the plan's K clients from `weights`, which are shared or lead with a client axis.

        The objective is the task's loss plus proximal / 2 * |w - weights|^2, and optimiser state starts fresh.
        Returns new tensors [K, ...], and the summed task loss of each of the plan's entries [S].
        """


def trains_batch_norm(module: nn.Module) -> bool:
    module.train()
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in module.modules())
