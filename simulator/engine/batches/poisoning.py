"""An attack on the training data: which samples of each batch are poisoned, and the same change in every trainer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simulator.components.attacks.attack import Attack, AttackSetup
from simulator.data.tensors import Tensors, cloned, map_tensors
from simulator.engine.batches.plan import Plan
from simulator.randomness import uniform


@dataclass(frozen=True)
class Poisoning:
    attack: Attack
    setup: AttackSetup
    held: np.ndarray
    """For each row of the data, whether an attacker holds it."""
    round: Callable[[], int]
    """The one under way."""

    def marked(self, plan: Plan, rows: np.ndarray) -> np.ndarray:
        """Which of the steps' `rows` [S, B] are poisoned. They are evenly spaced, from a random start."""
        share = self.attack.poisoned_share * self.attack.acts_in(self.round())
        starts = uniform(plan.seeds[plan.member], np.array(-4), plan.step)[:, None]
        return self.held[rows] & (np.diff(np.floor(starts + share * np.arange(rows.shape[1] + 1))) > 0)

    def applied(self, x: Tensors, y: Tensors) -> tuple[Tensors, Tensors]:
        """For all of these samples [B, ...]. The attack gets copies, which it may change."""
        return self.attack.poison(cloned(x), cloned(y), self.setup)

    def among(self, marked: Tensor, x: Tensors, y: Tensors) -> tuple[Tensors, Tensors]:
        """For the `marked` samples [K, B] alone. No shape depends on them, so a step can be captured."""

        def chosen(true: Tensor, false: Tensor) -> Tensor:
            return torch.where(marked.view(*marked.shape, *[1] * (true.dim() - 2)), false.reshape(true.shape), true)

        false_x, false_y = self.applied(*map_tensors(lambda tensor: tensor.flatten(0, 1), (x, y)))
        return map_tensors(chosen, x, false_x), map_tensors(chosen, y, false_y)
