"""What the tasks share in which a sample has a target, and the user may bring the loss."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import locate
from simulator.errors import ConfigError
from simulator.models.outputs import first_of
from simulator.tasks.task import Task

# torch's losses that take logits or their log_softmax, and would be wrong on probabilities.
ON_LOGITS = nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss
ON_LOGITS_FUNCTIONS = F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits


@dataclass(frozen=True)
class Supervised(Task):
    loss: str | None
    """The name of the user's function of a batch's output and targets. It serves in training only."""
    loss_gets_all: bool = field(default=False, kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """Whether the user's loss gets all of a model's several outputs, rather than the first."""

    shared = ("loss",)
    needs_logits: ClassVar[bool] = False
    class_axis: ClassVar[int | None] = None
    """Of the output, if it has a logit for each class."""

    @abstractmethod
    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor: ...

    @property
    def loss_setting(self) -> str:
        """Where the user has given a loss, if anywhere."""
        return f"task.loss={self.loss}" if self.loss else ""

    @property
    def has_users_loss(self) -> bool:
        return bool(self.loss_setting)

    @property
    def users_object(self) -> object:
        return self._users_loss if self.loss else None

    @property
    def loss_takes_logits(self) -> bool:
        """Whether the user's loss is known to."""
        return isinstance(self._users_loss, ON_LOGITS) or self._users_loss in ON_LOGITS_FUNCTIONS

    def losses(self, output: Any, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        if self.has_users_loss:
            return self.by_users_loss(output, y)
        return self.usual_losses(*self.aligned(self.logits(output), y), label_smoothing)

    def aligned(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the targets as any loss gets them."""
        return output, y

    def for_users_loss(self, output: Tensor, y: Tensor) -> Tensor:
        """The targets in the form that torch's own losses for this task take."""
        return y

    def by_users_loss(self, output: Any, y: Tensor) -> Tensor:
        first, y = self.aligned(self.logits(output) if self.loss_takes_logits else first_of(output), y)
        found = self._users_loss(output if self.loss_gets_all else first, self.for_users_loss(first, y))
        if not isinstance(found, Tensor) or found.shape[:1] not in ((), (len(y),)):
            raise ConfigError(f"{self.loss_setting}: must return a tensor: a loss for each sample, or their mean")
        return found.reshape(len(y), -1).mean(1) if found.dim() else found.expand(len(y))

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
