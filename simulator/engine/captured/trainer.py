"""The two trainers whose steps can be captured: a whole pack on one lane, and a client on each of several."""

import copy
import functools
from collections.abc import Hashable

import numpy as np
from torch import nn

from simulator.engine.bare import BareModule
from simulator.engine.captured.fit import Fit
from simulator.engine.captured.lane import Capturing, Lane
from simulator.engine.loader import Loader
from simulator.engine.local import LocalConfig
from simulator.engine.local_step import Passes
from simulator.engine.options import FitOptions
from simulator.engine.plan import Plan
from simulator.engine.stacked.chain import Chain
from simulator.engine.stacked.trainer import StackedTrainer, StackingOptions
from simulator.engine.trainer import FitResult, Trainer
from simulator.engine.weights import Weights
from simulator.runtime.drivers import forward_pass
from simulator.runtime.precision import Precision
from simulator.tasks.task import Task

MOST_LANES = 16


class CapturedTrainer(StackedTrainer):
    """For packs of at most `pack_size` clients."""

    has_fixed_shapes = True

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        local: LocalConfig,
        precision: Precision,
        loader: Loader,
        stacking: StackingOptions,
        pack_size: int,
        capturing: Capturing,
    ) -> None:
        super().__init__(module, task, local, precision, loader, stacking)
        self._pack_size, self._capturing = pack_size, capturing

    @functools.cached_property
    def _lane(self) -> Lane:
        return Lane(self, self.layout.stacked(self.layout.copy(), self._pack_size), self._capturing)

    def fit_stacked(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        may_pad = self.may_pad(weights, plan, options, is_needed=len(np.unique(plan.count)) > 1)
        fit, chain = Fit(self, weights, plan, options, may_pad), None
        self.module.train()
        if len(plan.step) and self.may_chain(options):
            chain = Chain.find(self.module, self.layout, fit.batches[0].batch(slice(1), slice(2)).x[0].clone())
        kind = fit.kind(), chain and tuple(chain.links)
        _train([self._lane], fit, kind, self.passes(chain), [np.arange(len(plan.seeds))])
        return fit.result


class LaneTrainer(Trainer):
    """Any module, unstacked and unpadded. Each lane takes the next client when it has finished one."""

    has_fixed_shapes = True

    def __init__(
        self,
        module: nn.Module,
        task: Task,
        local: LocalConfig,
        precision: Precision,
        loader: Loader,
        capturing: Capturing,
    ) -> None:
        super().__init__(module, task, local, precision, loader)
        casting = functools.partial(forward_pass, module, loader.device, precision.dtype)
        self._bare, self._capturing = BareModule(module, self.layout, casting), capturing
        self._lanes: list[Lane] = []

    def fit(self, weights: Weights, plan: Plan, options: FitOptions) -> FitResult:
        fit, clients = Fit(self, weights, plan, options, may_pad=False), len(plan.seeds)
        while len(self._lanes) < min(clients, MOST_LANES):
            # A deep copy keeps tensors that share a buffer together, as cuDNN's recurrent layers need theirs.
            own = copy.deepcopy({name: tensor.detach() for name, tensor in self.layout.held().items()})
            self._lanes.append(Lane(self, {name: tensor[None] for name, tensor in own.items()}, self._capturing))
        self.module.train()
        with self._bare.borrowed():
            _train(self._lanes[:clients], fit, fit.kind(), self._bare.passes, list(np.arange(clients)[:, None]))
        return fit.result


def _train(lanes: list[Lane], fit: Fit, kind: Hashable, passes: Passes, groups: list[np.ndarray]) -> None:
    """Queue a step on each lane in turn, so that the device can run them side by side."""
    waiting = iter(groups)
    running = {lane: lane.train(fit, kind, passes, waiting) for lane in lanes}
    for lane in lanes:
        lane.stream.fork()
    try:
        while running:
            for lane, steps in list(running.items()):
                with lane.stream.current():
                    for _ in steps:
                        if len(running) > 1:
                            break
                    else:
                        del running[lane]
    finally:
        for lane in lanes:
            lane.stream.join()
