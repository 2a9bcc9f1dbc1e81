"""The FedProx paper's measure of how unlike the clients are (arXiv 1812.06127), as its authors' code computes it.

With g_k the full-batch gradient of client k's loss at the global model, and g their mean by samples,
D = (1/N) sum_k |g_k - g|^2, over all N clients that have data.
"""

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.engine.federation import Federation, Pack
from simulator.engine.messages import Gather, Mean
from simulator.population.cohort import Cohort
from simulator.runtime import signals


def dissimilarity(fed: Federation, chunk: int) -> float:
    """For the weights that the module holds, in the mode that it is in."""
    clients = np.arange(fed.planner.data.clients)
    everyone = Cohort.punctual(clients[fed.planner.data.sizes(clients) > 0])

    def gradients(pack: Pack) -> Tensor:
        return torch.stack([_gradient(fed, client, chunk) for client in pack.clients.tolist()])

    # Two passes: expanding the square would cancel away the answer when the clients are alike.
    centre = fed.exchange(everyone, lambda pack: {"g": Mean(gradients(pack))}, with_state=False)["g"]
    out = fed.exchange(
        everyone, lambda pack: {"d": Gather((gradients(pack) - centre).square().sum(1))}, with_state=False
    )
    return float(out["d"].numpy().mean(dtype=float))


def _gradient(fed: Federation, client: int, chunk: int) -> Tensor:
    trainer, data = fed.trainer, fed.planner.data
    held = trainer.layout.held()
    parameters = [held[name] for name in trainer.layout.parameters]
    randomness.seed_globals(randomness.key(fed.seed, "dissimilarity", fed.round, client), trainer.loader.device)
    rows = trainer.loader.index(data.rows[data.offsets[client] : data.offsets[client + 1]])
    total = torch.zeros(sum(p.numel() for p in parameters), device=trainer.loader.device)
    for batch in rows.split(chunk):
        signals.check()
        x, y = trainer.loader.fetch(batch)
        loss = trainer.task.loss(trainer.module(x), y, trainer.local.label_smoothing).sum() / len(rows)
        total += torch.cat(
            [g.to_dense().flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]
        )
    return total
