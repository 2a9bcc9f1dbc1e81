"""Partitioners: those here give every training sample to exactly one client."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from simulator.choices import Choice, Count, Fraction, Range, Reasons, Share, Whole, option
from simulator.data.samples import Samples, numbers_among
from simulator.errors import ConfigError, require

USUAL_CLIENTS = 100
MOST_CLIENTS = 10_000_000
"""Unless there is a sample for each."""
MOST_SHARES, LARGEST_ALPHA = 10**9, 1e100
MOST_DRAWS, LEAST_CAPPED = 1000, 10


@dataclass(frozen=True)
class PartitionChoice(Choice):
    seed: Whole | None
    unseen: float | tuple[int | str, ...] = field(default=0.0, kw_only=True)
    held_out: str | int | None = field(default=None, kw_only=True)
    """The client that is left out of training, and scored on all its samples."""
    label_noise: Share | tuple[Share, ...] = field(default=0.0, kw_only=True)
    noise_kind: Literal["symmetric", "pairs"] = field(default="symmetric", kw_only=True)
    unlabelled: Fraction = field(default=0.0, kw_only=True)
    unlabelled_by: Literal["rows", "clients"] = field(default="rows", kw_only=True)

    shared = ("clients", "seed", "unseen", "held_out", "label_noise", "noise_kind", "unlabelled", "unlabelled_by")
    by_label: ClassVar[bool] = False
    """Whether its point is to skew the labels."""

    def __post_init__(self) -> None:
        sound = isinstance(self.unseen, tuple) or 0 <= self.unseen < 1
        require(sound, "partition.unseen", self.unseen, "a fraction from 0 to below 1, or ids in brackets")
        require(self.label_noise != (), "partition.label_noise", [], "a rate, or some rates")

    def without_effect(self, run: Any) -> Reasons:
        return {
            "partition.noise_kind": not self.label_noise and "partition.label_noise is 0",
            "partition.unlabelled_by": not self.unlabelled and "partition.unlabelled is 0",
        }

    def choose_unseen(self, names: np.ndarray, able: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The numbers of the clients that never train, given all clients' ids. A fraction is of the `able` ones."""
        if not self.unseen:
            return np.zeros(0, int)
        if isinstance(self.unseen, tuple):
            chosen = numbers_among(names, self.unseen, "partition.unseen")
        else:
            chosen = able[np.sort(rng.choice(len(able), round(self.unseen * len(able)), replace=False))]
        expectation = f"at least one of the {len(names)} clients, and not all"
        require(0 < len(chosen) < len(names), "partition.unseen", self.unseen, expectation)
        return chosen


@option("partition=natural")
class Natural(PartitionChoice):
    """The data's own client ids."""

    def without_effect(self, run: Any) -> Reasons:
        is_given = not (self.unseen or self.label_noise or self.unlabelled) and all(run.splits.values())
        return {
            **super().without_effect(run),
            "partition.seed": is_given and "nothing about the data's own clients is drawn",
        }


@option("partition=auto")
class Auto(PartitionChoice):
    """`natural` for data with clients of its own, unless a number of clients is given. Otherwise `iid`."""

    clients: Count | None

    def chosen(self, has_clients: bool, usual: int | None = None) -> PartitionChoice:
        """An algorithm may have a `usual` number of clients, whatever the data."""
        common = {key: getattr(self, key) for key in self.shared if key != "clients"}
        if has_clients and not (self.clients or usual):
            return Natural(**common, name="natural")
        return Iid(**common, clients=self.clients or usual or USUAL_CLIENTS, name="iid")


@dataclass(frozen=True)
class Counted(PartitionChoice, ABC):
    """A partition over a given number of clients."""

    clients: Count

    @abstractmethod
    def divide(self, train: Samples, rng: np.random.Generator) -> np.ndarray:
        """The client [N] of each sample."""


@dataclass(frozen=True)
class Drawn(Counted):
    """One that is drawn at random, and looks at the labels alone."""

    def divide(self, train: Samples, rng: np.random.Generator) -> np.ndarray:
        return self.assign(train.y, rng)

    @abstractmethod
    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The client [N] of each sample, given the class numbers [N]."""

    def _check_enough(self, samples: int, each: int, what: str) -> None:
        if self.clients * each > samples:
            raise ConfigError(
                f"partition.clients={self.clients} x {what} = {self.clients * each} samples are needed, "
                f"but there are {samples} to train on. Set a lower partition.clients"
            )
        check_clients(self.clients, samples)


@option("partition=iid")
class Iid(Drawn):
    """A uniform shuffle, in sizes that differ by at most one."""

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._check_enough(len(labels), 1, "1 each")
        return rng.permutation(len(labels)) % self.clients


@dataclass(frozen=True)
class PerClient(Drawn):
    """Each client gets `per_client` parts of the classes."""

    per_client: Count

    by_label = True


@option("partition=shards")
class Shards(PerClient):
    """McMahan et al.: sort by label, cut into equal shards, and deal `per_client` to each client."""

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._check_enough(len(labels), self.per_client, f"partition.per_client={self.per_client}")
        shards = self.clients * self.per_client
        owner_of_shard = rng.permutation(shards) % self.clients
        owners = np.empty(len(labels), np.int64)
        owners[shuffled_by(labels, rng)] = owner_of_shard[np.arange(len(labels)) * shards // len(labels)]
        return owners


@dataclass(frozen=True)
class _Skewed(Drawn):
    alpha: Annotated[float, Range(above=0, most=LARGEST_ALPHA)]
    min_size: Whole

    def _divide(self, samples: int, rng: np.random.Generator) -> np.ndarray:
        """Sizes [clients] that add up to `samples`, in shares drawn from Dir(alpha)."""
        shares = rng.dirichlet(np.full(self.clients, self.alpha))
        ends = np.minimum(np.floor(np.cumsum(shares) * samples + rng.random()).astype(np.int64), samples)
        ends[-1] = samples
        return np.diff(ends, prepend=0)


@option("partition=quantity")
class Quantity(_Skewed):
    """The same classes everywhere, in unequal amounts: `min_size` each, and the rest divided by Dir(alpha)."""

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._check_enough(len(labels), self.min_size, f"partition.min_size={self.min_size}")
        sizes = self.min_size + self._divide(len(labels) - self.clients * self.min_size, rng)
        return rng.permutation(np.arange(self.clients).repeat(sizes))


@option("partition=dirichlet")
class Dirichlet(_Skewed):
    """Each class is divided over the clients by Dir(alpha).

    Redrawing until every client has `min_size` may never end, so small clients are topped up from the others' surplus.
    """

    capped: bool = False
    """As in NIID-Bench (arXiv 2102.02079): a client that holds the mean size gets no more, and none is topped up."""

    by_label = True

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._check_enough(len(labels), self.min_size, f"partition.min_size={self.min_size}")
        if self.clients * (classes := int(labels.max()) + 1) > MOST_SHARES:
            raise ConfigError(
                f"partition.clients={self.clients}: with {classes:,} classes, that is over the limit of "
                f"{MOST_SHARES:,} shares to draw. Try partition=shards"
            )
        if self.capped:
            return self._assign_capped(labels, rng)
        everyone = np.arange(self.clients)
        owners = np.empty(len(labels), np.int64)
        owners[shuffled_by(labels, rng)] = np.concatenate(
            [everyone.repeat(self._divide(count, rng)) for count in np.bincount(labels)]
        )
        sizes = np.bincount(owners, minlength=self.clients)
        takers = rng.permutation(everyone)
        takers = takers.repeat(np.maximum(self.min_size - sizes[takers], 0))
        place_in_client = np.arange(len(labels)) - (np.cumsum(sizes) - sizes).repeat(sizes)
        surplus = shuffled_by(owners, rng)[place_in_client >= self.min_size]
        moved = rng.choice(surplus, len(takers), replace=False)
        # In label order, so that a client's top-up is as skewed as the rest of the partition.
        owners[moved[np.argsort(labels[moved], kind="stable")]] = takers
        return owners

    def _assign_capped(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        least, counts = max(self.min_size, LEAST_CAPPED), np.bincount(labels)
        self._check_enough(len(labels), least, f"{least} each for partition.capped")
        draws = int(np.clip(MOST_SHARES // 100 // (len(counts) * self.clients), 1, MOST_DRAWS))
        for _ in range(draws):
            sizes, dealt = np.zeros(self.clients, np.int64), []
            for count in counts[counts > 0]:
                # Dir over these alone is Dir over all, renormalised; but it can't be 0 for all of them.
                takers = np.flatnonzero(sizes * self.clients < len(labels))
                ends = (np.cumsum(rng.dirichlet(np.full(len(takers), self.alpha))) * count).astype(np.int64)
                ends[-1] = count
                sizes[takers] += (taken := np.diff(ends, prepend=0))
                dealt.append((takers[taken > 0], taken[taken > 0]))
            if sizes.min() >= least:
                owners = np.empty(len(labels), np.int64)
                owners[shuffled_by(labels, rng)] = np.concatenate([who.repeat(taken) for who, taken in dealt])
                return owners
        raise ConfigError(
            f"partition.capped=true: none of {draws:,} draws gave each client {least} samples. "
            "Lower partition.clients, raise partition.alpha, or leave it uncapped"
        )

    def without_effect(self, run: Any) -> Reasons:
        reason = f"partition.capped gives each client at least {LEAST_CAPPED} samples"
        return {
            **super().without_effect(run),
            "partition.min_size": self.capped and self.min_size < LEAST_CAPPED and reason,
        }


def check_clients(clients: int, samples: int) -> None:
    most = max(MOST_CLIENTS, samples)
    require(clients <= most, "partition.clients", clients, f"at most {most:,}")


def rows_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The rows of each label, both in ascending order."""
    order = np.argsort(labels, kind="stable")
    found, starts = np.unique(labels[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, starts[1:]), strict=False))


def shuffled_by(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Row numbers sorted by group, in random order within each."""
    order = rng.permutation(len(groups))
    return order[np.argsort(groups[order], kind="stable")]
