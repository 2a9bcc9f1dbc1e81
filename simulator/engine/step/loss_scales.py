"""Loss scales for float16. Each client has its own, so an overflow costs only that client a step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from simulator.runtime.precision import FIRST_SCALE

GROWTH_STEPS, LARGEST = 2000, 2.0**24
SMALLEST = 2.0**-8
"""A client that still overflows at this scale has diverged."""
HALVINGS = round(math.log2(FIRST_SCALE / SMALLEST))


@dataclass(frozen=True)
class LossScales:
    """A dynamic scale halves on overflow, which skips the step, and doubles after GROWTH_STEPS without one.

    A static scale never skips. The tensors are [K], and change in place.
    """

    value: Tensor
    clean_steps: Tensor
    dynamic: bool

    @staticmethod
    def first(scaling: float | str, device: torch.device) -> dict[str, Tensor]:
        """One client's, before its first step."""
        value = torch.full((), FIRST_SCALE if isinstance(scaling, str) else scaling, dtype=torch.float32, device=device)
        return {"value": value, "clean_steps": torch.zeros_like(value)}

    def tensors(self) -> dict[str, Tensor]:
        return {"value": self.value, "clean_steps": self.clean_steps}

    def of_member(self, member: int) -> "LossScales":
        return LossScales(self.value[member : member + 1], self.clean_steps[member : member + 1], self.dynamic)

    def update(self, finite: Tensor) -> None:
        value, clean = self.value, (self.clean_steps + 1) * finite
        grows = clean >= GROWTH_STEPS
        value.copy_(torch.where(finite, torch.where(grows, value * 2, value).clamp(max=LARGEST), value / 2))
        self.clean_steps.copy_(clean * ~grows)
