"""Cutting a cohort into packs, and dealing the packs to ranks.

Kernels round differently at different stack widths. So packs depend on the cohort, the model, the config and the kind
of device, and never on the number of ranks, on timings or on free memory. Only the dealing depends on the ranks.
The exception is an accelerator without `deterministic=true`, where speed comes first and each rank gets one wide pack.
"""

import heapq
import math
from dataclasses import dataclass, replace

import numpy as np

from simulator.data.columns import Ragged, columns_of
from simulator.data.federated import FederatedData
from simulator.engine.batches.plan import Planner
from simulator.engine.counting.cost import Cost
from simulator.engine.local import LocalConfig
from simulator.population.cohort import Cohort

# What one pack's weights and activations may take. On the CPU they should stay in the cache.
CPU_BYTES, ACCELERATOR_BYTES, WIDE_BYTES = 12 * 2**20, 2 * 2**30, 4 * 2**30
CPU_PACKS, ENOUGH_PACKS = 2, 8
WIDEST_ON_CPU, WIDEST_COMPILED = 64, 256
MOST_SAMPLES = 2**14
# For a pack that is only scored: its clients' weights, and how many they may be.
SCORING_BYTES, WIDEST_FOR_SCORING = 32 * 2**20, 256


def client_bytes(cost: Cost, local: LocalConfig, batch: int) -> int:
    """What one client with batches of `batch` samples takes in a pack."""
    return 4 * (cost.weights * (2 + len(local.moments)) + batch * cost.activations)


def automatic_size(client: int, cohort: int, on_cpu: bool, widest: int = WIDEST_ON_CPU) -> int:
    """Wide packs of clients of so many bytes, but enough packs to give several ranks work."""
    fitting = min(-(-CPU_BYTES // client), widest) if on_cpu else ACCELERATOR_BYTES // client
    if not on_cpu or fitting == 1 or not cohort:
        return max(1, min(fitting, cohort // ENOUGH_PACKS))
    # The cache is a soft limit, so take the nearest count that the usual numbers of ranks divide.
    count = 2 ** round(math.log2(max(cohort / fitting, CPU_PACKS)))
    size = -(-cohort // count)
    return next(each for each in range(size, 0, -1) if each == 1 or -(-cohort // each) % 2 == 0)


def widest_step(client: int) -> int:
    """How many clients of so many bytes a CPU should take in one step."""
    return min(-(-2 * CPU_BYTES // client), WIDEST_ON_CPU)


def wide_size(client: int, cohort: int, ranks: int) -> int:
    """One pack for each rank or, if that is too large, as few for each as fit."""
    share = max(-(-cohort // ranks), 1)
    return -(-share // -(-share // max(WIDE_BYTES // client, 1)))


def samples_a_pass(cost: Cost, on_cpu: bool, is_fused: bool = False) -> int:
    """How many fit in one pass without training. Convolutions that are fused with pooling store a quarter as much."""
    activations = -(-cost.activations // 4) if is_fused else cost.activations
    return max(1, min((CPU_BYTES if on_cpu else ACCELERATOR_BYTES) // (4 * activations), MOST_SAMPLES))


@dataclass(frozen=True)
class Packer:
    size: int
    cost: Cost
    stacked: bool
    sample_sizes: np.ndarray | None = None
    """Where they differ: the size of each client's samples, relative to the usual one."""

    def for_scoring(self, clients: int) -> "Packer":
        """Scoring so many clients keeps no activations or moments, so its packs can be wider."""
        fitting = min(SCORING_BYTES // (4 * self.cost.weights), WIDEST_FOR_SCORING, -(-clients // ENOUGH_PACKS))
        # A pack for training may be wide only because its clients hold few of a table's rows.
        return replace(self, size=max(min(self.size, WIDE_BYTES // (16 * self.cost.weights)), fitting, 1))

    def cut(self, planner: Planner, turns: list[Cohort]) -> tuple[list[np.ndarray], list[float]]:
        """Each pack's places in the cohort, and its estimated seconds.

        The longest-running clients come first, so a pack holds similar ones and they finish from its end. A compiled
        kernel takes them one by one, so there each pack gets its share of the long ones.
        """
        if not len(turns[0]):
            return [], []
        steps, epoch = np.stack([planner.step_counts(turn) for turn in turns], 2)
        steps, batch = steps.sum(1), np.minimum(epoch.max(1), planner.local.samples_a_step)
        order, count = np.lexsort((-batch, -steps)), -(-len(steps) // self.size)
        packs = (
            [order[first::count] for first in range(count)] if self.cost.is_compiled else np.array_split(order, count)
        )
        arithmetic = self.cost.seconds(steps, batch)
        if self.sample_sizes is not None:
            arithmetic = arithmetic * self.sample_sizes[turns[0].clients]
        in_turn = np.max if self.stacked else np.sum
        return packs, [arithmetic[pack].sum() + in_turn(steps[pack]) * self.cost.seconds_a_step for pack in packs]


def sample_sizes(data: FederatedData, packed_batch: int | None) -> np.ndarray | None:
    """For `Packer`. Texts that are packed in batches of some size cost their shared beginning once."""
    columns = [own for own in columns_of(data.x).values() if isinstance(own, Ragged)]
    if not (data.is_ragged and columns):
        return None
    totals = np.append(0, np.cumsum(sum(own.sizes[data.rows].prod(1) for own in columns)))
    sizes = np.diff(totals[data.offsets]) / np.diff(data.offsets).clip(min=1)
    for client in np.flatnonzero(sizes) if packed_batch else ():
        texts = columns[0][data.rows[data.offsets[client] : data.offsets[client + 1]][:packed_batch]]
        ids = texts.padded(-1).reshape(-1, texts.sizes[:, -1].max())
        sizes[client] -= (ids == ids[0]).all(0).cumprod().sum() * (len(ids) - 1) / len(texts)
    return np.asarray(sizes.clip(min=1) / sizes.clip(min=1).mean())


def deal(seconds: list[float], ranks: int) -> list[int]:
    """The rank of each pack: the dearest pack that is left goes to the rank with the least work."""
    loads = [(0.0, -rank) for rank in reversed(range(ranks))]  # Rank 0 also writes the run folder, so it comes last.
    dealt = [0] * len(seconds)
    for pack in sorted(range(len(seconds)), key=lambda pack: -seconds[pack]):
        load, negated = loads[0]
        dealt[pack] = -negated
        heapq.heapreplace(loads, (load + seconds[pack], negated))
    return dealt
