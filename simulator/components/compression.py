"""Making a client's update smaller. Both methods see the d trainable parameters as one vector.

Top-k with error feedback: Stich et al., arXiv 1809.07599. QSGD: Alistarh et al., arXiv 1610.02132.
"""

import math
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.choices import Choice, Count, Range, option
from simulator.components.senders import Compressors
from simulator.custom import CustomComponent, overrides
from simulator.errors import ConfigError
from simulator.runtime.platforms import platform_of
from simulator.runtime.transfers import to_device


class Compression:
    """What is left of updates after they have been encoded and decoded, and what they take on the way."""

    error_feedback = False
    """Whether a client adds what it could not send to its next update."""

    def compress(self, updates: Tensor, senders: Compressors) -> Tensor | tuple[Tensor, np.ndarray]:
        """What the server decodes [K, d] of some clients' updates. If their sizes vary, also each one's bytes [K]."""
        raise NotImplementedError

    def size(self, numbers: int) -> int:
        """The bytes of an update of d numbers. If `compress` gives them, this only foresees who misses a deadline."""
        return 4 * numbers


@option("compression=none")
class CompressionChoice(Choice, Compression):
    """None."""

    is_lossy: ClassVar[bool] = False


@option("compression=topk")
class TopK(CompressionChoice):
    """The ceil(fraction * d) largest entries, each as a float32 and an index of ceil(log2 d) bits."""

    fraction: Annotated[float, Range(above=0, most=1)]
    error_feedback: bool

    is_lossy = True

    def compress(self, updates: Tensor, senders: Compressors) -> Tensor:
        return platform_of(updates.device).only_largest(updates, self._kept(updates.shape[1]))

    def size(self, numbers: int) -> int:
        return -(-self._kept(numbers) * (32 + (numbers - 1).bit_length()) // 8)

    def _kept(self, numbers: int) -> int:
        return max(math.ceil(round(self.fraction * numbers, 6)), 1)


@option("compression=qsgd")
class Qsgd(CompressionChoice):
    """Each entry is rounded at random, without bias, to a multiple of its bucket's norm / levels.

    A bucket takes a float32, and an entry ceil(log2(2 * levels + 1)) bits; the paper's Elias code is left out.
    """

    levels: Annotated[int, Range(1, below=2**23)]
    bucket: Count | None

    is_lossy = True

    def compress(self, updates: Tensor, senders: Compressors) -> Tensor:
        numbers = updates.shape[1]
        width = min(self.bucket or numbers, numbers)
        buckets = F.pad(updates, (0, -numbers % width)).view(len(updates), -1, width)
        draws = [each.random(buckets.shape[1:], np.float32) for each in senders.generators]
        luck = to_device(np.stack(draws), updates.device)
        unit = buckets.norm(dim=2, keepdim=True) / self.levels
        exact = (buckets.abs() / torch.where(unit > 0, unit, 1)).clamp(max=self.levels)
        rounded = exact.floor() + (luck < exact.frac())
        return (buckets.sign() * rounded * unit).flatten(1)[:, :numbers]

    def size(self, numbers: int) -> int:
        return 4 * -(-numbers // (self.bucket or numbers or 1)) + -(-numbers * (2 * self.levels).bit_length() // 8)


@option("compression=custom")
class CustomCompression(CustomComponent, CompressionChoice):
    group, base, required = "compression", Compression, ("compress",)
    is_lossy = True

    @property
    def error_feedback(self) -> bool:  # type: ignore[override]
        return bool(self.own.error_feedback)

    def compress(self, updates: Tensor, senders: Compressors) -> Tensor | tuple[Tensor, np.ndarray]:
        seed = self.key(senders.round, int(senders.clients[0]))
        found = self.call("compress", seed, updates.clone(), senders, device=updates.device)
        values, sizes = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
        decoded = self.tensor("compress", values, updates.shape).to(updates.device)
        if updates.isfinite().all():  # Otherwise a client has diverged, which the server will say.
            self.finite("compress", decoded)
        if sizes is not None:
            return decoded, self._bytes("compress", sizes, (len(updates),))
        if not overrides(self.own, Compression, "size"):
            raise ConfigError(f"{self.setting}: needs a method size, unless compress returns each update's bytes too")
        return decoded

    def size(self, numbers: int) -> int:
        return int(self._bytes("size", self.own.size(numbers), ()))

    def _bytes(self, method: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
        """Rounded up to whole ones."""
        sizes = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        if sizes.dtype.kind not in "iuf" or sizes.shape != shape or not ((sizes >= 0) & (sizes < 2**53)).all():
            raise self.misfit(method, f"bytes of at least 0{f', of shape {list(shape)}' * bool(shape)}", value)
        return np.ceil(sizes).astype(np.int64)
