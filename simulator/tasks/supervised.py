"""What the tasks share in which a sample has a target, and the user may bring the loss."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from simulator.choices import locate
from simulator.errors import ConfigError, one_line
from simulator.tasks.task import Task


@dataclass(frozen=True)
class Supervised(Task):
    loss: str | None
    """The name of the user's function of a batch's output and targets. It serves in training only."""

    shared = ("loss",)

    @abstractmethod
    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor: ...

    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        if self.loss is None:
            return self.usual_losses(output, y, label_smoothing)
        found = self._users_loss(output, y)
        if not isinstance(found, Tensor) or found.shape[:1] not in ((), (len(y),)):
            raise ConfigError(f"task.loss={self.loss}: must return a tensor: a loss for each sample, or their mean")
        return found.reshape(len(y), -1).mean(1) if found.dim() else found.expand(len(y))

    def try_loss(self, output: Any, y: Tensor) -> None:
        try:
            self.losses(output, y)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"task.loss={self.loss}: fails on a batch: {one_line(error)}") from error

    @functools.cached_property
    def _users_loss(self) -> Any:
        found = locate(str(self.loss), "task.loss")
        return found() if isinstance(found, type) else found

    def __getstate__(self) -> dict[str, Any]:
        """Each rank finds the user's loss for itself."""
        return {key: value for key, value in vars(self).items() if key != "_users_loss"}

    def move_to(self, device: torch.device) -> None:
        if self.loss is not None and isinstance(self._users_loss, nn.Module):
            self._users_loss.to(device)
        for key, value in vars(self).items():
            if isinstance(value, Tensor):
                object.__setattr__(self, key, value.to(device))
