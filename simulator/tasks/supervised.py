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

    @property
    def loss_setting(self) -> str:
        """Where the user has given a loss, if anywhere."""
        return f"task.loss={self.loss}" if self.loss else ""

    @property
    def has_users_loss(self) -> bool:
        return bool(self.loss_setting)

    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return self.usual_losses(output, y, label_smoothing) if self.loss is None else self.by_users_loss(output, y)

    def for_users_loss(self, output: Tensor, y: Tensor) -> Tensor:
        """The targets in the form that torch's own losses for this task take."""
        return y

    def by_users_loss(self, output: Tensor, y: Tensor) -> Tensor:
        return self.by_sample(self._users_loss(output, self.for_users_loss(output, y)), y)

    def by_sample(self, found: Any, y: Tensor) -> Tensor:
        """What a user's loss has returned, as a loss for each sample."""
        if not isinstance(found, Tensor) or found.shape[:1] not in ((), (len(y),)):
            raise ConfigError(f"{self.loss_setting}: must return a tensor: a loss for each sample, or their mean")
        return found.reshape(len(y), -1).mean(1) if found.dim() else found.expand(len(y))

    def try_loss(self, output: Any, y: Tensor) -> None:
        try:
            self.losses(output, y)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"{self.loss_setting}: fails on a batch: {one_line(error)}") from error

    @functools.cached_property
    def _users_loss(self) -> Any:
        found = locate(str(self.loss), "task.loss")
        return found() if isinstance(found, type) else found

    def __getstate__(self) -> dict[str, Any]:
        """Each rank finds the user's code for itself."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_users_")}

    def move_to(self, device: torch.device) -> None:
        if self.loss is not None and isinstance(self._users_loss, nn.Module):
            self._users_loss.to(device)
        for key, value in vars(self).items():
            if isinstance(value, Tensor):
                object.__setattr__(self, key, value.to(device))
