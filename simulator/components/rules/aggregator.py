"""The public class of a rule that merges updates, and the two kinds of choice: the mean, and such a rule."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Choice, Count, Whole, option
from simulator.components.updates import Updates
from simulator.custom import Context
from simulator.errors import require


class Aggregator:
    """A rule that makes one update of a cohort's. Every rank makes the same calls on it."""

    needs_server_data = False
    """Whether it calls `updates.server_update`, so that a run without such data is refused at once."""

    def check(self, clients: int) -> None:
        """At start-up: raise ConfigError if the rule can't work with so many updates. A round may bring fewer."""

    def combine(self, updates: Updates, context: Context) -> Tensor:
        """The update [d] for the server's optimiser."""
        raise NotImplementedError


@dataclass(frozen=True)
class AggregatorChoice(Choice):
    needs_all: ClassVar[bool] = False
    """Whether it must have all updates at once. Otherwise they are added up pack by pack."""

    @property
    def is_mean(self) -> bool:
        """Whether it takes the plain mean of the updates as they are."""
        return self.name == "mean"

    @property
    def by_samples(self) -> bool:
        """Whether a client weighs by the samples that it holds. Otherwise all weigh the same."""
        return False

    def check_cohort(self, clients: int, has_server_data: bool) -> None:
        """Refuse a cohort of this size."""

    def working_bytes(self, clients: int) -> int:
        """What a rank needs besides the updates."""
        return 0

    def merge(self, updates: Updates, context: Context) -> Tensor:
        """If it `needs_all`."""
        raise NotImplementedError


@option("aggregator=mean")
class Averaging(AggregatorChoice):
    weighting: Literal["samples", "uniform"]

    @property
    def by_samples(self) -> bool:
        return self.weighting == "samples"


@dataclass(frozen=True)
class Robust(AggregatorChoice, Aggregator):
    """A rule, and the stages that may come before it."""

    mixing: Whole | None = field(default=None, kw_only=True)
    bucketing: Count | None = field(default=None, kw_only=True)

    shared = ("mixing", "bucketing", "byzantine")
    needs_all = True
    fewest: ClassVar[int] = 3
    """The updates a round without which it makes no sense."""
    compares_pairs: ClassVar[bool] = False

    def check_cohort(self, clients: int, has_server_data: bool) -> None:
        inputs, least = -(-clients // (self.bucketing or 1)), self.fewest
        require(clients >= least, "aggregator", self.name, f"given at least {least} updates a round, not {clients}")
        why = f"small enough to leave aggregator={self.name} {least} buckets of the {clients} updates a round"
        require(inputs >= least, "aggregator.bucketing", self.bucketing, why)
        why = f"at most {clients - 2}, to mix at least two of the {clients} updates a round"
        require(self.mixing is None or self.mixing <= clients - 2, "aggregator.mixing", self.mixing, why)
        why = "given with data.server_fraction, for samples that the server trains on"
        require(has_server_data or not self.needs_server_data, "aggregator", self.name, why)
        self.check(inputs)

    def working_bytes(self, clients: int) -> int:
        if self.compares_pairs or self.mixing is not None:
            return 4 * 8 * clients**2  # Four matrices of float64, at the least.
        return 2 * 8 * clients**2 // self.bucketing if self.bucketing else 0

    def merge(self, updates: Updates, context: Context) -> Tensor:
        if self.mixing is not None:
            updates = nearest_mixed(updates, self.mixing)
        if self.bucketing is not None:
            updates = bucketed(updates, self.bucketing, context.rng)
        return self.combine(updates, context)


def nearest_mixed(updates: Updates, faulty: int) -> Updates:
    """arXiv 2302.01772: each becomes the mean of its K - f nearest, itself included. Ties go to the lower id."""
    distances, kept = updates.squared_distances().fill_diagonal_(-1), max(len(updates) - faulty, 1)
    nearest = distances.argsort(dim=1, stable=True)[:, :kept]
    return updates.mixed(torch.zeros_like(distances).scatter_(1, nearest, 1 / kept))


def bucketed(updates: Updates, size: int, rng: np.random.Generator) -> Updates:
    """arXiv 2006.09365. The means of random groups of `size`. The last may be smaller."""
    buckets = np.arange(len(updates)) // size
    members = np.unique(buckets)[:, None] == buckets
    return updates[rng.permutation(len(updates))].mixed(members / members.sum(1, keepdims=True))
