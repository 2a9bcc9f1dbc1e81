"""What the engine needs of a task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from simulator.choices import Choice


@dataclass(frozen=True)
class Task(Choice, ABC):
    """Written for one client's batch of B samples; the stacked trainer maps it over a pack."""

    @abstractmethod
    def check_output(self, output: Any, samples: int, classes: int) -> None:
        """Refuse a model whose output for a batch doesn't fit."""

    @abstractmethod
    def loss(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Each sample's loss [B]."""

    @abstractmethod
    def loss_and_gradient(
        self, output: Tensor, y: Tensor, shares: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """For a pack, without autograd: the losses [K, B], and the gradient of sum(shares * losses) in `output`."""

    @abstractmethod
    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Each sample's scores [B], `loss` among them. A reported score is a mean of these."""
