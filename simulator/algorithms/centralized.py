"""The baseline without federation: one model on all clients' training samples, under DistributedDataParallel.

A round is one epoch, at the schedule's rate. The optimiser's state carries over from one to the next.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from simulator.algorithms.algorithm import Algorithm
from simulator.engine.federation import Federation, State
from simulator.engine.local import Local
from simulator.engine.weights import Weights


@dataclass(frozen=True)
class Centralized(Algorithm):
    has_clients = False
    has_server_step = False

    def central(self, local: Local, module: nn.Module) -> tuple[Local, nn.Module]:
        return local, module

    def init(self, fed: Federation, model: Weights) -> State:
        return {"model": model}

    def round(self, fed: Federation, state: State) -> State:
        trainer, rows = fed.trainer, fed.planner.data.rows

        def loss(module: nn.Module, samples: np.ndarray) -> Tensor:
            x, y = trainer.loader.fetch(trainer.loader.index(rows[samples]))
            return trainer.task.loss(module(x), y, trainer.local.label_smoothing)

        return fed.train_centrally(trainer.module, replace(trainer.local, epochs=1), state, len(rows), loss)
