"""DP-FTRL with a buffered linear Toeplitz (BLT) matrix: McMahan, Xu and Zhang, arXiv 2408.08868.

Round t's sum of clipped updates gets the noise n_t = z_t - sum_j omega_j S_j, for independent z_t, and then
S_j <- theta_j S_j + n_t. That is row t of C^-1 Z, where C is Toeplitz with c_0 = 1 and c_i = sum_j omega_j
theta_j^(i-1). If a client joins at most k times, at least b rounds apart, the whole run is one Gaussian mechanism. Its
sensitivity is the norm of the sum of C's columns 0, b, ..., (k - 1) b. It protects against an update's being replaced
by zero.
"""

import math
from dataclasses import replace

import numpy as np

from simulator.choices import Count, derived, option
from simulator.components.privacy import DECIMALS, ClientLevel, Privacy
from simulator.custom import Context
from simulator.errors import require

# The BLT that Google publishes with federated-compute. The first theta would be 1 in float32.
THETA = np.array([0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778])
OMEGA = np.array([0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734])


def sensitivity(rounds: int, separation: int, participations: int) -> float:
    column = np.append(1, OMEGA @ THETA[:, None] ** np.arange(rounds - 1))
    # Row r, column s of this table is round r * separation + s, so that a running sum down it adds the columns up.
    sums = np.pad(column, (0, -rounds % separation)).reshape(-1, separation).cumsum(0)
    sums[participations:] -= sums[:-participations].copy()
    return float(np.linalg.norm(sums.ravel()[:rounds]))


@option("privacy=ftrl")
class Ftrl(ClientLevel):
    min_separation: Count | None
    max_participations: Count | None
    separation: int = derived()
    participations: int = derived()
    drawn: int = derived()
    population: int = derived()

    def fitted(self, drawn: int, population: int, rounds: int) -> Privacy:
        import dp_accounting

        widest, fewest = population // drawn, -(-rounds * drawn // population)
        separation = self.min_separation or widest
        participations = self.max_participations or -(-rounds // separation)
        filling = f"for {population:,} clients to fill {rounds:,} rounds of {drawn:,}"
        require(
            min(separation, rounds) <= widest, "privacy.min_separation", separation, f"at most {widest:,}, {filling}"
        )
        require(
            participations >= fewest, "privacy.max_participations", participations, f"at least {fewest:,}, {filling}"
        )
        if (multiplier := self.noise_multiplier) is None:
            exact = dp_accounting.get_sigma_gaussian(self.epsilon, self.delta)
            multiplier = (
                math.ceil(exact * sensitivity(rounds, separation, participations) * 10**DECIMALS) / 10**DECIMALS
            )
        sizes = {"drawn": drawn, "population": population, "rounds": rounds}
        return replace(self, multiplier=multiplier, separation=separation, participations=participations, **sizes)  # type: ignore[arg-type]

    @property
    def assumption(self) -> str:
        return f"for clients that join at most {self.participations:,} times, {self.separation:,} or more rounds apart,"

    def spent(self, rounds: int) -> float | None:
        import dp_accounting

        if not (rounds and self.multiplier):
            return None if rounds else 0.0
        deviation = self.multiplier / sensitivity(rounds, self.separation, self.participations)
        return float(dp_accounting.get_epsilon_gaussian(deviation, self.delta))

    def chosen(self, context: Context, rng: np.random.Generator) -> np.ndarray:
        """A client that is asked counts as having joined, whatever becomes of it."""
        lasts, counts = context.state.setdefault("joined", np.zeros((2, self.population), np.int32))
        able = np.flatnonzero(
            (counts == 0) | ((counts < self.participations) & (lasts <= context.round - self.separation))
        )
        # Those who have joined least go first. Otherwise the last rounds might find too few.
        clients = able[np.lexsort((rng.random(len(able)), counts[able]))[: self.drawn]]
        lasts[clients], counts[clients] = context.round, counts[clients] + 1
        return clients

    def joining(self, count: int, context: Context, rng: np.random.Generator) -> np.ndarray:
        """As early and as often as a client may."""
        visits, waited = divmod(context.round - 1, self.separation)
        return np.full(count, not waited and visits < self.participations)

    def correlated(self, noise: np.ndarray, context: Context) -> np.ndarray:
        buffers = context.state.setdefault("buffers", np.zeros((len(THETA), len(noise))))
        noise = noise - sum(omega * own for omega, own in zip(OMEGA, buffers, strict=True))
        buffers *= THETA[:, None]
        buffers += noise
        return noise.astype(np.float32)
