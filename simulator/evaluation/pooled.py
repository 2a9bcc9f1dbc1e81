"""One model's pass over many samples. The ranks share it in fixed chunks, so their number changes no bit."""

import functools

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.engine.route import News
from simulator.engine.weights import Weights
from simulator.federation.federation import Federation
from simulator.runtime.memory import bounded_heap
from simulator.runtime.transfers import Readback
from simulator.tasks.task import Measure


def measure_pooled(
    fed: Federation, weights: Weights, measure: Measure, rows: dict[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """For the given rows of some splits, what `measure` says of each [N, ...], on every rank."""
    size, samples = fed.splits.chunk, sum(map(len, rows.values()))
    starts = {split: range(0, len(own), size) for split, own in rows.items()}
    mine = [(split, start) for split in rows for start in starts[split]][fed.group.rank :: fed.group.size]
    found: dict[tuple[str, int], dict[str, np.ndarray]] = {}

    def keep(chunk: tuple[str, int], values: dict[str, Tensor]) -> None:
        found[chunk] = {name: tensor.numpy() for name, tensor in values.items()}

    @torch.no_grad()
    def measure_own() -> tuple[dict[tuple[str, int], dict[str, np.ndarray]], News]:
        readback, score = Readback(fed.device), fed.trainer.scorer(measure, weights, fed.trainer.loader, samples)
        with bounded_heap() as check_heap:
            for split, start in mine:
                check_heap()
                randomness.seed_globals(randomness.key(fed.seed, f"score {split}", fed.round, start), fed.device)
                ((x, y),) = fed.splits.chunks(split, rows[split][start : start + size])
                values = {name: tensor.float() for name, tensor in score(x, y).items()}
                readback.later(functools.partial(keep, (split, start)), values)
        readback.wait()
        return found, fed.trainer.route.news

    parts, news = zip(*fed.group.together(measure_own), strict=True)
    fed.hear(news)
    chunks = {chunk: values for part in parts for chunk, values in part.items()}
    return {
        split: {name: np.concatenate([chunks[split, start][name] for start in own]) for name in chunks[split, 0]}
        for split, own in starts.items()
    }


def attack_success(fed: Federation, weights: Weights, scores: Measure) -> dict[str, float]:
    """Among the seen clients' samples whose label the poison changes, so that a perfect model scores 0."""
    poisoning, test = fed.trainer.loader.poisoning, fed.data.held_out.get("test")
    if poisoning is None or not poisoning.setup.classes or test is None:
        return {}
    if not len(rows := np.flatnonzero(~np.isin(test.owner, fed.data.unseen))):
        return {}

    def measure(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        false_x, false_y = poisoning.applied(x, y)
        return {"is_changed": false_y != y, "is_fooled": scores(module, false_x, false_y)["accuracy"]}

    found = measure_pooled(fed, weights, measure, {"test": rows})["test"]
    fooled = found["is_fooled"][found["is_changed"] > 0]
    return {"test/attack_success": float(fooled.mean(dtype=float))} if len(fooled) else {}
