"""What the engine needs of a task, and what those share in which a sample has a target."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import Choice, locate
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors, count_of
from simulator.errors import ConfigError
from simulator.models.architecture import Architecture
from simulator.models.outputs import Output, first_of

Measure = Callable[[nn.Module, Tensor, Tensor], dict[str, Tensor]]
"""Something about a chunk of samples, given the module and their features and targets."""

Survey = Callable[[Measure, int], dict[str, Tensor]]
"""The global model's measure of each of at most so many training samples."""

OUTPUT, SUM = "output", "sum of "
# torch's losses that take logits or their log_softmax, and would be wrong on probabilities.
ON_LOGITS = nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss
ON_LOGITS_FUNCTIONS = F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits


def lower_is_better(metric: str) -> bool:
    errors = "loss", "rmse", "mse", "mae", "error", "perplexity"
    return metric.endswith((*errors, "dissimilarity", "disagreement", "attack_success", "epsilon", "_std"))


def described(output: Any) -> str:
    return f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"


@dataclass(frozen=True)
class TaskChoice(Choice, ABC):
    """Written for one client's batch of B samples; the stacked trainer maps it over a pack."""

    is_implied: bool = field(default=False, kw_only=True, compare=False, metadata={"derived": True})
    """Whether `task=auto` has taken it for the data, so that the model's output may still change that."""
    output: Output = field(default=Output(), kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """What the module returns."""
    advice: str = field(default="", kw_only=True, compare=False, repr=False, metadata={"derived": True})
    """How a message about divergence goes on, after it has named the learning rate and clipping."""

    takes: ClassVar[str]
    """What its data must be for."""
    headline: ClassVar[str] = "accuracy"
    """The score that is also reported client by client."""
    views: ClassVar[int] = 0
    """If not 0, the module is trained on this many augmentations of each sample [B, V, ...]."""
    large_samples: ClassVar[bool] = False
    """Whether one sample alone gives BatchNorm its statistics."""
    pooled: ClassVar[tuple[str, ...]] = ()
    """Scores of `eval.metrics` that it always has."""
    has_reference: ClassVar[bool] = False
    """Whether its loss compares with the run's first model."""
    has_dropout: ClassVar[bool] = True
    mixes_samples: ClassVar[bool] = False
    """Whether a sample's loss may depend on its batch in scoring too. Then no batch holds two clients' samples."""

    @property
    def smooths_labels(self) -> bool:
        return False

    @property
    def has_users_loss(self) -> bool:
        return False

    @property
    def users_object(self) -> object:
        """The user's task or loss, if there is one."""
        return None

    @property
    def has_metrics(self) -> bool:
        """Whether `metrics` has anything to say."""
        return False

    def architecture(self, chosen: Architecture) -> Architecture:
        """What is trained, given the config's `model`."""
        return chosen

    def fitted_data(self, data: FederatedData) -> FederatedData:
        """The data as it trains on them, or a ConfigError."""
        return data

    def fitted(self, data: FederatedData) -> "TaskChoice":
        """The task with whatever it must look up in the data."""
        return self

    def move_to(self, device: torch.device) -> None:
        """Put any tensors that it holds on a rank's device."""

    def advice_for(self, data: FederatedData) -> str:
        is_standardised = bool(data.tree_scaling or data.client_scaling) or (
            data.scaling is not None and data.scaling.shift.ndim > 0
        )
        return "" if is_standardised or data.keep_integers else ", or data.normalize=true"

    def logits(self, output: Any) -> Tensor:
        """The tensor to score, of what the module has returned. A pass without gradients is one in evaluation mode."""
        found: Tensor = self.output.logits(output, torch.is_grad_enabled()) if self.output.is_whole else output
        return found

    def abridged(self, x: Tensor) -> Tensor:
        """A part of each sample that is enough to try a model on."""
        return x

    @abstractmethod
    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        """Refuse a model whose output for the batch `x` doesn't fit."""

    @abstractmethod
    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Each sample's loss [B], of what the module has returned."""

    def sample_weights(self, y: Tensors) -> Tensor | None:
        """How much each sample's loss counts in a mean [B], if they don't count alike."""
        return None

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Numbers for each sample [B], whose means go to `summary`; and perhaps its prediction, as OUTPUT.

        A name that begins with SUM stands for a sum over the whole batch, and those go to `of_sums`.
        """
        return {"loss": self.losses(output, y)}

    def scorer(self, survey: Survey) -> tuple[Measure, dict[str, float]]:
        """How to score held-out samples now, and any metrics that come of preparing that."""
        return lambda module, x, y: self.scores(self.logits(module(x)), y), {}

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The reported scores of some sets of samples, such as the clients'."""
        return means

    def metrics(self, outputs: np.ndarray, y: np.ndarray) -> dict[str, float | None]:
        """Scores of a whole split's outputs and targets."""
        return {}

    def of_sums(self, sums: dict[str, np.ndarray]) -> dict[str, float | None]:
        return {}


@dataclass(frozen=True)
class Supervised(TaskChoice):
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
        if not isinstance(found, Tensor) or found.shape[:1] not in ((), (count_of(y),)):
            raise ConfigError(f"{self.loss_setting}: must return a tensor: a loss for each sample, or their mean")
        return self.mean_of_each(found, y) if found.dim() > 1 else found.expand(count_of(y))

    def mean_of_each(self, losses: Tensor, y: Tensors) -> Tensor:
        """Each sample's loss [B], of several [B, ...]."""
        return losses.flatten(1).mean(1)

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
