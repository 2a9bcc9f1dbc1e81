"""The pack that an algorithm's work runs on."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from simulator import randomness
from simulator.aggregation.dp_sgd import EXPECTED
from simulator.engine.batches import Extras, Loss, task_loss
from simulator.engine.chunks import ClientChunks, MaskedMeasure, Measured, summed_by_member
from simulator.engine.learner import OptimizerState
from simulator.engine.loss_scales import SMALLEST, LossScales
from simulator.engine.options import FitOptions, GradientHook
from simulator.engine.plan import Plan
from simulator.engine.splits import SERVER
from simulator.engine.stacked.optimizers import fresh_moments
from simulator.engine.trainer import summed
from simulator.engine.weights import Weights
from simulator.errors import ConfigError, Diverged, require
from simulator.federation.client_state import PackState
from simulator.federation.fit_arguments import named_weights, with_extras, with_hook
from simulator.federation.ledger import Length
from simulator.federation.resources import Resources, RoundInfo
from simulator.federation.stats import Event
from simulator.federation.traffic import Traffic
from simulator.population.cohort import Cohort
from simulator.runtime.transfers import Readback, to_device

LOSS_SCALE, PRIVATE_STEPS = "loss_scale", "private steps"
BARE = "the one tensor"


class Pack:
    """K of a cohort's clients. Tensors about them lead with a client axis. Weights without one are shared by all."""

    def __init__(
        self,
        resources: Resources,
        info: RoundInfo,
        cohort: Cohort,
        places: np.ndarray,
        key: int,
        traffic: Traffic,
        state: PackState,
        readback: Readback,
        width: float = 1.0,
    ) -> None:
        self.clients, self.sizes = cohort.clients, resources.data.sizes(cohort.clients)
        self.places = places
        """Where they stand in the cohort, and so in whatever is gathered from it."""
        self.state = state
        """Kept across rounds, and checkpointed."""
        self.width = width
        """Of their model, as a share of the whole's."""
        self.readback = readback
        """The exchange's one wait for the device."""
        self.losses: np.ndarray | None = None
        """After that wait: each client's mean loss in its latest reported `fit`; NaN if it took no step."""
        self._steps = np.zeros(len(places), int)
        self.samples = np.zeros(len(places), int)
        """What each client has trained on in all its fits."""
        self.traffic, self.ledger = traffic, traffic.ledger
        self.private_steps = torch.zeros(len(places), dtype=torch.long)
        """Under DP-SGD, after a `fit`: all that each client has ever taken."""
        self.events: set[Event] = set()
        self.taken_steps = self.skipped_steps = 0
        """Totals over all its clients and fits."""
        self.resources, self.info, self.cohort, self._key = resources, info, cohort, key

    @property
    def parameters(self) -> list[str]:
        """The names of the trainable weights. The others are buffers."""
        return self.resources.trainer.layout.parameters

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
        optimizer: str | None = None,
        reported: bool = True,
        checked: bool = True,
        share: float | np.ndarray = 1.0,
    ) -> Weights:
        """Each client's weights after local training from `weights`, on loss + proximal / 2 * |w - anchor|^2.

        The loss finds `extras`, and its own client's part of `client_extras` [K, ...], in `batch.extras`.
        `only` names the weights that may change, and the `anchor` is by default `weights`. `correct` is added to the
        gradient at every step. `epochs`, `steps` and `lr` replace the `local.*` settings; `lr` is not scheduled.
        `gradient` takes each `LocalStep`, which has so many `batches`, and gives the optimiser its gradient. What it
        leaves in its `memory` [K, ...] is in that dictionary afterwards. With `poisson`, samples join steps by chance.
        With `views`, each sample is augmented that many times. The optimiser's state is fresh, unless `optimizer`
        names a place in the clients' state to keep it.
        The loss is `reported` as `train/loss`. The weights need not be `checked` for divergence if all are sent.
        The clock charges each client for this `share` of the arithmetic, where others do the rest.
        """
        layout, where = self.resources.trainer.layout, (len(self.clients), self.resources.device)
        chosen = set(layout.shapes) if only is None else named_weights(self.resources.trainer, only)
        names = [name for name in layout.parameters if name in chosen]
        if not names:  # The passes are still made, for the loss and for any buffers.
            names, lr, optimizer = layout.parameters, 0.0, None
        moments = None
        if optimizer is not None:
            moments = self.state.get(optimizer, {key: t[0] for key, t in self.fresh_moments(names, 1).items()})
        options = FitOptions(self.info.lr if lr is None else lr, proximal, anchor, loss, names, views, moments)
        options = with_extras(options, extras, client_extras, *where)
        if correct:
            self._receive(correct)
            options = replace(options, correction=self.expand(correct))
        has_hook = gradient is not None
        if self.info.dp_sgd:
            self._refuse_under_dp_sgd(has_hook, "has a gradient hook of its own")
            expected = np.minimum(self.sizes, self.resources.planner.local.samples_a_step).astype(np.float32)
            gradient, memory, poisson = self.info.dp_sgd.gradient, {EXPECTED: torch.from_numpy(expected)}, True
        options = with_hook(options, gradient, memory, batches, poisson, *where)
        plan, *others = (self.plan(epochs, steps, poisson) for _ in range(batches))
        if self.info.dp_sgd:
            steps_now = torch.from_numpy(np.bincount(plan.member, minlength=len(self.clients)))
            self.private_steps = self.state.get(PRIVATE_STEPS, torch.tensor(0)) + steps_now
            self.state.set(PRIVATE_STEPS, self.private_steps)
        self.traffic.receive([t for t in tree_leaves(extras) if np.ndim(t)])  # A number is a setting, and is not sent.
        trained = self.follow(weights, replace(plan, others=tuple(others)), options, reported, checked)
        cost = self._step_cost(weights, plan, options if has_hook else replace(options, gradient=None), batches)
        self.ledger.add_fit(Length(epochs, steps, poisson), share * cost)
        if optimizer and moments:
            self.state.set(optimizer, moments)
        for name in layout.buffers:
            if name not in chosen:
                trained[name].copy_(weights[name])
        return trained

    def update(self, weights: Weights, **how: Any) -> Weights:
        """What `fit` changes, given the same arguments: each client's trained weights minus `weights`."""
        return self.resources.trainer.layout.difference(self.fit(weights, checked=False, **how), weights)

    @torch.no_grad()
    def apply(self, measure: Callable[..., Any], weights: Weights, split: str = "train", masked: bool = False) -> Any:
        """The tensor or dictionary that `measure(module, x, y)` returns, added up over each client's chunks [K, ...].

        The module is in evaluation mode with the client's weights, and the samples are not augmented. Chunks of equal
        size are stacked. A `masked` measure also gets `real` [B], which is 0 for padding, so that all chunks can be.
        """

        def of_chunk(module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> dict[str, Tensor]:
            found = measure(module, x, y, real) if masked else measure(module, x, y)
            values = found if isinstance(found, Mapping) else {BARE: found}
            if odd := [value for value in values.values() if not isinstance(value, Tensor)]:
                raise ConfigError(f"pack.apply: the measure gives a {type(odd[0]).__name__}, where a tensor is wanted")
            return dict(values)

        resources, found = self.resources, self.chunks(of_chunk, weights, split, masked)
        if found:
            totals = summed_by_member(found, len(self.clients), resources.device)
            if split != SERVER:
                self.count_pass(measure, weights, split, masked)
        else:
            # No client has samples, so one is borrowed to learn the shapes of the zeros.
            x, y = next(resources.splits.chunks(split, np.zeros(1, int)))
            shapes = of_chunk(resources.trainer.module.eval(), x, y, torch.ones(1, device=resources.device))
            totals = {name: tensor.new_zeros(len(self.clients), *tensor.shape) for name, tensor in shapes.items()}
        return totals.get(BARE, totals)

    def loss(self, weights: Weights) -> Tensor:
        """Each client's mean loss on its training samples [K], in evaluation mode; 0 if it has none."""
        losses = self.resources.trainer.task.losses
        sums = self.apply(lambda module, x, y, real: (losses(module(x), y) * real).sum(), weights, masked=True)
        return sums / to_device(self.sizes.clip(min=1).astype(np.float32), sums.device)

    def server_outputs(self, weights: Weights) -> Tensor:
        """The outputs of each client's model for the server's N samples [K, N, ...], in evaluation mode."""
        pieces: list[list[Tensor]] = [[] for _ in self.clients]
        logits = self.resources.trainer.task.logits
        for members, _, values in self.chunks(lambda module, x, *_: {BARE: logits(module(x))}, weights, SERVER, False):
            for member, outputs in zip(members, values[BARE], strict=True):
                pieces[member].append(outputs)
        return torch.stack([torch.cat(own) for own in pieces])

    def chunks(self, measure: MaskedMeasure, weights: Weights, split: str, may_pad: bool) -> list[Measured]:
        """What `measure` returns for each chunk of each client's samples."""
        resources, clients = self.resources, self.clients.tolist()
        rows = resources.splits.rows_of_each(split, self.clients)
        if split == SERVER:
            self.events.add("server data")
        else:
            self._refuse_under_dp_sgd(True, "reads the clients' samples outside training, without noise")
            self._receive(weights)
        chunks = ClientChunks(
            resources.splits.loaders[split],
            rows,
            resources.splits.chunk,
            resources.splits.room,
            lambda member: randomness.key(resources.seed, f"apply {split}", self.info.number, clients[member]),
        )
        return resources.trainer.apply(measure, weights, chunks, may_pad)

    def count(self, up: int | np.ndarray = 0, down: int | np.ndarray = 0) -> None:
        """Bytes that the pack's clients send or receive, besides their messages and what they `receive`.

        An array has each client's, and a number their total.
        """
        self.traffic.count(up, down)
        self.traffic.is_declared |= bool(np.any(down))

    def count_pass(
        self,
        measure: Callable[..., Any],
        weights: Weights,
        split: str = "train",
        masked: bool = False,
        samples: np.ndarray | None = None,
    ) -> None:
        """Charge the clients for the arithmetic of `apply`, over a split or over so many `samples` [K]."""
        if meter := self.info.meter:
            splits, member = self.resources.splits, int(self.sizes.argmax())
            rows = splits.rows("train", self.clients[member]) if self.sizes.any() else self.resources.data.rows[:1]
            cost = meter.of_pass(
                self.resources.trainer, self._own(weights, member), self.info.model, rows, measure, masked
            )
            if samples is None:
                samples = np.array([len(own) for own in splits.rows_of_each(split, self.clients)])
            self.ledger.passes += cost * samples

    def receive(self, value: Any, counted: bool = True) -> None:
        """Count tensors as sent to each of the clients, once. If not `counted`, the clients have them already.

        The weights without a client axis that `fit` and `apply` are given, and a fit's `extras`, are received so.
        """
        self.traffic.receive(value, counted)
        self.traffic.is_declared = True

    def choose(self, models: Sequence[Weights], choices: np.ndarray | Tensor) -> Weights:
        """For each client, the model that `choices` [K] picks. It receives that one."""
        numbers = np.array(choices.tolist())
        for number in np.unique(numbers).tolist():
            self.traffic.receive(models[number], by=numbers == number)
        return {name: torch.stack([models[number][name] for number in numbers.tolist()]) for name in models[0]}

    def expand(self, weights: Weights) -> Weights:
        """Views with a client axis, of weights that may or may not have one."""
        shapes = self.resources.trainer.layout.shapes
        return {name: tensor.expand(len(self.clients), *shapes[name]) for name, tensor in weights.items()}

    def diverged(self, member: int, what: str) -> Diverged:
        advice = "precision.loss_scale=dynamic, " if isinstance(self.resources.trainer.precision.scaling, float) else ""
        return Diverged(
            f"round {self.info.number}: client {self.resources.data.names[self.clients[member]]} diverged: "
            f"{what} is not finite. "
            f"Try {advice}a lower local.lr or local.clip{self.resources.trainer.task.advice}"
        )

    def plan(self, epochs: int | None = None, steps: int | None = None, poisson: bool = False) -> Plan:
        for name, value in (("epochs", epochs), ("steps", steps)):
            require(
                value is None or (isinstance(value, Integral) and value >= 1), f"pack.fit: {name}", value, "1 or more"
            )
        require(None in (epochs, steps), "pack.fit: steps", steps, "given without epochs")
        key, self._key = self._key, (self._key + 1) % 2**64  # Another fit draws other batches.
        planner = self.resources.planner.with_epochs(epochs, steps)
        return (planner.poisson_plan if poisson else planner.plan)(self.cohort, key)

    def follow(self, weights: Weights, plan: Plan, options: FitOptions, reported: bool, checked: bool) -> Weights:
        trainer, scales, clients = self.resources.trainer, self._scales(), len(self.clients)
        self._receive(weights, options.anchor or {})
        result = trainer.fit(weights, plan, replace(options, scales=scales) if scales else options)
        self._steps = steps = np.bincount(plan.member, minlength=clients)
        self.samples += np.bincount(plan.member, plan.count, clients).astype(int)
        if (goes_on := steps.max() > 1) or options.moments or trainer.local.nesterov:
            self.events.add("momentum")
        if goes_on or options.anchor or not options.proximal:
            self.events.add("pull")

        def note_steps(counts: np.ndarray, losses: Tensor, taken: Tensor) -> None:
            sums, skipped = summed(losses.numpy(), counts), ~taken.numpy()
            if not (sound := np.isfinite(sums) | skipped).all():
                raise self.diverged(int(plan.member[sound.argmin()]), "its loss")
            if reported:
                self.losses = plan.mean_by_member(sums)
            steps[:] -= np.bincount(plan.member[skipped], minlength=clients)
            self.taken_steps, self.skipped_steps = (
                self.taken_steps + int(steps.sum()),
                self.skipped_steps + int(skipped.sum()),
            )

        self.readback.later(functools.partial(note_steps, result.counts), result.losses, result.taken)
        if checked:
            self._check(result.weights, options.only or trainer.layout.parameters)
        if scales and scales.dynamic:
            self.readback.later(self._check_scales, scales.value)
            self.state.set(LOSS_SCALE, scales.tensors())
        return result.weights

    def _step_cost(self, weights: Weights, plan: Plan, options: FitOptions, batches: int) -> float:
        meter, trainer = self.info.meter, self.resources.trainer
        if meter is None or not len(plan.step) or meter.is_plain(trainer, options):
            return 1.0
        member, rows = int(plan.member[0]), plan.rows[plan.first[0] :][: plan.count[0]]
        return meter.of_fit(
            trainer, self._own(weights, member), self.info.model, rows, options.of_member(member), batches
        )

    def _own(self, weights: Weights, member: int) -> Weights:
        stacks = self.resources.trainer.layout.expanded(weights, len(self.clients))
        return {name: stack[member] for name, stack in stacks.items()}

    def _refuse_under_dp_sgd(self, is_so: object, what: str) -> None:
        if self.info.dp_sgd and is_so:
            raise ConfigError(f"privacy=dp_sgd: the algorithm {what}")

    def _check(self, trained: Weights, names: Collection[str]) -> None:
        # A buffer may hold infinities, as a mask does.
        buffers = [name for name in self.resources.trainer.layout.buffers if trained[name].is_floating_point()]
        checked = [*names, *buffers]

        def check(sums: Tensor) -> None:
            faults = torch.cat([~sums[: len(names)].isfinite(), sums[len(names) :].isnan()]).nonzero()
            if len(faults):
                raise self.diverged(int(faults[0, 1]), f"its {checked[faults[0, 0]]}")

        self.readback.later(check, torch.stack([trained[n].unsqueeze(1).flatten(1).sum(1).float() for n in checked]))

    def _check_scales(self, values: Tensor) -> None:
        if (exhausted := values < SMALLEST).any():
            raise self.diverged(int(exhausted.int().argmax()), "its gradient, at any loss scale,")

    def _receive(self, *given: Weights) -> None:
        shapes = self.resources.trainer.layout.shapes
        self.traffic.receive([{name: w for name, w in each.items() if w.shape == shapes[name]} for each in given])

    def fresh_moments(self, names: Collection[str], clients: int) -> OptimizerState:
        trainer = self.resources.trainer
        stacks = trainer.layout.expanded(trainer.layout.held(), clients)
        return fresh_moments(trainer.local, {name: stacks[name] for name in names})

    def _scales(self) -> LossScales | None:
        if (scaling := self.resources.trainer.precision.scaling) is None:
            return None
        first = LossScales.first(scaling, self.resources.device)
        if scaling == "dynamic":
            return LossScales(**self.state.get(LOSS_SCALE, first), dynamic=True)
        return LossScales(**{name: tensor.expand(len(self.clients)) for name, tensor in first.items()}, dynamic=False)
