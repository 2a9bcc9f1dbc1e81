"""One model's pass over many samples. The ranks share it in fixed chunks, so their number changes no bit."""

import functools

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.engine.route import News
from simulator.engine.weights import Weights
from simulator.evaluation.scored import end_to_end
from simulator.federation.federation import Federation
from simulator.runtime import signals
from simulator.runtime.memory import bounded_heap
from simulator.runtime.transfers import Readback
from simulator.tasks.task import Measure


def measure_pooled(
    fed: Federation, weights: Weights, measure: Measure, rows: dict[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """For the given rows of some splits, what `measure` says of each [N, ...], on every rank."""
    found = measure_chunks(
        fed, weights, measure, {split: in_chunks(own, fed.splits.chunk) for split, own in rows.items()}
    )
    return {split: {name: end_to_end([each[name] for each in own]) for name in own[0]} for split, own in found.items()}


def in_chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def measure_chunks(
    fed: Federation, weights: Weights, measure: Measure, chunks: dict[str, list[np.ndarray]]
) -> dict[str, list[dict[str, np.ndarray]]]:
    """What `measure` says of each chunk of rows, on every rank."""
    samples = sum(len(rows) for own in chunks.values() for rows in own)
    mine = [(split, place) for split in chunks for place in range(len(chunks[split]))][fed.group.rank :: fed.group.size]
    found: dict[tuple[str, int], dict[str, np.ndarray]] = {}

    def keep(chunk: tuple[str, int], values: dict[str, Tensor]) -> None:
        found[chunk] = {name: tensor.numpy() for name, tensor in values.items()}

    @torch.no_grad()
    def measure_own() -> tuple[dict[tuple[str, int], dict[str, np.ndarray]], News]:
        readback, score = Readback(fed.device), fed.trainer.scorer(measure, weights, samples)
        with bounded_heap() as check_heap:
            for split, place in mine:
                check_heap()
                signals.check()
                randomness.seed_globals(randomness.key(fed.seed, f"score {split}", fed.round, place), fed.device)
                values = score(fed.splits.loaders[split], chunks[split][place])
                readback.later(functools.partial(keep, (split, place)), readable(values))
        readback.wait()
        return found, fed.trainer.route.news

    parts, news = zip(*fed.group.together(measure_own), strict=True)
    fed.hear(news)
    everyones = {chunk: values for part in parts for chunk, values in part.items()}
    return {split: [everyones[split, place] for place in range(len(own))] for split, own in chunks.items()}


def readable(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """In types that NumPy has. Whole numbers stay exact."""
    return {name: tensor if tensor.dtype == torch.int64 else tensor.float() for name, tensor in values.items()}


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
