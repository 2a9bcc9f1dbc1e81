"""Scoring the global model and the personal ones. The ranks share the work, in fixed parts."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.choices import Count, NotNegative, Whole
from simulator.engine.weights import Weights, moved, times
from simulator.errors import Diverged, needs_memory, require
from simulator.evaluation.dissimilarity import dissimilarity
from simulator.evaluation.pooled import attack_success, in_chunks, measure_chunks, measure_pooled, readable
from simulator.evaluation.scored import ByClient, Scored, Summary, end_to_end
from simulator.federation.federation import Federation
from simulator.federation.messages import Message, Sum
from simulator.federation.pack import Pack
from simulator.federation.rounds import Widths
from simulator.federation.surveys import survey_in_chunks
from simulator.notes import Notes
from simulator.runtime.memory import bounded_heap
from simulator.tasks.classification import labelled_rows
from simulator.tasks.pooled_scores import pooled_scores
from simulator.tasks.task import OUTPUT, Measure, lower_is_better
from simulator.tasks.text_scores import TEXT_SCORES


@dataclass(frozen=True)
class Finetune:
    epochs: Whole
    lr: NotNegative | None

    def __post_init__(self) -> None:
        require(self.lr is None or self.epochs, "eval.finetune.lr", self.lr, "null unless eval.finetune.epochs is set")


@dataclass(frozen=True)
class EvalConfig:
    every: Whole
    metrics: tuple[str, ...]
    finetune: Finetune
    answer_tokens: Count

    @property
    def pooled(self) -> list[str]:
        return [name for name in self.metrics if name not in ("dissimilarity", *TEXT_SCORES)]


@dataclass(frozen=True)
class Models:
    """What a method has trained so far."""

    shared: Weights
    personal: Callable[[Pack], Weights] | None = None
    """The weights in which each client's own model differs from `shared`."""
    global_model: Literal["shared", "mean", "none"] = "shared"
    """`mean` is `shared` with the mean, by samples held, of the personal weights."""
    scores: Measure | None = None
    """Each sample's scores, if they are not just the task's of the module's output."""
    server: nn.Module | None = None
    """A model of the server's own, to be saved where there is no global one."""
    predict: Callable[[nn.Module, Tensor], Tensor] | None = field(default=None, kw_only=True)
    """The output to score, of the module and a batch's features, if that is not the module's own."""
    evaluate: Callable[[], Mapping[str, Any]] | None = field(default=None, kw_only=True)
    """The method's own scores, by name: each a number, or one for each of `fed.all_clients`."""
    widths: Widths | None = field(default=None, kw_only=True)
    """Of the personal models."""
    adapts: bool = field(default=False, kw_only=True)
    """Whether `personal` works each model out from the client's data, so that unseen clients get one too."""


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    by_client: ByClient
    model: Weights | None
    """The global model."""
    outputs: dict[str, tuple[np.ndarray, np.ndarray]]
    """If they are kept: for each split, some rows and their outputs, by the personal models if there are any."""


class _Part(NamedTuple):
    """Of a split."""

    scored: Scored
    rows: np.ndarray


class Evaluator:
    def __init__(self, fed: Federation, settings: EvalConfig) -> None:
        self._fed, self._settings = fed, settings
        self._pooled = pooled_scores(settings.pooled, fed.trainer.task, fed.all_data, Notes())
        self._keeps_outputs = bool(self._pooled) or fed.trainer.task.has_metrics

    def score(self, models: Models) -> Scores:
        advice = f"Lower {'task.bank' if self._fed.trainer.task.views else 'data.test_fraction'} or the model's size"
        advice = "Drop eval.metrics, which keeps every output" if self._settings.pooled else advice
        with needs_memory("scoring", advice):
            return self._fed.on_safe_route(lambda: self._score(models))

    def _score(self, models: Models) -> Scores:
        fed, data, finetunes = self._fed, self._fed.data, self._settings.finetune.epochs > 0
        usual, metrics = fed.trainer.task.scorer(functools.partial(self._survey, models.shared))

        def measure(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            called: Any = functools.partial(models.predict, module) if models.predict else module
            found = (models.scores or usual)(called, x, y)
            return {name: values for name, values in found.items() if name != OUTPUT or self._keeps_outputs}

        self._outputs: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._summary = Summary(fed.trainer.task, data, self._pooled)
        by_client: ByClient = {}
        own: ByClient = {}
        clients, done = data.among_seen(np.arange(data.population)), dict[str, _Part]()
        averaged = self._averaged(clients, models) if models.personal and models.global_model == "mean" else {}
        model = None if models.global_model == "none" else models.shared | averaged
        if models.personal or finetunes:
            # The global model then differs from each client's only in the personal weights, and they share a pass.
            shares_pass = fed.trainer.stacks_passes and not (finetunes or models.widths)
            own, pooled, done = self._score_clients(clients, models, measure, averaged if shares_pass else {})
            metrics |= pooled
        if model is not None:
            pooled, by_client = self._score_pooled(model, measure, done)
            metrics |= pooled | attack_success(fed, model, measure)
            if "dissimilarity" in self._settings.metrics:
                metrics["train/dissimilarity"] = dissimilarity(fed)
        seen = own if models.personal or finetunes else _among(by_client, data.unseen, False)
        unseen = _among(by_client, data.unseen, True)
        if models.adapts:
            unseen = self._score_clients(data.unseen, models, measure)[0]
        elif finetunes and model is not None:
            unseen = self._score_clients(data.unseen, Models(model), measure)[0]

        headline = fed.trainer.task.headline
        # All of the user's own scores count.
        personal = (
            ("",) if fed.task.mixes_samples else (headline, *TEXT_SCORES, *["loss"] * fed.data.has_ragged_targets)
        )
        for prefix, scores in (("personal/", seen), ("unseen/personal_", unseen)):
            for key, (_, values) in scores.items():
                if (name := _personal_name(key, personal)) and len(values):
                    metrics[prefix + name] = float(values.mean())
                    if name == headline:
                        worst_first = np.sort(values)[:: -1 if lower_is_better(name) else 1]
                        metrics[f"{prefix}{name}_worst10"] = float(worst_first[: -(-len(values) // 10)].mean())
                        metrics[f"{prefix}{name}_std"] = float(values.std())
        for key, name in ((key, name) for key in seen if (name := _personal_name(key, personal))):
            owners, found = zip(*(scores[key] for scores in (seen, unseen) if key in scores), strict=True)
            by_client[f"personal/{name}"] = np.concatenate(owners), np.concatenate(found)
        for name, found in models.evaluate().items() if models.evaluate else ():
            values = np.asarray(found.cpu() if isinstance(found, Tensor) else found)
            fits = values.dtype.kind in "iubf" and values.shape in ((), fed.all_clients.shape)
            require(fits, "Models(evaluate=): score", name, "a number, or one for each of fed.all_clients")
            if values.ndim:
                by_client[name] = fed.all_clients, values
            else:
                metrics[name] = float(values)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self._diverged(f"{name} is {value}")
        return Scores(metrics, by_client, model, self._outputs)

    def _diverged(self, what: str) -> Diverged:
        if not self._fed.round:
            return Diverged(f"round 0: {what}. Nothing has trained yet, so look at the model's forward and its masks")
        return Diverged(f"round {self._fed.round}: {what}. Try a lower local.lr{self._fed.trainer.task.advice}")

    def _survey(self, weights: Weights, measure: Measure, most: int) -> dict[str, Tensor]:
        fed, rows = self._fed, labelled_rows(self._fed.data)
        if len(rows) > most:
            rows = np.sort(randomness.generator(fed.seed, "surveyed samples").choice(rows, most, replace=False))
        found = measure_pooled(fed, weights, measure, {"train": rows})["train"]
        return {name: torch.from_numpy(values).to(fed.device) for name, values in found.items()}

    def _score_pooled(
        self, weights: Weights, measure: Measure, done: dict[str, _Part]
    ) -> tuple[dict[str, float], ByClient]:
        """Some samples of each split may be `done` already."""
        fed, is_apart = self._fed, self._fed.trainer.task.mixes_samples
        chunks = {
            split: self._chunks(samples.owner, is_apart, done[split].rows if split in done else samples.owner[:0])
            for split, samples in fed.data.held_out.items()
        }
        metrics: dict[str, float] = {}
        by_client: ByClient = {}
        for split, found in measure_chunks(fed, weights, measure, chunks).items():
            owner, parts = fed.data.held_out[split].owner, [done[split]] if split in done else []
            if is_apart:
                for own, values in zip(chunks[split], found, strict=True):
                    stacks = {name: each[None] for name, each in values.items()}
                    parts.append(_Part(Scored.of_chunks(owner[own[:1]], np.array([len(own)]), stacks), own))
            elif found:
                own = np.concatenate(chunks[split])
                stacks = {name: end_to_end([each[name] for each in found])[:, None] for name in found[0]}
                parts.append(_Part(Scored.of_chunks(owner[own], np.ones(len(own), int), stacks), own))
            scored, rows = Scored.joined([part.scored for part in parts]), np.concatenate([part.rows for part in parts])
            self._keep_outputs(scored, split, rows)
            # Clients that only have validation data are there to validate.
            unseen = np.isin(scored.owners, fed.data.unseen if split == "test" else fed.data.set_aside)
            for prefix, chosen in ((split, ~unseen), ("unseen", unseen & (split == "test"))):
                if chosen.any():
                    among, its_rows = (scored, rows) if chosen.all() else (scored[chosen], rows[scored.places(chosen)])
                    scores = self._summary.usual(among) | self._summary.further(among, split, its_rows)
                    metrics |= {f"{prefix}/{name}": value for name, value in scores.items()}
            by_client |= self._summary.by_client(scored, split, rows)
        return metrics, by_client

    def _chunks(self, owner: np.ndarray, by_owner: bool, done: np.ndarray) -> list[np.ndarray]:
        groups = [left := np.delete(np.arange(len(owner)), done)]
        if by_owner:
            order = left[np.argsort(owner[left], kind="stable")]
            groups = np.split(order, np.flatnonzero(np.diff(owner[order])) + 1)
        return [chunk for rows in groups if len(rows) for chunk in in_chunks(rows, self._fed.splits.chunk)]

    def _keep_outputs(self, scored: Scored, split: str, rows: np.ndarray) -> None:
        if scored.outputs is not None:
            if not np.isfinite(scored.outputs).all():
                raise self._diverged(f"the model's {split} outputs are not finite")
            self._outputs.setdefault(split, (rows, scored.outputs))

    def _averaged(self, clients: np.ndarray, models: Models) -> Weights:
        """The mean of the personal weights, by samples held."""
        fed, samples, mean = self._fed, max(int(self._fed.data.sizes(clients).sum()), 1), dict[str, Tensor]()

        def work(pack: Pack) -> dict[str, Message]:
            changes = fed.trainer.layout.difference(models.personal(pack) if models.personal else {}, models.shared)
            return {"change": Sum(times(changes, pack.sizes / samples))}

        for out in survey_in_chunks(fed, clients, work, models.adapts, models.widths):
            for name, change in out.get("change", {}).items():
                mean[name] = moved(mean.get(name, models.shared[name]), change)
        return mean

    def _score_clients(
        self, clients: np.ndarray, models: Models, measure: Measure, other: Weights | None = None
    ) -> tuple[ByClient, dict[str, float], dict[str, _Part]]:
        """The scores of each client's own model on its own data, and those of all their outputs.

        Last comes what is found on the same samples with the `other` weights in place of the personal ones.
        """
        fed, finetune, may_pad = self._fed, self._settings.finetune, not self._fed.trainer.task.mixes_samples
        measured = {(split, is_own): list[Scored]() for split in fed.data.held_out for is_own in (True, False)}

        def keep(found: list[Scored], owners: np.ndarray, counts: np.ndarray, values: dict[str, Tensor]) -> None:
            check_heap()
            found.append(Scored.of_chunks(owners, counts, {name: t.numpy() for name, t in values.items()}))

        def work(pack: Pack) -> dict[str, Message]:
            weights = fed.narrow(models.shared, pack.width) | (models.personal(pack) if models.personal else {})
            if finetune.epochs:
                lr = fed.trainer.local.lr if finetune.lr is None else finetune.lr
                weights = pack.fit(weights, epochs=finetune.epochs, lr=lr)
            for split in fed.data.held_out:
                for members, counts, *both in pack.chunks(lambda *c: measure(*c[:3]), weights, split, may_pad, other):
                    for is_own, values in zip((True, False), filter(None, both), strict=False):
                        own = functools.partial(keep, measured[split, is_own], pack.clients[members], np.array(counts))
                        pack.readback.later(own, readable(values))
            return {}

        with bounded_heap() as check_heap:
            list(survey_in_chunks(fed, clients, work, models.adapts or finetune.epochs > 0, models.widths))
        everyones = fed.group.gather(measured)
        by_client: ByClient = {}
        pooled, with_other = dict[str, float](), dict[str, _Part]()
        for split, is_own in measured:
            if not (parts := [each for own in everyones for each in own[split, is_own]]):
                continue
            scored = Scored.joined(parts)
            scored = scored[np.argsort(scored.owners, kind="stable")]
            rows = np.concatenate(fed.splits.rows_of_each(split, np.unique(scored.owners)))
            if is_own:
                self._keep_outputs(scored, split, rows)
                prefix = "personal/pooled_" if split == "test" else f"personal/{split}_pooled_"
                usual = {name: own for name, own in self._summary.usual(scored).items() if name == fed.task.headline}
                scores = usual | self._summary.further(scored, split, rows)
                pooled |= {prefix + name: value for name, value in scores.items()}
                by_client |= self._summary.by_client(scored, split, rows)
            else:
                with_other[split] = _Part(scored, rows)
        return by_client, pooled, with_other


def _among(scores: ByClient, chosen: np.ndarray, inside: bool) -> ByClient:
    masks = {name: np.isin(clients, chosen) == inside for name, (clients, _) in scores.items()}
    return {name: (clients[masks[name]], values[masks[name]]) for name, (clients, values) in scores.items()}


def _personal_name(key: str, endings: tuple[str, ...]) -> str | None:
    """`test/accuracy` is reported for each client as `accuracy`, and `val/accuracy` as `val_accuracy`."""
    split, _, score = key.partition("/")
    if "/" in score or not score.endswith(endings):
        return None
    return score if split == "test" else f"{split}_{score}"
