"""Sample-level privacy inside each client: DP-SGD (Abadi et al., arXiv 1607.00133).

At each step, each of a client's n samples joins with chance q = min(1, B / n), where n is public. Each sample's
gradient is clipped to a norm of `clip`. Their sum gets Gaussian noise of standard deviation noise_multiplier * clip,
and is divided by q * n. Each client composes all the steps that it has taken, and the largest epsilon is reported.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from simulator.choices import Positive, Range, option
from simulator.components.privacy import Privacy, check_noise, epsilon_of

EXPECTED = "expected batch"


@option("privacy=dp_sgd")
class DpSgd(Privacy):
    clip: Positive
    noise_multiplier: float
    delta: Annotated[float, Range(above=0, below=1)]

    def __post_init__(self) -> None:
        check_noise(self.noise_multiplier)

    @property
    def adds_noise(self) -> bool:
        return self.noise_multiplier != 0

    def gradient(self, step: Any) -> dict[str, Tensor]:
        """The gradient hook, for Poisson batches, with each client's q * n in its memory."""
        generators = step.generators() if self.noise_multiplier else ()  # First, since they rule out a record.
        total = step.sum_over_samples(lambda norms: self.clip / norms.clamp(min=self.clip))
        noise = {name: np.zeros(w.shape, np.float32) for name, w in step.weights.items()}
        for member, rng in enumerate(generators):
            for stack in noise.values():
                rng.standard_normal(dtype=np.float32, out=stack[member : member + 1])
        divisors, scale = step.memory[EXPECTED], self.noise_multiplier * self.clip
        noised = total.add_to({name: torch.from_numpy(n).to(divisors.device).mul_(scale) for name, n in noise.items()})
        return {name: stack.div_(divisors.view(-1, *[1] * (stack.dim() - 1))) for name, stack in noised.items()}

    def largest_epsilon(self, steps: Mapping[float, int], known: float) -> float:
        """Of some clients, given the most steps taken at each sampling rate, or `known` if that is larger.

        Epsilon grows with both, so one figure rules out a whole range of rates.
        """
        ranges = [sorted(steps)] if steps else []
        while ranges and known < math.inf:
            rates = ranges.pop()
            bound = epsilon_of(self.noise_multiplier, rates[-1], max(steps[rate] for rate in rates), self.delta)
            if bound > known and len(rates) == 1:
                known = bound
            elif bound > known:
                ranges += [rates[: len(rates) // 2], rates[len(rates) // 2 :]]
        return known
