"""The user's own task: the public class, and the choice `task=custom` that trains with it."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator.choices import Custom, derived, option
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors, count_of
from simulator.errors import ConfigError, require
from simulator.models.outputs import first_of
from simulator.tasks.task import OUTPUT, SUM, Measure, Supervised, Survey, TaskChoice, described

BARE = "simulator.Task"


class Task:
    """A loss and metrics of your own. Both get the model's output and the targets as they are."""

    outputs: int | None = None
    """How many outputs a built-in model gets, if not one for each class or for each number of a target."""

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """For one client's batch, which is never padded: each sample's loss [B], or their mean."""
        raise NotImplementedError

    def sample_weights(self, y: Tensor) -> Tensor | None:
        """How much each sample's loss counts in a mean [B], such as its number of tokens. None if they count alike."""
        return None

    def metrics(self, outputs: np.ndarray, y: np.ndarray) -> Mapping[str, float | None]:
        """Scores by name, of all the outputs and targets of a split or a client. None or NaN where not defined."""
        return {}

    def batch_sums(self, output: Tensor, y: Tensor) -> Mapping[str, Tensor]:
        """Tensors to add up over the batches of a split or a client, so that no output need be kept."""
        return {}

    def metrics_of_sums(self, sums: dict[str, np.ndarray]) -> Mapping[str, float | None]:
        """Scores by name, of the totals of `batch_sums`."""
        return {}


@option("task=custom")
class CustomTask(Custom, Supervised):
    has_ragged_targets: bool = derived()

    takes, headline, mixes_samples = "custom", "loss", True

    @functools.cached_property
    def _users_task(self) -> Task:
        task, setting = self.instantiate("task"), f"task._target_={self._target_}"
        if not isinstance(task, Task):
            raise ConfigError(f"{setting}: gave a {type(task).__name__}, not a simulator.Task")
        has_loss = getattr(task.loss, "__func__", None) is not Task.loss
        if self.loss is None and not has_loss:
            fault = "task=custom: needs task._target_" if self._target_ == BARE else f"{setting}: needs a method loss"
            raise ConfigError(f"{fault}, or task.loss")
        require(self.loss is None or not has_loss, "task.loss", self.loss, "null with a Task that has its own loss")
        fits = task.outputs is None or (isinstance(task.outputs, int) and task.outputs >= 1)
        require(fits, f"{setting}: outputs", task.outputs, "None or at least 1")
        return copy.copy(task)

    @property
    def loss_setting(self) -> str:
        return super().loss_setting or f"task._target_={self._target_}"

    @property
    def users_object(self) -> object:
        return self._users_task

    @property
    def has_metrics(self) -> bool:
        return getattr(self._users_task.metrics, "__func__", None) is not Task.metrics

    def fitted_data(self, data: FederatedData) -> FederatedData:
        if data.augmentation.moves_pixels and data.target is not None and data.target.ndim > 2:
            raise ConfigError(
                f"data.augment: flips and crops would move the pictures and leave the targets, of shape "
                f"{data.target.shape[1:]}, as they are. For masks, use task=segmentation with task.loss"
            )
        return replace(data, outputs=self._users_task.outputs or data.outputs)

    def fitted(self, data: FederatedData) -> TaskChoice:
        return replace(self, has_ragged_targets=data.has_ragged_targets)

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        if isinstance(task := self._users_task, nn.Module):
            task.to(device)
        for key, value in vars(task).items():
            if isinstance(value, Tensor | nn.Module):
                vars(task)[key] = value.to(device)

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        if not isinstance(output, Tensor) or output.shape[:1] != (count_of(y),):
            raise ConfigError(
                f"model: returns {described(output)} for {count_of(y)} samples, not a tensor with a row each"
            )

    def sample_weights(self, y: Tensors) -> Tensor | None:
        found = self._users_task.sample_weights(y)
        if found is not None and (not isinstance(found, Tensor) or found.shape != (count_of(y),)):
            raise ConfigError(
                f"task._target_={self._target_}: sample_weights gives {described(found)}, not one for each sample"
            )
        return found

    def mean_of_each(self, losses: Tensor, y: Tensors) -> Tensor:
        if self.has_ragged_targets:
            raise ConfigError(
                f"{self.loss_setting}: gives {described(losses)}, whose mean would count the targets' padding. "
                "Return one loss for each sample, or their mean"
            )
        return super().mean_of_each(losses, y)

    @functools.cached_property
    def _users_loss(self) -> Any:
        return self._users_task.loss if self.loss is None else super()._users_loss

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        return self.by_users_loss(output, y)

    def scorer(self, survey: Survey) -> tuple[Measure, dict[str, float]]:
        return lambda module, x, y: self.scores(module(x), y), {}

    def scores(self, output: Any, y: Tensor) -> dict[str, Tensor]:
        losses, weights, sums = (
            self.losses(output, y),
            self.sample_weights(y),
            self._users_task.batch_sums(first_of(output), y),
        )
        if not isinstance(sums, Mapping):
            raise ConfigError(f"task._target_={self._target_}: batch_sums must return a dictionary of tensors by name")
        weights = torch.ones_like(losses) if weights is None else weights
        found = {"loss": losses * weights, "weight": weights, OUTPUT: first_of(output)}
        return found | {f"{SUM}{name}": torch.as_tensor(total) for name, total in sums.items()}

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"loss": means["loss"] / np.where(means["weight"] > 0, means["weight"], 1)}

    def metrics(self, outputs: np.ndarray, y: np.ndarray) -> dict[str, float | None]:
        return self._checked("metrics", self._users_task.metrics(outputs, y))

    def of_sums(self, sums: dict[str, np.ndarray]) -> dict[str, float | None]:
        return self._checked("metrics_of_sums", self._users_task.metrics_of_sums(sums))

    def _checked(self, method: str, found: Any) -> dict[str, float | None]:
        setting = f"task._target_={self._target_}"
        try:
            scores = {name: None if value is None else float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise ConfigError(f"{setting}: {method} must return a dictionary of numbers by name") from None
        if odd := [name for name in scores if not isinstance(name, str) or name in ("", "loss") or "/" in name]:
            raise ConfigError(f"{setting}: a metric is called {odd[0]!r}. A name is text without a slash, and not loss")
        return scores
