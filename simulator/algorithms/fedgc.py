"""FedGC, "global contrast". There is no paper; the method is that of FederatedScope (Xie et al., arXiv 2204.05011).

Each client trains on local_ratio * L, the SimCLR loss, and uploads the embeddings of its last batch. It then takes one
more step on that batch, on global_ratio * L_k, where the other clients' second views are further, constant negatives.
The weights are averaged by samples held.

Real clients would get the gradient of L_k in their embeddings from the server, and back-propagate it. That gives the
gradient that is computed here, and is what the bytes count.

Departure: both views are anchors of the same formula, where FederatedScope pairs the second with other embeddings.
"""

from typing import Any

import torch
from torch import Tensor, nn

from simulator import Algorithm, Batch, Federation, Gather, NotNegative, Pack, State, Update, Weights, option


@option("algorithm=fedgc")
class FedGc(Algorithm):
    local_ratio: NotNegative
    global_ratio: NotNegative

    task = "simclr"
    refuses = dict.fromkeys(
        ("deadline", "over_selection"), "has no rule for a client that is late for one of its phases"
    )
    refuses |= dict.fromkeys(("aggregator", "privacy"), "sends embeddings, which bypass it")

    def round(self, fed: Federation, state: State) -> State:
        model, cohort = state["model"], fed.sample()
        task: Any = fed.task
        # A cohort is always cut into the same packs, and each stays on its rank.
        paused: dict[int, tuple[Weights, Weights, Any]] = {}
        most = min(fed.local.samples_a_step, int(fed.sizes(cohort.clients).max(initial=0)))

        def train(pack: Pack) -> dict[str, Any]:
            optimizer: Weights = {}
            weights = pack.fit(model, loss=self._local_loss, optimizer=optimizer)
            real = torch.zeros(len(pack.clients), most)
            z = torch.zeros(*real.shape, task.width, device=fed.device)
            for member, both in enumerate(pack.outputs(weights, pack.last_batches)):
                if len(both):
                    z[member, : len(both)], real[member, : len(both)] = both[:, 1], 1
                    pack.count(up=both.nbytes, down=both.nbytes)
            paused[pack.places[0]] = _moved(weights, "cpu"), _moved(optimizer, "cpu"), pack.last_batches
            return {"z": Gather(z, counted=False), "real": Gather(real, counted=False)}

        if not (out := fed.exchange(cohort, train)):
            return state
        others = {"others": out["z"].flatten(0, 1).to(fed.device)}

        def loss(module: nn.Module, batch: Batch) -> Any:
            return self.global_ratio * task.contrast(module(batch.x), batch.extras["others"], batch.extras["counted"])

        def step(pack: Pack) -> dict[str, Any]:
            is_other = torch.arange(len(cohort)) != torch.from_numpy(pack.places).unsqueeze(1)
            counted = {"counted": ((out["real"] > 0) & is_other.unsqueeze(2)).flatten(1)}
            weights, optimizer, last = paused.pop(pack.places[0])
            pack.receive(others, counted=False)
            how = {"loss": loss, "extras": others, "client_extras": counted, "optimizer": optimizer, "again": last}
            weights = pack.fit(_moved(weights, fed.device), reported=False, checked=False, **how)
            return {"update": Update(pack.difference(weights, model))}

        return fed.step(state, fed.exchange(cohort, step)["update"])

    def _local_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return self.local_ratio * batch.loss(module(batch.x))


def _moved(tensors: Weights, device: torch.device | str) -> Weights:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
