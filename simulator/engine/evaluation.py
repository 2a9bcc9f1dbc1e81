"""Scoring the global model. The ranks share the work, in chunks that don't depend on how many they are."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from simulator import randomness
from simulator.engine.dissimilarity import dissimilarity
from simulator.engine.federation import Federation
from simulator.engine.loader import Loader
from simulator.engine.weights import Weights
from simulator.errors import Diverged, require
from simulator.runtime import signals


@dataclass(frozen=True)
class Evaluation:
    every: int
    metrics: tuple[Literal["dissimilarity"], ...]

    def __post_init__(self) -> None:
        require(self.every >= 0, "eval.every", self.every, "at least 0")


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    by_client: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each score such as `test/accuracy`: the clients that have such data, and their values."""


class Evaluator:
    def __init__(self, fed: Federation, settings: Evaluation, chunk: int) -> None:
        self._fed, self._settings, self._chunk = fed, settings, chunk
        data = fed.planner.data
        self._loaders = {split: Loader(data, fed.trainer.loader.device, split) for split in data.held_out}
        self._sizes = {split: len(samples.y) for split, samples in data.held_out.items()}
        self._owners = {split: np.unique(s.owner, return_inverse=True) for split, s in data.held_out.items()}

    def score(self, weights: Weights) -> Scores:
        fed = self._fed
        fed.trainer.module.eval()
        fed.trainer.layout.load(weights)
        chunks = [(split, start) for split, size in self._sizes.items() for start in range(0, size, self._chunk)]
        mine = chunks[fed.group.rank :: fed.group.size]
        parts = fed.group.together(lambda: {chunk: self._score_chunk(weights, *chunk) for chunk in mine})
        scored = {chunk: scores for part in parts for chunk, scores in part.items()}

        metrics, by_client = {}, {}
        for split, (owners, inverse) in self._owners.items():
            for score in scored[split, 0]:
                name = f"{split}/{score}"
                values = np.concatenate([scored[chunk][score] for chunk in chunks if chunk[0] == split], dtype=float)
                metrics[name] = float(values.mean())
                by_client[name] = (
                    owners[owners >= 0],
                    (np.bincount(inverse, values) / np.bincount(inverse))[owners >= 0],
                )
        if "test/accuracy" in by_client and len(personal := np.sort(by_client["test/accuracy"][1])):
            metrics["personal/accuracy"] = float(personal.mean())
            metrics["personal/accuracy_worst10"] = float(personal[: -(-len(personal) // 10)].mean())
        if "dissimilarity" in self._settings.metrics:
            metrics["train/dissimilarity"] = dissimilarity(fed, self._chunk)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise Diverged(f"round {fed.round}: {name} is {value}. Try a lower local.lr")
        return Scores(metrics, by_client)

    @torch.no_grad()
    def _score_chunk(self, weights: Weights, split: str, start: int) -> dict[str, np.ndarray]:
        signals.check()
        fed, loader = self._fed, self._loaders[split]
        randomness.seed_globals(randomness.key(fed.seed, f"score {split}", fed.round, start), loader.device)
        fed.trainer.layout.load_buffers(weights)  # Some modules change theirs even in evaluation.
        x, y = loader.fetch(loader.index(np.arange(start, min(start + self._chunk, self._sizes[split]))))
        scores = fed.trainer.task.scores(fed.trainer.module(x), y)
        return {name: values.float().cpu().numpy() for name, values in scores.items()}
