"""A class for each pixel: cross-entropy, Dice and IoU.

In training each picture weighs alike, with the mean over its pixels that count. Scores pool all such pixels.
"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from simulator.choices import derived, option
from simulator.data.federated import FederatedData
from simulator.data.masks import IGNORED, OUTSIDE
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError, require
from simulator.models.outputs import widened
from simulator.tasks.task import OUTPUT, Supervised, TaskChoice, described


@option("task=segmentation")
class Segmentation(Supervised):
    ignore_label: int | Literal["auto", "none"]
    shape: tuple[int, ...] = derived()
    """Of a mask."""

    takes, headline, needs_logits, class_axis = "segmentation", "dice", True, 1

    def __post_init__(self) -> None:
        require(abs(self._ignored) < 2**30, "task.ignore_label", self.ignore_label, "within 2^30 of 0")

    @property
    def _ignored(self) -> int:
        label = self.ignore_label
        return IGNORED if label == "auto" else OUTSIDE if label == "none" else label

    @property
    def smooths_labels(self) -> bool:
        return self.loss is None

    def fitted_data(self, data: FederatedData) -> FederatedData:
        assert data.target is not None
        augmentation, shape = data.augmentation, data.target.shape[1:]
        if augmentation.moves_pixels and shape != (sides := augmentation.sides(data.x.shape)):
            raise ConfigError(f"data.augment: can't move masks of shape {shape} with pictures of {sides} pixels")
        return replace(data, augmentation=replace(augmentation, ignore_label=self._ignored))

    def fitted(self, data: FederatedData) -> TaskChoice:
        assert data.target is not None
        return replace(self, shape=data.target.shape[1:])

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        fits = isinstance(output, Tensor) and (len(output), *output.shape[2:]) == (len(y), *self.shape)
        if not fits or (output.shape[1] < outputs and outputs > 2):
            raise ConfigError(
                f"model: returns {described(output)} for {len(y)} samples, and task=segmentation needs "
                f"{(len(y), outputs, *self.shape)}, a logit for each class and pixel. Try model=unet, or task=custom"
            )

    def for_users_loss(self, output: Tensor, y: Tensor) -> Tensor:
        return y.long()

    def _by_pixel(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [B, C, P], classes [B, P], and which pixels count. A lone logit is that of class 1 against 0."""
        logits, labels = widened(output).flatten(2), y.flatten(1).long()
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        counted = labels != self._ignored
        return logits, labels * counted, counted

    def usual_losses(self, output: Tensor, y: Tensor, label_smoothing: float) -> Tensor:
        logits, labels, counted = self._by_pixel(output, y)
        return (_entropies(logits, labels, label_smoothing) * counted).sum(1) / counted.sum(1).clamp(min=1)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        logits, labels, counted = self._by_pixel(output, y)
        predicted, zeros = logits.argmax(1), torch.zeros_like(logits[:, :, 0], dtype=torch.long)
        right = zeros.scatter_add(1, labels, (counted & (predicted == labels)).long())
        both = zeros.scatter_add(1, labels, counted.long()).scatter_add(1, predicted, counted.long())
        found = {"loss": (_entropies(logits, labels, 0) * counted).sum(1), OUTPUT: output}
        for name, counts in (("right", right), ("both", both)):
            found |= {f"{name} {number}": own for number, own in enumerate(counts.unbind(1))}
        return found

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`both` counts a class's pixels in the masks and in the predictions."""
        right, both = (np.stack([v for key, v in means.items() if key.startswith(name)]) for name in ("right", "both"))
        present, pixels = both > 0, both.sum(0) / 2
        dice, iou = _share(2 * right, both, 0), _share(right, both - right, 0)
        return {
            "dice": _share(dice.sum(0), present.sum(0), 1),
            "foreground_dice": _share(dice[1:].sum(0), present[1:].sum(0), 1),
            "iou": _share(iou.sum(0), present.sum(0), 1),
            "accuracy": _share(right.sum(0), pixels, 1),
            "loss": _share(means["loss"], pixels, 0),
        }


def _entropies(logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    logs = logits.log_softmax(1)
    losses = -logs.gather(1, labels.unsqueeze(1)).squeeze(1)
    return losses.lerp(-logs.mean(1), label_smoothing) if label_smoothing else losses


def _share(part: np.ndarray, whole: np.ndarray, of_nothing: float) -> np.ndarray:
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), of_nothing)
