"""Experience replay: Chaudhry et al., "On Tiny Episodic Memories in Continual Learning" (arXiv 1902.10486).

FedAvg, but each client remembers a uniform sample of the rows that it has trained on, and trains on those beside the
rows that it holds now. Each row draws a lot once, and the lowest lots stay, which is reservoir sampling.

Departure: the memory is shuffled among the rows of an epoch, and has no batch of its own in each step.
"""

from dataclasses import replace

import numpy as np
import torch

from simulator import Algorithm, Count, FedAvg, Pack, SetupContext, Weights, derived, option


@option("algorithm=replay")
class Replay(FedAvg):
    memory: Count
    lots: np.ndarray = derived()

    refuses = dict.fromkeys(("dp_sgd",), "chooses among a client's rows")

    def fitted(self, context: SetupContext) -> Algorithm:
        lots = np.random.default_rng(context.seed).permutation(context.rows)
        return replace(self, lots=lots, memory=min(self.memory, context.rows))

    def update(self, pack: Pack, model: Weights) -> Weights:
        kept = pack.state.get("memory", torch.full((self.memory,), -1)).cpu().numpy().copy()
        rows = [np.append(now, np.setdiff1d(old[old >= 0], now)) for now, old in zip(pack.rows, kept, strict=True)]
        for slots, own in zip(kept, rows, strict=True):
            slots[: len(own)] = own[np.argsort(self.lots[own])[: self.memory]]
        pack.state.set("memory", torch.from_numpy(kept))
        return pack.update(model, rows=rows)
