"""One exchange's updates under `aggregator=secure_sum`."""

import numpy as np
import torch
from torch import Tensor

from simulator import randomness
from simulator.components.rules.secure_sum import SecureSum
from simulator.federation.messages import refuse_infinite
from simulator.federation.pack import Pack
from simulator.federation.resources import Resources
from simulator.runtime.transfers import to_device

FAILED = "train/failed_rounds"


class SecureRound:
    def __init__(
        self, rule: SecureSum, resources: Resources, round_number: int, sizes: np.ndarray, silent: int
    ) -> None:
        """The cohort's clients have these `sizes`. So many others were asked, and stay `silent`."""
        self._rule, self._resources, self._round = rule, resources, round_number
        self._shares = sizes / sizes.max(initial=1) if rule.by_samples else np.ones(len(sizes))
        self._asked, self._total = len(sizes) + silent, np.zeros(1, np.int64)

    def add(self, pack: Pack, updates: Tensor) -> int:
        """A pack's [K, d]. Returns the bytes that each of its clients sends."""

        def encode(rows: Tensor) -> None:
            refuse_infinite(rows.numpy(), "update", pack.diverged)
            for row, place, client in zip(rows.numpy(), pack.places, pack.clients.tolist(), strict=True):
                rng = randomness.generator(self._resources.seed, "rounding", self._round, client)
                self._total = self._total + self._rule.encoded(row, self._shares[place], rng)

        pack.readback.later(encode, updates.float())
        up, down = self._rule.bytes_of(updates.shape[1], self._asked)
        pack.traffic.count(0, np.full(len(updates), down))
        return up

    def mean(self, numbers: int) -> Tensor | None:
        """Over all ranks. None if the round fails."""
        resources, rule, arrived = self._resources, self._rule, len(self._shares)
        context = resources.components["aggregator"]
        succeeds = rule.succeeds(np.arange(self._asked) < arrived, context.rng)
        context.metrics[FAILED] = context.state[FAILED] = context.state.get(FAILED, 0) + (not succeeds)
        if not succeeds:
            context.warn("some rounds fail, since too few clients report for aggregator.threshold")
            return None
        if arrived * rule.levels >= 2 ** rule.modulus_bits(self._asked):
            context.warn(f"with aggregator.bits={rule.bits}, the sum of the cohort's integers can wrap around")
        total = to_device(self._total + np.zeros(numbers + 1, np.int64), resources.device)
        resources.group.add(total)
        return to_device(torch.from_numpy(rule.decoded(total.cpu().numpy(), arrived, self._asked)), resources.device)
