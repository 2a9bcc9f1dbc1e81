"""Local training that spans two exchanges of a round."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from simulator import randomness
from simulator.engine.batches import Extras, Loss
from simulator.engine.learner import OptimizerState
from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.weights import Weights
from simulator.federation.fit_arguments import with_extras
from simulator.federation.ledger import Length
from simulator.federation.pack import Pack
from simulator.runtime.transfers import Readback, to_device


@dataclass
class Pause:
    """Where a pack's training stands after its last step."""

    weights: Weights
    moments: OptimizerState
    plan: Plan

    def offload(self, readback: Readback) -> None:
        """Keep it off the device until it is needed again."""

        def keep(weights: Weights, moments: OptimizerState) -> None:
            self.weights, self.moments = weights, moments

        readback.later(keep, self.weights, self.moments, holding=sum(w.nbytes for w in self.weights.values()))


def fit_and_pause(pack: Pack, weights: Weights, loss: Loss) -> Pause:
    """Like `fit`, for training that goes on in a later exchange of this round, with the same optimiser.

    Here and in `repeat_last_step`, the loss must cost the client what the task's does.
    """
    trainer, plan = pack.resources.trainer, pack.plan()
    moments = pack.fresh_moments(trainer.layout.parameters, len(pack.clients))
    trained = pack.follow(weights, plan, FitOptions(pack.info.lr, loss=loss, moments=moments), True, True)
    pack.ledger.add_fit(Length(), 1.0)
    return Pause(trained, moments, plan.last_steps())


def last_outputs(pack: Pack, pause: Pause) -> Iterator[tuple[int, Tensor]]:
    """For each client that has taken a step: its place, and its output for that step's samples, as in training."""
    trainer, plan, size = pack.resources.trainer, pause.plan, pack.resources.trainer.local.batch_size
    samples, views = np.bincount(plan.member, plan.count, len(pack.clients)), trainer.task.views
    pack.count_pass(lambda module, x, _: module(torch.stack([x] * views, 1)), pause.weights, samples=samples)
    batches, module = trainer.batches(plan, 0), trainer.module.train()
    for entry, (member, count) in enumerate(zip(plan.member.tolist(), plan.count.tolist(), strict=True)):
        trainer.layout.load({name: stack[member] for name, stack in pause.weights.items()})
        randomness.seed_globals(int(plan.seeds[member]), pack.resources.device)
        with torch.no_grad():
            outputs = [module(x) for x in batches.batch(slice(entry, entry + 1), slice(count)).x[0].split(size)]
        yield member, torch.cat(outputs)


def repeat_last_step(pack: Pack, pause: Pause, loss: Loss, extras: Extras, client_extras: Extras) -> Weights:
    """Each client's weights after one more step on the samples of its last, on another loss."""
    weights, moments = tree_map(lambda t: to_device(t, pack.resources.device), (pause.weights, pause.moments))
    options = FitOptions(pack.info.lr, loss=loss, moments=moments)
    options = with_extras(options, extras, client_extras, len(pack.clients), pack.resources.device)
    pack.ledger.passes += np.bincount(pause.plan.member, pause.plan.count, len(pack.clients))
    return pack.follow(weights, pause.plan, options, False, False)
