"""The pack that an algorithm's work runs on."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.engine.batches import Plan
from simulator.engine.client_state import PackState
from simulator.engine.feed import Loss, task_loss
from simulator.engine.learner import Moments
from simulator.engine.scales import SMALLEST, Scales
from simulator.engine.trainer import Lesson
from simulator.engine.weights import Weights
from simulator.errors import Diverged
from simulator.population.cohort import Cohort
from simulator.tasks.task import Measure

if TYPE_CHECKING:
    from simulator.engine.federation import Federation

LOSS_SCALE = "loss_scale"


@dataclass(frozen=True)
class Pause:
    """Where a pack's training stands after its last step. It is kept off the device."""

    weights: Weights
    moments: Moments
    plan: Plan


class Pack:
    """K of a cohort's clients. Tensors about them lead with a client axis. Weights without one are shared by all."""

    def __init__(
        self,
        fed: "Federation",
        cohort: Cohort,
        places: np.ndarray,
        key: int,
        state: PackState | None,
        received: dict[int, Tensor],
    ) -> None:
        self.clients, self.sizes = cohort.clients, fed.data.sizes(cohort.clients)
        self.places = places
        """Where they stand in the cohort, and so in whatever is gathered from it."""
        if state is not None:
            self.state = state
            """Kept across rounds, and checkpointed."""
        self.losses: np.ndarray | None = None
        """Each client's mean loss in its latest reported `fit`; NaN if it took no step."""
        self.steps = np.zeros(len(places), int)
        """The steps that each client took in its latest `fit`."""
        self.samples, self.traffic = np.zeros(len(places), int), np.zeros(len(places))
        """What each client has trained on in all its fits, and the bytes that it has sent and received."""
        self.skipped_steps = self.bytes_up = self.bytes_down = 0
        """Totals over all its clients and fits."""
        self._fed, self._cohort, self._key = fed, cohort, key
        self._received = received
        """The shared weights that have been counted, by id. The members of a cluster receive them once."""

    def fit(
        self,
        weights: Weights,
        *,
        loss: Loss = task_loss,
        only: Collection[str] | None = None,
        proximal: float = 0.0,
        anchor: Weights | None = None,
        correct: Weights | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        views: int = 0,
        optimizer: str | None = None,
        reported: bool = True,
        checked: bool = True,
    ) -> Weights:
        """Each client's weights after local training from `weights`, on loss + proximal / 2 * |w - anchor|^2.

        `only` names the weights that may change, and the `anchor` is by default `weights`. `correct` is added to the
        gradient at every step. `epochs` and `lr` replace the `local.*` settings, and the rate is then not scheduled.
        With `views`, each sample is augmented that many times. The optimiser's state is fresh, unless `optimizer`
        names a place in the clients' state to keep it.
        The loss is `reported` as `train/loss`. The weights need not be `checked` for divergence if all are sent.
        """
        layout = self._fed.trainer.layout
        names = layout.parameters if only is None else [name for name in layout.parameters if name in only]
        moments = None if optimizer is None else self.state.get(optimizer, self._fresh_moments(names))
        lesson = Lesson(self._fed.lr if lr is None else lr, proximal, anchor, loss, names, views, moments)
        if correct:
            stacks = {name: term.expand(len(self.clients), *layout.shapes[name]) for name, term in correct.items()}
            lesson = replace(lesson, correction=stacks)
        trained = self._follow(weights, self._plan(epochs), lesson, reported, checked)
        if optimizer and moments:
            self.state.set(optimizer, moments)
        for name in layout.buffers:
            if only is not None and name not in only:
                trained[name].copy_(weights[name])
        return trained

    def fit_and_pause(self, weights: Weights, loss: Loss) -> Pause:
        """Like `fit`, for training that goes on in a later exchange of this round, with the same optimiser."""
        plan, fresh = self._plan(None), self._fresh_moments(self._fed.trainer.layout.parameters)
        moments = {key: zeros.new_zeros(len(self.clients), *zeros.shape) for key, zeros in fresh.items()}
        trained = self._follow(weights, plan, Lesson(self._fed.lr, loss=loss, moments=moments), True, True)
        return Pause(_on(trained, "cpu"), _on(moments, "cpu"), plan.last_steps())

    def last_outputs(self, pause: Pause) -> Iterator[tuple[int, Tensor]]:
        """For each client that has taken a step: its place, and its output for that step's samples, as in training."""
        trainer, plan, size = self._fed.trainer, pause.plan, self._fed.trainer.local.batch_size
        feed, module = trainer.feed(plan, 0), trainer.module.train()
        for entry, (member, count) in enumerate(zip(plan.member.tolist(), plan.count.tolist(), strict=True)):
            trainer.layout.load({name: stack[member].to(self._fed.device) for name, stack in pause.weights.items()})
            randomness.seed_globals(int(plan.seeds[member]), self._fed.device)
            with torch.no_grad():
                outputs = [module(x) for x in feed.batch(slice(entry, entry + 1), slice(count)).x[0].split(size)]
            yield member, torch.cat(outputs)

    def repeat_last_step(self, pause: Pause, loss: Loss) -> Weights:
        """Each client's weights after one more step on the samples of its last, on another loss."""
        lesson = Lesson(self._fed.lr, loss=loss, moments=_on(pause.moments, self._fed.device))
        return self._follow(_on(pause.weights, self._fed.device), pause.plan, lesson, False, False)

    def update(self, weights: Weights, **how: Any) -> Weights:
        """What `fit` changes, given the same arguments: each client's trained weights minus `weights`."""
        return self._fed.trainer.layout.difference(self.fit(weights, checked=False, **how), weights)

    @torch.no_grad()
    def apply(self, measure: Measure, weights: Weights, split: str = "train") -> dict[str, Tensor]:
        """What `measure` returns, added up over the chunks of each client's samples [K, ...].

        The module is in evaluation mode with the client's weights, and the samples are not augmented.
        """
        totals = []
        for parts in self.chunks(measure, weights, split):
            totals.append(
                {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]} if parts else {}
            )
        if not (known := next(filter(None, totals), None)):
            # No client has samples, so one is borrowed to learn the shapes of the zeros.
            known = measure(self._fed.trainer.module, *next(self._fed.splits.chunks(split, np.zeros(1, int))))
        return {
            name: torch.stack([total.get(name, torch.zeros_like(t)) for total in totals]) for name, t in known.items()
        }

    @torch.no_grad()
    def chunks(self, measure: Measure, weights: Weights, split: str) -> Iterator[list[dict[str, Tensor]]]:
        """For each client in turn, what `measure` returns for each chunk of its samples."""
        fed = self._fed
        module, stack = fed.trainer.module.eval(), fed.trainer.layout.expanded(weights, len(self.clients))
        for member, client in enumerate(self.clients.tolist()):
            fed.trainer.layout.load({name: tensor[member] for name, tensor in stack.items()})
            randomness.seed_globals(randomness.key(fed.seed, f"apply {split}", fed.round, client), fed.device)
            yield [measure(module, x, y) for x, y in fed.splits.chunks(split, fed.splits.rows(split, client))]

    def count(self, up: int | np.ndarray = 0, down: int | np.ndarray = 0) -> None:
        """Bytes that the pack's clients send or receive, besides their messages and the shared weights of a `fit`.

        An array has each client's, and a number their total.
        """
        self.bytes_up += int(np.sum(up))
        self.bytes_down += int(np.sum(down))
        self.traffic += sum(size if np.ndim(size) else size / len(self.clients) for size in (up, down))

    def diverged(self, member: int, what: str) -> Diverged:
        static = isinstance(self._fed.trainer.precision.scaling, float)
        return Diverged(
            f"round {self._fed.round}: client {self._fed.data.names[self.clients[member]]} diverged: "
            f"{what} is not finite. "
            f"Try {'precision.loss_scale=dynamic, ' * static}a lower local.lr, local.clip or data.normalize=true"
        )

    def _plan(self, epochs: int | None) -> Plan:
        key, self._key = self._key, (self._key + 1) % 2**64  # Another fit draws other batches.
        return self._fed.planner.with_epochs(epochs).plan(self._cohort, key)

    def _follow(self, weights: Weights, plan: Plan, lesson: Lesson, reported: bool, checked: bool) -> Weights:
        trainer, scales = self._fed.trainer, self._scales()
        self._receive(weights, lesson.anchor or {})
        outcome = trainer.fit(weights, plan, replace(lesson, scales=scales) if scales else lesson)
        if not (sound := np.isfinite(outcome.losses) | ~outcome.taken).all():
            raise self.diverged(int(plan.member[sound.argmin()]), "its loss")
        if checked:
            self._check(outcome.weights, lesson.only or trainer.layout.parameters)
        if scales and scales.dynamic:
            if (exhausted := scales.value.cpu() < SMALLEST).any():
                raise self.diverged(int(exhausted.int().argmax()), "its gradient, at any loss scale,")
            self.state.set(LOSS_SCALE, scales.tensors())
        if reported:
            self.losses = plan.mean_by_member(outcome.losses)
        self.steps = np.bincount(plan.member[outcome.taken], minlength=len(self.clients))
        self.samples += np.bincount(plan.member, plan.count, len(self.clients)).astype(int)
        self.skipped_steps += int((~outcome.taken).sum())
        return outcome.weights

    def _check(self, trained: Weights, names: Collection[str]) -> None:
        # A buffer may hold infinities, as a mask does.
        buffers = [name for name in self._fed.trainer.layout.buffers if trained[name].is_floating_point()]
        checked = [*names, *buffers]
        sums = torch.stack([trained[name].unsqueeze(1).flatten(1).sum(1).float() for name in checked]).cpu()
        faults = torch.cat([~sums[: len(names)].isfinite(), sums[len(names) :].isnan()]).nonzero()
        if len(faults):
            raise self.diverged(int(faults[0, 1]), f"its {checked[faults[0, 0]]}")

    def _receive(self, *given: Weights) -> None:
        shapes, size = self._fed.trainer.layout.shapes, 0
        for weights in given:
            for name, tensor in weights.items():
                if tensor.shape == shapes[name] and id(tensor) not in self._received:
                    self._received[id(tensor)] = tensor
                    size += tensor.nbytes
        self.count(down=size * len(self.clients))

    def _fresh_moments(self, names: Collection[str]) -> Moments:
        trainer = self._fed.trainer
        kinds = [*trainer.local.moments, *["step"] * (trainer.local.optimizer != "sgd")]
        return {
            f"{kind}/{name}": torch.zeros(
                () if kind == "step" else trainer.layout.shapes[name], device=self._fed.device
            )
            for kind in kinds
            for name in names
        }

    def _scales(self) -> Scales | None:
        if (scaling := self._fed.trainer.precision.scaling) is None:
            return None
        first = Scales.first(scaling, self._fed.device)
        if scaling == "dynamic":
            return Scales(**self.state.get(LOSS_SCALE, first), dynamic=True)
        return Scales(**{name: tensor.expand(len(self.clients)) for name, tensor in first.items()}, dynamic=False)


def _on(tensors: dict[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
