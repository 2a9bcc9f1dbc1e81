"""Client-level differential privacy: DP-FedAvg (McMahan et al., arXiv 1710.06963), with its fixed divisor.

Each of the N clients takes part with chance q. Updates are clipped to a norm of `clip` and added up, the sum gets
Gaussian noise of standard deviation noise_multiplier * clip, and the result is divided by q * N, however many came.

Adaptive clipping (Andrew et al., arXiv 1905.03871) makes the bound follow a quantile of the norms. Each client also
sends +1/2 if its update was within the bound and -1/2 if not, and that sum gets noise of standard deviation
`count_noise`. The updates then get a little more noise, so that both sums together cost what the multiplier is
accounted at.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Choice, Positive, Range, Reasons, Share, derived, option
from simulator.custom import Context
from simulator.errors import ConfigError, require

SMALLEST_CLIP, LARGEST_CLIP = 1e-30, 1e30  # An adaptive bound stays within float32.
DECIMALS = 3  # A calibrated multiplier is rounded up to these, so that it can be quoted and typed.


class Accountant(NamedTuple):
    """One round's Renyi divergence at each order."""

    orders: np.ndarray
    divergences: np.ndarray


@option("privacy=none")
class Privacy(Choice):
    """None."""

    secret: int | None = field(default=None, kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """Takes the seed's place for the noise and the sampling, on data that is not public."""

    @property
    def adds_noise(self) -> bool:
        return False

    def fitted(self, drawn: int, population: int, rounds: int) -> "Privacy":
        """For so many clients a round, of so many. A target epsilon is to last for `rounds`."""
        return self


@dataclass(frozen=True)
class ClientLevel(Privacy):
    """Updates are clipped, and their sum gets noise."""

    clip: Positive
    noise_multiplier: float | None
    epsilon: Positive | None
    delta: Annotated[float, Range(above=0, below=1)]
    canaries: Annotated[int, Range(0, 10**5)]
    _: KW_ONLY
    multiplier: float = derived()
    """As given, or for the budget."""
    rounds: int = derived()
    """That the run is planned for."""

    rivals = ("noise_multiplier", "epsilon")

    def __post_init__(self) -> None:
        check_noise(self.noise_multiplier)
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise ConfigError(
                f"privacy={self.name}: needs either privacy.noise_multiplier or privacy.epsilon, and not both"
            )

    @property
    def adds_noise(self) -> bool:
        return self.noise_multiplier != 0

    def clipping(self, updates: dict[str, Tensor], clip: float) -> Tensor:
        """The factor [K] that brings each client's update within the bound."""
        norms = torch.stack([torch.linalg.vector_norm(u.reshape(len(u), -1), dim=1) for u in updates.values()])
        # Not every accelerator has float64.
        whole = torch.linalg.vector_norm(norms.double() if norms.is_cpu else norms, dim=0)
        return torch.full_like(whole, clip) / whole.clamp(min=clip)

    @property
    def assumption(self) -> str:
        """What its accounting rests on, in words."""
        raise NotImplementedError

    def update_multiplier(self, clients: int) -> float:
        """The noise's standard deviation over the bound, for the sum of the updates of so many expected clients."""
        return self.multiplier

    def chosen(self, context: Context, rng: np.random.Generator) -> np.ndarray | None:
        """The round's clients, by their places among those that train. None if each joins by chance."""
        return None

    def joining(self, count: int, context: Context, rng: np.random.Generator) -> np.ndarray:
        """Which of so many canaries join the round, as a client might."""
        raise NotImplementedError

    def correlated(self, noise: np.ndarray, context: Context) -> np.ndarray:
        """The round's noise [d], given independent draws."""
        return noise

    def spent(self, rounds: int) -> float | None:
        """Epsilon after so many rounds; None where it is infinite."""
        raise NotImplementedError

    def without_effect(self, run: Any) -> Reasons:
        return {"aggregator.weighting": "privacy weighs all alike"}


@option("privacy=gaussian")
class Gaussian(ClientLevel):
    quantile: Share | None
    clip_lr: Annotated[float, Range(0, 100)]
    count_noise: Annotated[float, Range(0, 1e9)] | None
    rate: float = derived()
    accountant: Accountant = derived()

    def fitted(self, drawn: int, population: int, rounds: int) -> Privacy:
        rate, multiplier = drawn / population, self.noise_multiplier
        if multiplier is None:
            multiplier = _calibrated(self.epsilon, self.delta, rate, rounds)
        return replace(self, multiplier=multiplier, rounds=rounds, rate=rate, accountant=_accountant(multiplier, rate))

    @property
    def assumption(self) -> str:
        return f"at sampling rate {self.rate:.4g}"

    def joining(self, count: int, context: Context, rng: np.random.Generator) -> np.ndarray:
        return rng.random(count) < self.rate

    def update_multiplier(self, clients: int) -> float:
        multiplier, count = self.multiplier, self._count_deviation(clients)
        if self.quantile is None or not multiplier:
            return multiplier
        if multiplier >= 2 * count:
            raise ConfigError(
                f"privacy.quantile: at a noise multiplier of {multiplier:g}, privacy.count_noise must be above "
                f"{multiplier / 2:g}, and it is {count:g}. Raise it; by default it is a twentieth of clients_per_round"
            )
        return float((multiplier**-2 - (2 * count) ** -2) ** -0.5)

    def next_clip(self, clip: float, votes: float, clients: int, rng: np.random.Generator) -> float:
        """`votes` is the sum of the clients' halves."""
        within = np.clip(0.5 + (votes + self._count_deviation(clients) * rng.standard_normal()) / clients, 0, 1)
        return min(max(clip * math.exp(-self.clip_lr * (within - (self.quantile or 0))), SMALLEST_CLIP), LARGEST_CLIP)

    def _count_deviation(self, clients: int) -> float:
        return clients / 20 if self.count_noise is None else self.count_noise

    def spent(self, rounds: int) -> float | None:
        epsilon = _epsilon(self.accountant, rounds, self.delta)
        return epsilon if math.isfinite(epsilon) else None

    def without_effect(self, run: Any) -> Reasons:
        return {
            **super().without_effect(run),
            "privacy.clip_lr privacy.count_noise": self.quantile is None and "the clip is fixed",
        }


def check_noise(multiplier: float | None) -> None:
    require(
        not multiplier or 1e-6 <= multiplier <= 1e6, "privacy.noise_multiplier", multiplier, "0, or from 1e-6 to 1e6"
    )


def epsilon_of(multiplier: float, rate: float, steps: int, delta: float) -> float:
    """After so many Gaussian sums over Poisson samples."""
    return _epsilon(_accountant(multiplier, rate), steps, delta)


def _epsilon(accountant: Accountant, steps: int, delta: float) -> float:
    if not steps:  # Some divergences are infinite.
        return 0.0
    with _accounting() as dp:
        return float(dp.rdp.compute_epsilon(accountant.orders, steps * accountant.divergences, delta)[0])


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
    return Accountant(rdp.orders, rdp.rdp)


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
