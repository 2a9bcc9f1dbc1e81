"""FedGC, "global contrast". There is no paper; the method is that of FederatedScope (Xie et al., arXiv 2204.05011).

Each client trains on local_ratio * L, the SimCLR loss, and uploads the embeddings of its last batch. It then takes one
more step on that batch, on global_ratio * L_k, where the other clients' second views are further, constant negatives.
The weights are averaged by samples held.

Real clients would get the gradient of L_k in their embeddings from the server, and back-propagate it. That gives the
gradient that is computed here, and is what the bytes count.

Departure: both views are anchors of the same formula, where FederatedScope pairs the second with other embeddings.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from simulator.algorithms.algorithm import MULTI_PHASE_REFUSALS, Algorithm
from simulator.engine.batches import Batch, task_loss
from simulator.errors import require
from simulator.federation.federation import Federation
from simulator.federation.messages import Gather, Message, Update
from simulator.federation.pack import Pack
from simulator.federation.pausing import Pause, fit_and_pause, last_outputs, repeat_last_step
from simulator.federation.server_step import State
from simulator.runtime.transfers import to_device
from simulator.tasks.contrastive import SimClr


@dataclass(frozen=True)
class FedGc(Algorithm):
    local_ratio: float
    global_ratio: float

    task = "simclr"
    refuses = MULTI_PHASE_REFUSALS | dict.fromkeys(("aggregator", "privacy"), "sends embeddings, which bypass it")

    def __post_init__(self) -> None:
        for key in ("local_ratio", "global_ratio"):
            require(getattr(self, key) >= 0, f"algorithm.{key}", getattr(self, key), "at least 0")

    def round(self, fed: Federation, state: State) -> State:
        model, cohort, task = state["model"], fed.sample(), fed.trainer.task
        assert isinstance(task, SimClr)
        # A cohort is always cut into the same packs, and each stays on its rank.
        paused: dict[int, Pause] = {}
        most = min(fed.trainer.local.samples_a_step, int(fed.data.sizes(cohort.clients).max(initial=0)))

        def train(pack: Pack) -> dict[str, Message]:
            pause = fit_and_pause(pack, model, lambda module, batch: self.local_ratio * task_loss(module, batch))
            paused[int(pack.places[0])] = pause
            real = torch.zeros(len(pack.clients), most)
            z = torch.zeros(*real.shape, task.width, device=fed.device)
            for member, both in last_outputs(pack, pause):
                z[member, : len(both)], real[member, : len(both)] = both[:, 1], 1
                pack.count(up=both.nbytes, down=both.nbytes)
            pause.offload(pack.readback)
            return {"z": Gather(z, counted=False), "real": Gather(real, counted=False)}

        if not (out := fed.exchange(cohort, train)):
            return state
        real = out["real"] > 0
        kept = real | fed.trainer.has_fixed_shapes
        others, owners = to_device(out["z"][kept], fed.device), kept.nonzero()[:, 0]

        def loss(module: nn.Module, batch: Batch) -> Tensor:
            return self.global_ratio * task.contrast(module(batch.x), batch.extras["others"], batch.extras["counted"])

        def step(pack: Pack) -> dict[str, Message]:
            counted = real[kept] & (owners != torch.from_numpy(pack.places).unsqueeze(1))
            pause = paused.pop(int(pack.places[0]))
            weights = repeat_last_step(pack, pause, loss, {"others": others}, {"counted": counted})
            return {"update": Update(fed.trainer.layout.difference(weights, model))}

        return fed.step(state, fed.exchange(cohort, step)["update"])
