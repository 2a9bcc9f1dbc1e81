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
from simulator.choices import NotNegative, Whole
from simulator.engine.weights import Weights, moved, times
from simulator.errors import Diverged, needs_memory, require
from simulator.evaluation.dissimilarity import dissimilarity
from simulator.evaluation.pooled import attack_success, measure_pooled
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

ByClient = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each score such as `test/accuracy`: the clients that have such data, and their values."""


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

    @property
    def pooled(self) -> list[str]:
        return [name for name in self.metrics if name != "dissimilarity"]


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


class Chunks(NamedTuple):
    """The scores of one chunk of each of some clients' samples."""

    owners: np.ndarray
    counts: np.ndarray
    values: dict[str, np.ndarray]
    """Each chunk's sum, and under OUTPUT each sample's output."""


class Evaluator:
    def __init__(self, fed: Federation, settings: EvalConfig) -> None:
        self._fed, self._settings = fed, settings
        self._pooled = pooled_scores(settings.pooled, fed.trainer.task, fed.data, Notes())
        self._keeps_outputs = bool(self._pooled) or fed.trainer.task.has_metrics
        self._owners = {
            name: np.unique(split.owner, return_inverse=True, return_counts=True)
            for name, split in fed.data.held_out.items()
        }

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

        by_client: ByClient = {}
        own: ByClient = {}
        model: Weights | None = models.shared
        if models.personal or finetunes:
            own, model, pooled = self._score_clients(data.among_seen(np.arange(data.population)), models, measure)
            metrics |= pooled
        if model is not None:
            pooled, by_client = self._score_pooled(model, measure)
            metrics |= pooled | attack_success(fed, model, measure)
            if "dissimilarity" in self._settings.metrics:
                metrics["train/dissimilarity"] = dissimilarity(fed)
        seen = own if models.personal or finetunes else _among(by_client, data.unseen, False)
        unseen = _among(by_client, data.unseen, True)
        if models.adapts:
            unseen = self._score_clients(data.unseen, models, measure)[0]
        elif finetunes and model is not None:
            unseen = self._score_clients(data.unseen, Models(model), measure)[0]
        if fed.trainer.task.mixes_samples:
            seen, unseen, by_client = {}, {}, {}

        headline = fed.trainer.task.headline
        for prefix, scores in (("personal/", seen), ("unseen/personal_", unseen)):
            for key, (_, values) in scores.items():
                if (name := _personal_name(key, headline)) and len(values):
                    metrics[prefix + name] = float(values.mean())
                    if name == headline:
                        worst_first = np.sort(values)[:: -1 if lower_is_better(name) else 1]
                        metrics[f"{prefix}{name}_worst10"] = float(worst_first[: -(-len(values) // 10)].mean())
                        metrics[f"{prefix}{name}_std"] = float(values.std())
        for key, name in ((key, name) for key in seen if (name := _personal_name(key, headline))):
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
        return Scores(metrics, by_client, model)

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

    def _score_pooled(self, weights: Weights, measure: Measure) -> tuple[dict[str, float], ByClient]:
        fed, summary = self._fed, self._fed.trainer.task.summary
        found = measure_pooled(
            fed, weights, measure, {name: np.arange(len(s.y)) for name, s in fed.data.held_out.items()}
        )
        metrics: dict[str, float] = {}
        by_client: ByClient = {}
        for split, (owners, inverse, counts) in self._owners.items():
            # Clients that only have validation data are there to validate.
            apart = fed.data.unseen if split == "test" else fed.data.set_aside
            values, unseen = found[split], np.isin(owners, apart)[inverse]
            outputs = values.pop(OUTPUT, np.zeros(len(unseen)))
            for score, own in summary({name: np.bincount(inverse, v) / counts for name, v in values.items()}).items():
                by_client[f"{split}/{score}"] = owners[owners >= 0], own[owners >= 0]
            for prefix, rows in ((split, ~unseen), ("unseen", unseen & (split == "test"))):
                if rows.any():
                    pooled = summary({name: v[rows].astype(float).mean() for name, v in values.items()})
                    metrics |= {f"{prefix}/{score}": float(value) for score, value in pooled.items()}
                    metrics |= self._of_outputs(f"{prefix}/", outputs[rows], split, rows)
        return metrics, by_client

    def _of_outputs(self, prefix: str, outputs: np.ndarray, split: str, rows: np.ndarray) -> dict[str, float]:
        if not self._keeps_outputs:
            return {}
        if not np.isfinite(outputs).all():
            raise self._diverged(f"the model's {split} outputs are not finite")
        samples = self._fed.data.held_out[split]
        y = samples.y if samples.target is None else samples.target
        found = self._fed.trainer.task.metrics(outputs.copy(), y[rows])
        found |= {name: score(outputs.copy(), y[rows]) for name, score in self._pooled.items()}
        return {prefix + name: float(v) for name, v in found.items() if v is not None and math.isfinite(v)}

    def _score_clients(
        self, clients: np.ndarray, models: Models, measure: Measure
    ) -> tuple[ByClient, Weights | None, dict[str, float]]:
        """The scores of each client's own model on its own data; the global model; and those of all their outputs."""
        fed, finetune = self._fed, self._settings.finetune
        samples = max(int(fed.data.sizes(clients).sum()), 1)

        measured: dict[str, list[Chunks]] = {split: [] for split in self._owners}

        def keep(split: str, owners: np.ndarray, counts: np.ndarray, values: dict[str, Tensor]) -> None:
            check_heap()
            found = {}
            for name, tensor in values.items():
                real = np.arange(tensor.shape[1]) < counts[:, None]
                found[name] = tensor.numpy()[real] if name == OUTPUT else _sums(tensor.numpy(), real)
            measured[split].append(Chunks(owners, counts, found))

        def work(pack: Pack) -> dict[str, Message]:
            personal = models.personal(pack) if models.personal else {}
            weights = fed.narrow(models.shared, pack.width) | personal
            if finetune.epochs:
                lr = fed.trainer.local.lr if finetune.lr is None else finetune.lr
                weights = pack.fit(weights, epochs=finetune.epochs, lr=lr)
            for split in self._owners:
                for members, counts, values in pack.chunks(lambda *chunk: measure(*chunk[:3]), weights, split, True):
                    own = functools.partial(keep, split, pack.clients[members], np.array(counts))
                    pack.readback.later(own, {name: tensor.float() for name, tensor in values.items()})
            messages: dict[str, Message] = {}
            if models.global_model == "mean":
                changes = fed.trainer.layout.difference(personal, models.shared)
                messages["change"] = Sum(times(changes, pack.sizes / samples))
            return messages

        model = dict(models.shared)
        with bounded_heap() as check_heap:
            for out in survey_in_chunks(fed, clients, work, models.adapts or finetune.epochs > 0, models.widths):
                model |= {name: moved(model[name], change) for name, change in out.get("change", {}).items()}
        everyones = fed.group.gather(measured)
        by_client: ByClient = {}
        pooled: dict[str, float] = {}
        for split in self._owners:
            if not (chunks := [each for own in everyones for each in own[split]]):
                continue
            owners, counts = (np.concatenate(arrays) for arrays in zip(*(each[:2] for each in chunks), strict=True))
            columns = {name: np.concatenate([each.values[name] for each in chunks]) for name in chunks[0].values}
            having, places = np.unique(owners, return_inverse=True)
            if OUTPUT in columns:
                outputs = columns.pop(OUTPUT)[np.argsort(owners.repeat(counts), kind="stable")]
                rows = np.concatenate(fed.splits.rows_of_each(split, having))
                prefix = "personal/pooled_" if split == "test" else f"personal/{split}_pooled_"
                pooled |= self._of_outputs(prefix, outputs, split, rows)
            means = {name: np.bincount(places, sums) / np.bincount(places, counts) for name, sums in columns.items()}
            by_client |= {f"{split}/{name}": (having, v) for name, v in fed.trainer.task.summary(means).items()}
        return by_client, None if models.global_model == "none" else model, pooled


def _sums(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Of each chunk's real samples [G], where a sample with several values [G, B, ...] counts as their mean."""
    return values.reshape(*real.shape, -1).mean(2, float).sum(1, where=real)


def _among(scores: ByClient, chosen: np.ndarray, inside: bool) -> ByClient:
    masks = {name: np.isin(clients, chosen) == inside for name, (clients, _) in scores.items()}
    return {name: (clients[masks[name]], values[masks[name]]) for name, (clients, values) in scores.items()}


def _personal_name(key: str, headline: str) -> str | None:
    """`test/accuracy` is reported for each client as `accuracy`, and `val/accuracy` as `val_accuracy`."""
    split, _, score = key.partition("/")
    if "/" in score or not score.endswith(headline):
        return None
    return score if split == "test" else f"{split}_{score}"
