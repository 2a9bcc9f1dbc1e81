"""Which samples each client takes at each local step. Both trainers follow the same plan.

A step takes `batch_size * accumulate` samples, or what is left of the epoch. A client without samples takes no step.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simulator.data.federated import FederatedData
from simulator.engine.local import LocalConfig
from simulator.population.cohort import Cohort
from simulator.randomness import hashed


@dataclass(frozen=True)
class Plan:
    """The steps of K clients, ordered by step and then by client: S in all."""

    rows: np.ndarray
    """Rows of the data. Entry s takes `rows[first[s] : first[s] + count[s]]`."""
    first: np.ndarray
    count: np.ndarray
    step: np.ndarray
    member: np.ndarray
    """The client's place in the pack, 0 to K - 1."""
    seeds: np.ndarray
    """For each client's random layers [K]."""
    others: tuple["Plan", ...] = ()
    """The same steps on other samples, where each step has several batches."""
    is_empty: np.ndarray | None = None
    """Under Poisson sampling, the entries that no sample has joined [S]. Each holds one, which counts for nothing."""
    weights: np.ndarray | None = None
    """By row of the data, how much a sample counts in its step's loss, if they don't count alike."""
    labels: np.ndarray | None = None
    """For each of `rows`, if they are not the data's."""

    def amounts(self, real: np.ndarray) -> np.ndarray:
        """How much each sample counts [S, C], given which columns hold one."""
        if self.weights is None:
            return real if self.is_empty is None else real & ~self.is_empty[:, None]
        places = np.minimum(self.first[:, None] + np.arange(real.shape[1]), len(self.rows) - 1)
        return np.asarray(real * self.weights[self.rows[places]])

    @functools.cached_property
    def totals(self) -> np.ndarray:
        """What each entry's summed loss is divided by [S]."""
        if self.weights is None:
            return self.count
        totals = self.amounts(np.arange(self.count.max(initial=0)) < self.count[:, None]).sum(1)
        return np.where(totals > 0, totals, 1)

    def step_seeds(self, entries: slice | np.ndarray) -> np.ndarray:
        """For a gradient hook's own draws."""
        return hashed(self.seeds[self.member[entries]], np.array(-4), self.step[entries])

    def layer_seeds(self, entries: np.ndarray) -> np.ndarray:
        """For the draws of a module's random layers."""
        return hashed(self.step_seeds(entries), np.array(1))

    def last_steps(self) -> "Plan":
        """Each client's last step alone."""
        return self.entries(np.sort(len(self.step) - 1 - np.unique(self.member[::-1], return_index=True)[1]))

    def entries(self, kept: np.ndarray) -> "Plan":
        by_entry = self.first[kept], self.count[kept], self.step[kept], self.member[kept]
        return Plan(self.rows, *by_entry, self.seeds, weights=self.weights, labels=self.labels)

    def repeated(self, times: int) -> "Plan":
        """Each batch serves for so many steps in a row."""
        steps = (self.step[:, None] * times + np.arange(times)).ravel()
        order = np.argsort(steps, kind="stable")
        return replace(self.entries(order // times), step=steps[order])

    def mean_by_member(self, losses: np.ndarray) -> np.ndarray:
        """Each client's mean loss [K], from those entries' summed losses [S] that are finite; else NaN."""
        total, samples = (
            np.bincount(self.member, np.where(np.isfinite(losses), values, 0), len(self.seeds))
            for values in (losses, self.totals)
        )
        return total / np.where(samples > 0, samples, np.nan)


@dataclass(frozen=True)
class Planner:
    data: FederatedData
    local: LocalConfig
    skips_single: bool
    """Whether a last batch of one sample is left out, as BatchNorm needs."""
    chosen: Sequence[np.ndarray] | None = None
    """For each of one cohort, the rows that it trains on in place of all that it holds."""
    labels: Sequence[np.ndarray] | None = None
    """Of those, in place of the data's."""

    def _sizes(self, cohort: Cohort) -> np.ndarray:
        return self.data.sizes(cohort.clients) if self.chosen is None else np.array(list(map(len, self.chosen)))

    def with_epochs(self, epochs: int | None, steps: int | None = None) -> "Planner":
        """With neither, the `local.*` settings stay as they are."""
        if epochs is None and steps is None:
            return self
        run_on = self.local.run_on and steps is not None
        return replace(self, local=replace(self.local, epochs=epochs or 1, steps=steps, run_on=run_on))

    def samples(self, cohort: Cohort, poisson: bool = False) -> np.ndarray:
        """How many each client trains on, over all its steps.

        Under Poisson sampling it is the expected number: DP-SGD's epsilon holds only if nothing tells of the real one.
        Where batches run on across rounds, it is the mean over those.
        """
        (steps, epoch), width = self.step_counts(cohort), self.local.samples_a_step
        if poisson:
            return steps * np.minimum(self.data.sizes(cohort.clients), width)
        steps_an_epoch = np.maximum(-(-epoch // width), 1)
        if self.local.run_on:
            return steps * epoch // steps_an_epoch
        epochs, rest = np.divmod(steps, steps_an_epoch)
        return epochs * epoch + rest * width

    def step_counts(self, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """Each client's steps, and the samples in one of its epochs."""
        local = self.local
        epoch = self._sizes(cohort)
        if self.skips_single:
            epoch = epoch - (epoch % local.batch_size == 1)
        steps_an_epoch = -(-epoch // local.samples_a_step)
        # A straggler finishes 1 to E - 1 whole epochs. Without epochs to spare, it is 1 to S - 1 steps.
        if local.steps is None and local.epochs > 1:
            units, steps_a_unit = np.full(len(epoch), local.epochs), steps_an_epoch
        else:
            units, steps_a_unit = steps_an_epoch if local.steps is None else np.full(len(epoch), local.steps), epoch > 0
        return (1 + (cohort.effort * (units - 1)).astype(np.int64)) * steps_a_unit, epoch

    def shortened(self, cohort: Cohort, share: float) -> Cohort:
        """The same clients, who do that share of their epochs, rounded up; or of their steps, as stragglers would."""
        by_epochs = self.local.steps is None and self.local.epochs > 1
        units = self.local.epochs if by_epochs else self.step_counts(Cohort.without_stragglers(cohort.clients))[0]
        wanted = np.ceil(np.round(share * (1 + np.floor(cohort.effort * (units - 1))), 6))
        return replace(cohort, effort=np.clip((wanted - 0.5) / np.maximum(units - 1, 1), 0, 1))

    @property
    def most_steps(self) -> int:
        largest = np.diff(self.data.offsets).argmax(0, keepdims=True)
        return int(self.step_counts(Cohort.without_stragglers(largest))[0][0])

    def plan(self, cohort: Cohort, key: int, rounds_done: int = 0, lasting_key: int = 0) -> Plan:
        """`key` stands for the seed and the round. A client's batches don't depend on who is beside it.

        Where they run on, a client has one series of epochs for the `lasting_key`, and each round has its part of it.
        """
        steps, epoch = self.step_counts(cohort)
        width = self.local.samples_a_step
        sizes = self._sizes(cohort)
        steps_an_epoch = np.maximum(-(-epoch // width), 1)
        first_epoch, skipped = np.divmod(rounds_done * (self.local.steps or 0) * self.local.run_on, steps_an_epoch)
        epochs = -(-(skipped + steps) // steps_an_epoch)
        seeds = hashed(np.array([key], np.uint64), cohort.clients)
        order_seeds = hashed(np.array([lasting_key], np.uint64), cohort.clients) if self.local.run_on else seeds

        # One pass over a client's samples for each of its epochs, laid end to end.
        passer, pass_number = _spread(epochs)
        pass_number += first_epoch[passer]
        in_pass, place = _spread(sizes[passer])
        held = self.data.rows if self.chosen is None else np.concatenate(self.chosen)
        places = (self.data.offsets[cohort.clients] if self.chosen is None else _starts(sizes))[passer][in_pass] + place
        if self.local.shuffle:
            # The pass fills the high half of the sort key, and a random number the low half.
            order = hashed(order_seeds[passer][in_pass], (pass_number << 32)[in_pass] + place) >> np.uint64(32)
            places = places[np.argsort(order | (in_pass.astype(np.uint64) << np.uint64(32)), kind="stable")]

        member, step = _spread(steps)
        by_step = np.argsort(step, kind="stable")
        member, step = member[by_step], step[by_step]
        epochs_done, step_in_epoch = np.divmod(skipped[member] + step, steps_an_epoch[member])
        first = _starts(epochs * sizes)[member] + epochs_done * sizes[member] + step_in_epoch * width
        count = np.minimum(width, epoch[member] - step_in_epoch * width)
        labels = None if self.labels is None else np.concatenate(self.labels)[places]
        return Plan(held[places], first, count, step, member, seeds, weights=self.data.weights, labels=labels)

    def rates(self, clients: np.ndarray) -> np.ndarray:
        """Under Poisson sampling, the chance that a sample of each client joins a step."""
        return np.minimum(1, self.local.samples_a_step / np.maximum(self.data.sizes(clients), 1))

    def poisson_plan(self, cohort: Cohort, key: int) -> Plan:
        """As many steps as `plan` has, each of which every sample joins independently. Samples count alike."""
        steps, sizes = self.step_counts(cohort)[0], self.data.sizes(cohort.clients)
        seeds, cells = hashed(np.array([key], np.uint64), cohort.clients), []
        # In the table of a client's steps by its samples, a binomial number of cells is chosen.
        for seed, table, rate in zip(seeds.tolist(), (steps * sizes).tolist(), self.rates(cohort.clients), strict=True):
            rng = np.random.default_rng(seed)
            cells.append(np.sort(rng.choice(table, rng.binomial(table, rate), replace=False)))
        owner = np.arange(len(cells)).repeat([len(own) for own in cells])
        joined, place = np.divmod(np.concatenate(cells), sizes[owner])
        count = np.bincount(_starts(steps)[owner] + joined, minlength=steps.sum())
        member, step = _spread(steps)
        # Each client's first sample follows, for its empty steps to hold.
        firsts = self.data.offsets[cohort.clients]
        rows = self.data.rows[np.concatenate([firsts[owner] + place, np.where(sizes > 0, firsts, 0)])]
        first = np.where(count > 0, _starts(count), len(owner) + member)
        order = np.argsort(step, kind="stable")
        count = count[order]
        return Plan(rows, first[order], np.maximum(count, 1), step[order], member[order], seeds, is_empty=count == 0)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _spread(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For lengths [2, 3]: the owners [0, 0, 1, 1, 1] and the places [0, 1, 0, 1, 2]."""
    owners = np.arange(len(lengths)).repeat(lengths)
    return owners, np.arange(len(owners)) - _starts(lengths)[owners]
