"""What passes over a split have found, and the scores that follow from it: of all its samples, and by client."""

import contextlib
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from simulator.custom import HOST
from simulator.data.columns import ranges
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors
from simulator.engine.batches.loader import Loader
from simulator.tasks.pooled_scores import Score
from simulator.tasks.task import OUTPUT, SUM, TaskChoice
from simulator.torch_internals import tree_map

ByClient = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each score such as `test/accuracy`: the clients that have such data, and their values."""


def end_to_end(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Outputs for each step, say, get zeros up to the longest."""
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        most = np.max(list(shapes), 0)
        parts = [np.pad(part, [(0, 0), *((0, gap) for gap in most - part.shape[1:])]) for part in parts]
    return np.concatenate(parts)


@dataclass(frozen=True)
class Scored:
    """N samples in P parts. A part belongs to one client, or to none."""

    owners: np.ndarray
    counts: np.ndarray
    sums: dict[str, np.ndarray]
    """Over each part's samples [P, ...]."""
    outputs: np.ndarray | None
    """[N, ...], if they are kept."""

    @classmethod
    def of_chunks(cls, owners: np.ndarray, counts: np.ndarray, values: dict[str, np.ndarray]) -> "Scored":
        """From a measure of P chunks, which may be padded [P, B, ...]. Several values a sample are averaged."""
        sums, outputs = {}, None
        for name, own in values.items():
            if name.startswith(SUM):
                sums[name] = own if own.dtype.kind == "i" else own.astype(float)
                continue
            real = np.arange(own.shape[1]) < counts[:, None]
            if name == OUTPUT:
                outputs = own[real]
            else:
                sums[name] = own.reshape(*real.shape, -1).mean(2, float).sum(1, where=real)
        return cls(owners, counts, sums, outputs)

    @classmethod
    def joined(cls, some: Sequence["Scored"]) -> "Scored":
        sums = {name: np.concatenate([each.sums[name] for each in some]) for name in some[0].sums}
        outputs = [each.outputs for each in some if each.outputs is not None]
        owners, counts = np.concatenate([each.owners for each in some]), np.concatenate([each.counts for each in some])
        return cls(owners, counts, sums, end_to_end(outputs) if outputs else None)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def places(self, parts: np.ndarray) -> np.ndarray:
        """Those of some parts' samples."""
        return ranges(self._starts[parts], self.counts[parts])

    def __getitem__(self, parts: np.ndarray) -> "Scored":
        outputs = None if self.outputs is None else self.outputs[self.places(parts)]
        return Scored(self.owners[parts], self.counts[parts], {n: own[parts] for n, own in self.sums.items()}, outputs)


class Summary:
    """Turns `Scored` samples into scores. Their `rows` in the split come in the same order."""

    def __init__(self, task: TaskChoice, data: FederatedData, pooled: dict[str, Score]) -> None:
        self._task, self._data, self._pooled = task, data, pooled
        self._targets = functools.cache(self._all_targets)

    def _all_targets(self, split: str) -> Tensors:
        rows = torch.arange(len(self._data.held_out[split].y))
        return tree_map(torch.Tensor.numpy, Loader(self._data, HOST, split).targets(rows))

    def usual(self, scored: Scored) -> dict[str, float]:
        means = {name: own.sum() / scored.counts.sum() for name, own in scored.sums.items() if own.ndim == 1}
        return {name: float(value) for name, value in self._task.summary(means).items()}

    def further(self, scored: Scored, split: str, rows: np.ndarray, with_pooled: bool = True) -> dict[str, float]:
        """Those that are no means. Any that are not defined are left out."""
        totals = {name.removeprefix(SUM): own.sum(0) for name, own in scored.sums.items() if name.startswith(SUM)}
        found = self._task.of_sums(totals) if totals else {}
        if scored.outputs is not None:
            y = functools.partial(tree_map, lambda own: own[rows], self._targets(split))
            found |= self._task.metrics(scored.outputs.copy(), y())
            found |= {name: score(scored.outputs.copy(), y()) for name, score in self._pooled.items() if with_pooled}
        return {name: float(value) for name, value in found.items() if value is not None and math.isfinite(value)}

    def by_client(self, scored: Scored, split: str, rows: np.ndarray) -> ByClient:
        owners, places = np.unique(scored.owners, return_inverse=True)
        sums = {name: own for name, own in scored.sums.items() if not name.startswith(SUM)}
        means = {name: np.bincount(places, own) / np.bincount(places, scored.counts) for name, own in sums.items()}
        found = {name: (owners[owners >= 0], own[owners >= 0]) for name, own in self._task.summary(means).items()}
        if self._task.mixes_samples:
            further: dict[str, dict[int, float]] = defaultdict(dict)
            groups = np.split(np.argsort(places, kind="stable"), np.cumsum(np.bincount(places))[:-1])
            for owner, parts in zip(owners.tolist(), groups, strict=True):
                # One client's few samples may leave a score undefined, which the user's code says in its own way.
                with contextlib.suppress(Exception), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    own = self.further(scored[parts], split, rows[scored.places(parts)], False) if owner >= 0 else {}
                    for name, value in own.items():
                        further[name][owner] = value
            found |= {name: (np.array(list(own)), np.array(list(own.values()))) for name, own in further.items()}
        return {f"{split}/{name}": own for name, own in found.items()}
