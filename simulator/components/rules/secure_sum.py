"""The arithmetic and the bytes of SecAgg+: Bell et al., CCS 2020. The masks cancel, so they are left out.

A client multiplies its update by its weight over the cohort's largest. It clips each entry to [-c, c], maps it to
(x + c) Q / 2c, and rounds that at random without bias. The integers are added modulo 2^bits, and so are the weights.
The clients that were asked stand on a ring, and each gives shares of its secrets to its neighbours. The round fails if
too few of anyone's report.
"""

import math
from typing import Annotated

import numpy as np

from simulator.choices import Positive, Range, option
from simulator.components.rules.aggregator import Averaging
from simulator.errors import require

KEY_BYTES = 32


@option("aggregator=secure_sum")
class SecureSum(Averaging):
    clip: Positive
    levels: Annotated[int, Range(2, 2**32)]
    bits: Annotated[int, Range(1, 62)] | None
    """By default 32, or as many as keep the sum from wrapping."""
    neighbours: Annotated[int, Range(2)] | None
    """With the client itself."""
    threshold: Annotated[float, Range(above=0, most=1)]

    def check_cohort(self, clients: int, has_server_data: bool) -> None:
        require(clients >= 2, "aggregator", self.name, "given at least 2 updates a round, or the sum hides none")

    def modulus_bits(self, asked: int) -> int:
        return self.bits or max(32, (asked * self.levels).bit_length())

    def encoded(self, update: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        """A client's integers [d + 1], of which the last is its `share` of the largest weight."""
        weight = max(round(share * self.levels), 1)
        scaled = (update.astype(float) * (weight / self.levels)).clip(-self.clip, self.clip)
        exact = (scaled + self.clip) * (self.levels / (2 * self.clip))
        return np.append(np.floor(exact + rng.random(len(exact))).astype(np.int64), weight)

    def decoded(self, total: np.ndarray, arrived: int, asked: int) -> np.ndarray:
        """The mean [d], from the sum of so many clients' integers."""
        total = total % 2 ** self.modulus_bits(asked)
        sums = total[:-1] * (2 * self.clip / self.levels) - arrived * self.clip
        return np.asarray(sums * (self.levels / max(total[-1], 1)), np.float32)

    def succeeds(self, reports: np.ndarray, rng: np.random.Generator) -> bool:
        """Given which of the asked clients report."""
        ring, size = rng.permutation(reports), self._size(len(reports))
        running = np.cumsum(np.concatenate([[0], ring, ring[: size - 1]]))
        return bool((running[size:] - running[:-size]).min() >= max(math.ceil(round(self.threshold * size, 6)), 2))

    def bytes_of(self, numbers: int, asked: int) -> tuple[int, int]:
        """What a client sends for an update of d numbers, and receives: Bonawitz et al., CCS 2017, section 7."""
        size = self._size(asked)
        return -(-(numbers + 1) * self.modulus_bits(asked) // 8) + 3 * size * KEY_BYTES, 4 * (size - 1) * KEY_BYTES

    def _size(self, asked: int) -> int:
        return min(self.neighbours or asked, asked)
