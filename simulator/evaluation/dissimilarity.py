"""The FedProx paper's measure of how unlike the clients are (arXiv 1812.06127), as its authors' code computes it.

With g_k the full-batch gradient of client k's loss at the global model, and g their mean by samples,
D = (1/N) sum_k |g_k - g|^2, over all N clients that have data.
"""

import torch
from torch import Tensor

from simulator import randomness
from simulator.federation.federation import Federation
from simulator.federation.messages import Gather, Mean
from simulator.federation.pack import Pack
from simulator.federation.surveys import survey
from simulator.population.cohort import Cohort
from simulator.runtime.platforms import platform_of


def dissimilarity(fed: Federation) -> float:
    """For the weights that the module holds, in the mode that it is in."""
    everyone = Cohort.without_stragglers(fed.data.trainers)

    def gradients(pack: Pack) -> Tensor:
        with platform_of(fed.device).gradients_in_evaluation():
            return torch.stack([_gradient(fed, client) for client in pack.clients.tolist()])

    # Two passes: expanding the square would cancel away the answer when the clients are alike.
    centre = survey(fed, everyone, lambda pack: {"g": Mean(gradients(pack))}, with_state=False)["g"]
    out = survey(
        fed, everyone, lambda pack: {"d": Gather((gradients(pack) - centre).square().sum(1))}, with_state=False
    )
    return float(out["d"].numpy().mean(dtype=float))


def _gradient(fed: Federation, client: int) -> Tensor:
    trainer = fed.trainer
    held = trainer.layout.held()
    parameters = [held[name] for name in trainer.layout.parameters]
    randomness.seed_globals(randomness.key(fed.seed, "dissimilarity", fed.round, client), trainer.loader.device)
    rows = fed.splits.rows("train", client)
    total = torch.zeros(sum(p.numel() for p in parameters), device=trainer.loader.device)
    amount = len(rows) if fed.data.weights is None else float(fed.data.weights[rows].sum())
    for x, y in fed.splits.chunks("train", rows):
        losses, weights = trainer.criterion(trainer.module(x), y), trainer.task.sample_weights(y)
        loss = (losses if weights is None or fed.data.weights is None else losses * weights).sum() / amount
        total += torch.cat(
            [g.to_dense().flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]
        )
    return total
