"""One model's pass over many samples. The ranks share it in fixed chunks, so their number changes no bit."""

import functools

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.engine.weights import Weights
from simulator.federation.federation import Federation
from simulator.runtime.transfers import Readback
from simulator.tasks.task import Measure


def measure_pooled(
    fed: Federation, weights: Weights, measure: Measure, rows: dict[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """For the given rows of some splits, what `measure` says of each [N, ...], on every rank."""
    module, layout, size = fed.trainer.module.eval(), fed.trainer.layout, fed.splits.chunk
    layout.load(weights)

    starts = {split: range(0, len(own), size) for split, own in rows.items()}
    mine = [(split, start) for split in rows for start in starts[split]][fed.group.rank :: fed.group.size]
    found: dict[tuple[str, int], dict[str, np.ndarray]] = {}

    def keep(chunk: tuple[str, int], values: dict[str, Tensor]) -> None:
        found[chunk] = {name: tensor.numpy() for name, tensor in values.items()}

    @torch.no_grad()
    def measure_own() -> dict[tuple[str, int], dict[str, np.ndarray]]:
        readback = Readback(fed.device)
        for split, start in mine:
            randomness.seed_globals(randomness.key(fed.seed, f"score {split}", fed.round, start), fed.device)
            layout.load_buffers(weights)  # Some modules change theirs even in evaluation.
            ((x, y),) = fed.splits.chunks(split, rows[split][start : start + size])
            values = {name: tensor.float() for name, tensor in fed.trainer.pass_alone(measure, module, x, y).items()}
            readback.later(functools.partial(keep, (split, start)), values)
        readback.wait()
        return found

    parts = fed.group.together(measure_own)
    chunks = {chunk: values for part in parts for chunk, values in part.items()}
    return {
        split: {name: np.concatenate([chunks[split, start][name] for start in own]) for name in chunks[split, 0]}
        for split, own in starts.items()
    }
