"""Parts as users write them. The constructors and the calls draw from the global generators, as users' code does."""

import numpy as np
import torch

from simulator import Partition, ServerOptimizer


class InTurn(Partition):
    """By the first feature, after a random start."""

    def assign(self, x, y, clients, rng):
        ranks = np.argsort(np.argsort(x.reshape(len(x), -1)[:, 0], kind="stable"))
        return (ranks + rng.integers(clients) + np.random.randint(clients)) % clients


class Heavy(ServerOptimizer):
    """Momentum and weight decay, all in place."""

    def __init__(self, momentum=0.5, decay=0.0, noise=0.0):
        self.momentum, self.decay, self.noise = momentum, decay, noise * torch.rand(())

    def init(self, parameters):
        return {name: w.zero_() for name, w in parameters.items()}

    def step(self, update, state, parameters):
        for name, u in update.items():
            state[name].mul_(self.momentum).add_(u)
            u.copy_(state[name] - parameters[name].mul_(self.decay) + self.noise * torch.randn_like(u))
        return update, state
