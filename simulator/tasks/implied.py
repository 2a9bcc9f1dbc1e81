"""What `task=auto` means: first by the data, and then by the model's output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulator.data.federated import FederatedData
from simulator.errors import require
from simulator.tasks.classification import Binary, Classification, MultiLabel
from simulator.tasks.custom import BARE, CustomTask
from simulator.tasks.dpo import Dpo
from simulator.tasks.next_token import NextToken, Tagging
from simulator.tasks.regression import Regression
from simulator.tasks.segmentation import Segmentation
from simulator.tasks.task import TaskChoice

TRIED = 256


class OtherTask(Exception):
    """The model shows that `task=auto` means another task than the data alone implied."""

    def __init__(self, task: TaskChoice, reason: str) -> None:
        super().__init__(f"the task is {task.name}, since {reason}")
        self.task = task


def implied_task(task: TaskChoice, name: str) -> TaskChoice:
    """The task `name` with the settings of `task`, if that is `auto`."""
    if task.name != "auto":
        return task
    assert isinstance(task, Classification)
    if name == "classification":
        return replace(task, name=name, is_implied=True)
    if name == "binary":
        return Binary(task.loss, task.class_weights, name=name)
    require(task.class_weights == "none", "task.class_weights", task.class_weights, f"none for {name}")
    if name == "custom":
        return _bare_custom(task.loss)
    if name == "dpo":
        require(task.loss is None, "task.loss", task.loss, "null for dpo")
        return Dpo(0.1, name=name)
    if name == "segmentation":
        return Segmentation(task.loss, "auto", name=name)
    kinds = {"regression": Regression, "multi_label": MultiLabel, "next_token": NextToken, "tagging": Tagging}
    return kinds[name](task.loss, name=name, is_implied=True) if name in kinds else task


def check_implied(task: TaskChoice, data: FederatedData, output: Any, metrics: Sequence[str]) -> None:
    """Raise OtherTask if a model with this output for a batch is for another task. `metrics` are the extra ones."""
    if not task.is_implied or not isinstance(output, Tensor) or not output.dim():
        return
    if isinstance(task, Classification) and len(data.labels) == 2 and output.shape[1:] in ((), (1,)):
        binary = implied_task(replace(task, name="auto"), "binary")
        raise OtherTask(binary, "there are two classes and the model has one output")
    if isinstance(task, Regression) and task.loss and any("." in name for name in metrics):
        assert isinstance(data.target, np.ndarray)
        if output[0].numel() != data.outputs or _has_spare_output(task.fitted(data), data.target[data.rows[:TRIED]]):
            reason = "the loss and the metrics are your own, and the outputs don't stand for the targets"
            raise OtherTask(_bare_custom(task.loss), reason)


def _bare_custom(loss: str | None) -> TaskChoice:
    return CustomTask(loss=loss, _target_=BARE, arguments={}, name="custom")


def _has_spare_output(task: TaskChoice, y: np.ndarray) -> bool:
    """Whether the user's loss passes over some of the outputs, and uses others."""
    output = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    try:
        used = torch.autograd.grad(task.losses(output, torch.from_numpy(y)).sum(), output)[0].any(0)
    except Exception:  # The loss is tried in earnest later.
        return False
    return bool(used.any() and not used.all())
