"""An empirical lower bound on epsilon, from one run: Steinke, Nasr and Jagielski, arXiv 2305.08846.

A canary is a client whose update is a fixed random direction of the clip's length (Andrew et al., arXiv 2302.03098).
Each is included by a coin toss. At the end, the quarter that point most along the sum of the noised updates are guessed
to be included, and the quarter that point least to be left out. Under epsilon, few of those guesses can be right.
"""

import numpy as np

from simulator import randomness
from simulator.components.privacy import ClientLevel
from simulator.custom import Context

CHANCE = 0.05
"""That the bound exceeds a true epsilon."""
LOWER_BOUND = "privacy/epsilon_lower_bound"


class Canaries:
    def __init__(self, privacy: ClientLevel, seed: int, size: int, context: Context) -> None:
        """An update has `size` numbers."""
        self._privacy, self._seed, self._size, self._context = privacy, seed, size, context
        self._is_included = randomness.generator(seed, "canaries").random(privacy.canaries) < 0.5

    def directions_sum(self) -> np.ndarray:
        """Of those that join this round."""
        rng = randomness.generator(self._seed, "canaries join", self._context.round)
        joining = self._is_included & self._privacy.joining(len(self._is_included), self._context, rng)
        return sum(map(self._direction, np.flatnonzero(joining).tolist()), np.zeros(self._size, np.float32))

    def observe(self, update: np.ndarray) -> None:
        """The round's, as the server gets it."""
        context, count = self._context, len(self._is_included)
        total = context.state["sum"] = context.state.get("sum", 0) + update
        if context.round >= self._privacy.rounds:
            order = np.argsort([(self._direction(number) * total).sum() for number in range(count)], kind="stable")
            ranked, quarter = self._is_included[order], count // 4
            right = int(ranked[count - quarter :].sum() + (~ranked[:quarter]).sum())
            context.metrics[LOWER_BOUND] = lower_bound(right, 2 * quarter, count, self._privacy.delta)

    def _direction(self, number: int) -> np.ndarray:
        drawn = randomness.generator(self._seed, "canary", number).standard_normal(self._size, np.float32)
        return np.asarray(drawn / np.sqrt(np.square(drawn).sum()))


def lower_bound(right: int, guesses: int, canaries: int, delta: float) -> float:
    """The largest epsilon under which so many right guesses have no more than the CHANCE."""
    from scipy.optimize import brentq
    from scipy.special import expit
    from scipy.stats import binom

    def excess(epsilon: float) -> float:
        tails = binom.sf(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slope = ((tails[1:] - tails[0]) / np.arange(1, right + 1)).max(initial=0)
        return float(tails[0] + 2 * canaries * delta * slope - CHANCE)

    return float(brentq(excess, 0, 40)) if excess(0) < 0 else 0.0
