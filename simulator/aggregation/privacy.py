"""Client-level differential privacy: DP-FedAvg (McMahan et al., arXiv 1710.06963), with its fixed divisor.

Each of the N clients takes part with chance q. Updates are clipped to a norm of `clip` and added up, the sum gets
Gaussian noise of deviation noise_multiplier * clip, and the result is divided by q * N, however many took part.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Choice, derived
from simulator.errors import ConfigError, require

DECIMALS = 3  # A calibrated multiplier is rounded up to these, so that it can be quoted and typed.


class Accountant(NamedTuple):
    """The noise multiplier, and one round's Renyi divergence at each order."""

    multiplier: float
    orders: np.ndarray
    divergences: np.ndarray


@dataclass(frozen=True)
class Privacy(Choice):
    """None."""

    def fitted(self, rate: float, rounds: int) -> "Privacy":
        """For clients that take part with chance `rate`. A target epsilon is to last for `rounds`."""
        return self


@dataclass(frozen=True)
class Gaussian(Privacy):
    clip: float
    noise_multiplier: float | None
    epsilon: float | None
    delta: float
    accountant: Accountant = derived()

    rivals = ("noise_multiplier", "epsilon")

    def __post_init__(self) -> None:
        require(self.clip > 0, "privacy.clip", self.clip, "above 0")
        require(0 < self.delta < 1, "privacy.delta", self.delta, "above 0 and below 1")
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise ConfigError(
                "privacy=gaussian: needs either privacy.noise_multiplier or privacy.epsilon, and not both"
            )
        multiplier = self.noise_multiplier
        require(
            not multiplier or 1e-6 <= multiplier <= 1e6,
            "privacy.noise_multiplier",
            multiplier,
            "0, or from 1e-6 to 1e6",
        )
        require(self.epsilon is None or self.epsilon > 0, "privacy.epsilon", self.epsilon, "above 0")

    def fitted(self, rate: float, rounds: int) -> Privacy:
        multiplier = self.noise_multiplier
        if multiplier is None:
            multiplier = _calibrated(self.epsilon, self.delta, rate, rounds)
        return replace(self, accountant=_accountant(multiplier, rate))

    def clipping(self, updates: dict[str, Tensor]) -> Tensor:
        """The factor [K] that brings each client's update within the bound."""
        norms = torch.stack([torch.linalg.vector_norm(u.reshape(len(u), -1), dim=1) for u in updates.values()])
        # Not every accelerator has float64.
        whole = torch.linalg.vector_norm(norms.double() if norms.is_cpu else norms, dim=0)
        return torch.full_like(whole, self.clip) / whole.clamp(min=self.clip)

    def noise(self, shape: torch.Size, rng: np.random.Generator) -> Tensor:
        """For the sum of the updates."""
        return torch.as_tensor(rng.standard_normal(shape, np.float32)) * (self.accountant.multiplier * self.clip)

    def spent(self, rounds: int) -> float | None:
        """Epsilon after so many rounds; None where it is infinite."""
        with _accounting() as dp:
            epsilon = dp.rdp.compute_epsilon(self.accountant.orders, rounds * self.accountant.divergences, self.delta)[
                0
            ]
        return float(epsilon) if math.isfinite(epsilon) else None


@contextlib.contextmanager
def _accounting() -> Iterator[Any]:
    """The library, without its remarks on the orders that it leaves out. Leaving one out never lowers epsilon."""
    import dp_accounting

    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield dp_accounting
    finally:
        logger.setLevel(level)


@functools.cache
def _accountant(multiplier: float, rate: float) -> Accountant:
    with _accounting() as dp:
        rdp = dp.rdp.RdpAccountant().compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)))
    return Accountant(multiplier, rdp.orders, rdp.rdp)


@functools.cache
def _calibrated(epsilon: float, delta: float, rate: float, rounds: int) -> float:
    with _accounting() as dp:

        def event(multiplier: float) -> Any:
            return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)), rounds)

        try:
            found = dp.calibrate_dp_mechanism(dp.rdp.RdpAccountant, event, epsilon, delta, tol=0.1**DECIMALS / 4)
        except (dp.mechanism_calibration.NoBracketIntervalFoundError, ValueError):
            raise ConfigError(f"privacy.epsilon={epsilon}: no noise gives that over {rounds} rounds") from None
    return math.ceil(found * 10**DECIMALS) / 10**DECIMALS


PRIVACIES = {"none": Privacy, "gaussian": Gaussian}
