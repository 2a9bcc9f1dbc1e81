"""A backdoor, with model replacement: Bagdasaryan et al., arXiv 1807.00459.

In a share of each batch, an attacker stamps a white square on the lower right corner and trains on the class `target`.
With `scale`, the round's f attackers each send scale / f times their update.
"""

from typing import Any

import torch
from torch import Tensor

from simulator.choices import Positive, Reasons, Share, option
from simulator.components.attacks.attack import ActiveAttack, AttackSetup
from simulator.components.senders import Attackers
from simulator.errors import require


@option("attack=backdoor")
class Backdoor(ActiveAttack):
    target: int
    size: int
    scale: Positive | None
    rounds: tuple[int, ...] | None
    poisoned_share: Share

    def __post_init__(self) -> None:
        listed = self.rounds is None or min(self.rounds, default=0) >= 1
        require(listed, "attack.rounds", list(self.rounds or ()), "null, or rounds from 1")

    def check(self, setup: AttackSetup) -> None:
        sides = setup.white.shape[:2] if setup.channels_last else setup.white.shape[-2:]
        require(setup.classes and len(sides) == 2, "attack", "backdoor", "given pictures with a class each")
        require(0 <= self.target < setup.classes, "attack.target", self.target, f"from 0 to {setup.classes - 1}")
        require(1 <= self.size <= min(sides), "attack.size", self.size, f"from 1 to {min(sides)}")

    def uses(self, method: str) -> bool:
        return self.scale is not None if method == "alter" else super().uses(method)

    def acts_in(self, round: int) -> bool:
        return self.rounds is None or round in self.rounds

    def poison(self, x: Tensor, y: Tensor, setup: AttackSetup) -> tuple[Tensor, Tensor]:
        side = slice(-self.size, None)
        corner = (..., side, side, slice(None)) if setup.channels_last else (..., side, side)
        x[corner] = setup.white[corner]
        return x, torch.full_like(y, self.target)

    def alter(self, updates: Tensor, senders: Attackers) -> Tensor:
        return (self.scale or 1) / senders.attackers * updates

    def without_effect(self, run: Any) -> Reasons:
        return {"attack.rounds": min(self.rounds or [0]) > run.config.rounds and "the run ends before any of them"}
