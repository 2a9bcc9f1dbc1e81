"""Whether padding changes a user's loss, which it does if the loss mixes a batch's samples.

The start-up trial can't tell, since an algorithm makes its loss in the round. So each fit that would pad tries its own
loss first. The verdict depends on that fit alone, and so is the same on any rank and after a resume.
"""

import numpy as np
import torch
from torch import Tensor

from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.stacked.layers import NoDropout
from simulator.engine.stacked.mapped import MappedModule
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.randomness import seed_globals

REAL, TOLERANCE = 2, 1e-3


def ignores_padding(trainer: Trainer, mapped: MappedModule, weights: Weights, plan: Plan, options: FitOptions) -> bool:
    """Whether two samples' losses stay as they are when others are put beside them."""
    entry, device = int(plan.count.argmax()), trainer.loader.device
    member, count = int(plan.member[entry]), min(int(plan.count[entry]), trainer.local.batch_size, 4 * REAL)
    if count <= REAL:
        return False  # There is no telling, and little to gain.
    batches = trainer.batches(plan.entries(np.array([entry])), options.views)
    stacks = trainer.layout.expanded(weights, len(plan.seeds))

    def losses(columns: list[int]) -> Tensor:
        seed_globals(0, device)
        own = {name: stack[member : member + 1].clone() for name, stack in stacks.items()}
        for name in trainer.layout.parameters:  # A term that is 0 at the start must show too.
            own[name] += torch.randn_like(own[name]) * (0.1 * own[name].square().mean().nan_to_num().sqrt() + 1e-3)
        batch = options.with_extras(batches.batch(slice(1), columns), slice(member, member + 1)).map(Tensor.clone)
        real = (torch.arange(len(columns), device=device) < REAL).float()[None] if len(columns) > REAL else None
        with NoDropout():
            return mapped.forward(own, {}, batch, options, real, "same")[0][0, :REAL].detach().float()

    trainer.module.train()
    real = list(range(REAL))
    alone, beside_others, beside_copies = map(losses, (real, list(range(count)), real + real[-1:] * (count - REAL)))
    is_close = (alone - beside_others).norm() <= TOLERANCE * alone.norm()
    return bool(is_close & (beside_others == beside_copies).all())
