"""The pack that an algorithm's work runs on, and its call for local training."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from simulator.engine.batches.batch import Extras, Loss, task_loss
from simulator.engine.batches.plan import Plan
from simulator.engine.step.learner import OptimizerState
from simulator.engine.step.options import FitOptions, GradientHook
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, require
from simulator.federation.fitting import Fitting, named_weights, with_extras, with_hook
from simulator.federation.ledger import Length
from simulator.federation.measuring import Measuring
from simulator.runtime.transfers import to_device
from simulator.torch_internals import tree_leaves


class Pack(Fitting, Measuring):
    """K of a cohort's clients. Tensors about them lead with a client axis. Weights without one are shared by all."""

    latest_plan: Plan
    reported_plan: Plan | None = None
    _is_updating = False

    @property
    def last_batches(self) -> Plan:
        """Those of each client's last step in the latest `fit`, augmented as they were."""
        return self.latest_plan.last_steps()

    @property
    def steps(self) -> np.ndarray:
        """The steps that each client took in its latest `fit`."""
        if self.resources.trainer.precision.scaling == "dynamic":
            self.readback.wait()  # Only the device knows which were skipped.
        return self._steps

    def fit(
        self,
        weights: Weights,
        *,
        loss: Loss = task_loss,
        extras: Extras | None = None,
        client_extras: Extras | None = None,
        only: Collection[str] | None = None,
        proximal: float = 0.0,
        anchor: Weights | None = None,
        correct: Weights | None = None,
        gradient: GradientHook | None = None,
        memory: Weights | None = None,
        batches: int = 1,
        poisson: bool = False,
        epochs: int | None = None,
        steps: int | None = None,
        lr: float | None = None,
        views: int = 0,
        optimizer: str | OptimizerState | None = None,
        again: Plan | None = None,
        reported: bool = True,
        checked: bool = True,
        share: float | np.ndarray = 1.0,
        rows: Sequence[Any] | None = None,
        labels: Sequence[Any] | None = None,
        repeats: int = 1,
        draw: str | None = None,
    ) -> Weights:
        """Each client's weights after local training from `weights`, on loss + proximal / 2 * |w - anchor|^2.

        The loss finds `extras`, and its own client's part of `client_extras` [K, ...], in `batch.extras`.
        `only` names the weights that may change, and the `anchor` is by default `weights`. `correct` is added to the
        gradient at every step. `epochs`, `steps` and `lr` replace the `local.*` settings; `lr` is not scheduled.
        `gradient` takes each `LocalStep`, which has so many `batches`, and gives the optimiser its gradient. What it
        leaves in its `memory` [K, ...] is in that dictionary afterwards. With `poisson`, samples join steps by chance.
        With `views`, each sample is augmented that many times. The optimiser's state is fresh, unless `optimizer`
        names a place in the clients' state to keep it, or is a dictionary that keeps it.
        `again` is an earlier fit's `last_batches`, on which to take one more step.
        The loss is `reported` as `train/loss`. The weights need not be `checked` for divergence if all are sent.
        The clock charges each client for this `share` of the arithmetic, where others do the rest.
        Each client trains on its `rows`, if those are given, and with its `labels` for them. A batch serves for so many
        steps in a row as it `repeats`. A fit that only some packs make needs a name to `draw` its batches by, so that
        later fits keep theirs.
        """
        layout, where = self.resources.trainer.layout, (len(self.clients), self.resources.device)
        chosen = set(layout.shapes) if only is None else named_weights(self.resources.trainer, only)
        names = [name for name in layout.parameters if name in chosen]
        if not names:  # The passes are still made, for the loss and for any buffers.
            names, lr, optimizer = layout.parameters, 0.0, None
        moments = None
        if isinstance(optimizer, str):
            moments = self.state.get(optimizer, {key: t[0] for key, t in self._fresh_moments(names, 1).items()})
        elif (moments := optimizer) is not None:
            moments.update(
                {key: to_device(t, where[1]) for key, t in moments.items()} or self._fresh_moments(names, where[0])
            )
        options = FitOptions(self.info.lr if lr is None else lr, proximal, anchor, loss, names, views, moments)
        options = replace(options, is_update=True) if self._is_updating else options
        options = with_extras(options, extras, client_extras, *where)
        if correct:
            self._receive(correct)
            options = replace(options, correction=self.expand(correct))
        options = with_hook(options, gradient, memory, batches, poisson, *where)
        planner = self._planner(rows, labels)
        require(repeats >= 1, "pack.fit: repeats", repeats, "1 or more")
        if poisson and (planner.chosen is not None or repeats > 1):
            raise ConfigError("pack.fit: steps that samples join by chance take no rows=, labels= or repeats=")
        plans = (again or self._plan(planner, epochs, steps, poisson, draw and f"{draw} {k}") for k in range(batches))
        plan, *others = (each.repeated(repeats) if repeats > 1 else each for each in plans)
        self.traffic.receive([t for t in tree_leaves(extras) if np.ndim(t)])  # A number is a setting, and is not sent.
        trained = self._follow(weights, replace(plan, others=tuple(others)), options, reported, checked)
        self.latest_plan, self.reported_plan = plan, plan if reported else self.reported_plan
        cost = share * self._step_cost(weights, plan, replace(options, gradient=gradient), batches)
        if again or planner.chosen is not None:
            self.ledger.passes += cost * np.bincount(plan.member, plan.count, len(self.clients))
        else:
            self.ledger.add_fit(Length(epochs, steps, poisson), cost * repeats)
        if isinstance(optimizer, str) and moments:
            self.state.set(optimizer, moments)
        for name in layout.buffers:
            if name not in chosen:
                trained[name].copy_(weights[name])
        return trained

    def update(self, weights: Weights, **how: Any) -> Weights:
        """What `fit` changes, given the same arguments: each client's trained weights minus `weights`."""
        self._is_updating = True
        try:
            return self.difference(self.fit(weights, checked=False, **how), weights)
        finally:
            self._is_updating = False
