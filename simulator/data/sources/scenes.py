"""Pictures with boxes around their words: how they are framed for a detector, and augmented with their boxes.

A picture is resized into the top left corner of a black canvas. Its target is [1 + G, 5]. Row 0 holds its width and
height on the canvas, its own width and height, and a key for the loss's random choices. Each other row is a box on the
canvas: left, top, right and bottom, half-open, and then TEXT, IGNORED or 0 for an unused row.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.data.augment.augmentation import Augmentation, listed
from simulator.data.augment.images import resampled
from simulator.data.files.pictures import converted
from simulator.data.reader import Reader
from simulator.errors import require
from simulator.randomness import uniform

if TYPE_CHECKING:
    from PIL.Image import Image

STRIDE = 16
TEXT, IGNORED = 1, -1
SCALES = (0.7, 1.5)
STEPS = ("scale", "flip", "jitter", "grey", "blur")


class Frame(NamedTuple):
    """Each is a width and a height."""

    own: tuple[int, int]
    size: tuple[int, int]
    canvas: tuple[int, int]

    def pixels(self, picture: "Image") -> np.ndarray:
        """The canvas [3, H, W]."""
        from PIL.Image import Resampling

        canvas = np.zeros((3, *self.canvas[::-1]), np.uint8)
        resized = np.asarray(converted(picture, "RGB").resize(self.size, Resampling.BILINEAR))
        canvas[:, : self.size[1], : self.size[0]] = resized.transpose(2, 0, 1)
        return canvas


def rounded_up(length: int) -> int:
    return -(-length // STRIDE) * STRIDE


def targets(frames: Sequence[Frame], boxes: Sequence[np.ndarray]) -> np.ndarray:
    """For each picture's boxes [G, 5] in its own pixels."""
    table = np.zeros((len(frames), 1 + max([1, *map(len, boxes)]), 5), np.float32)
    for target, frame, own in zip(table, frames, boxes, strict=True):
        target[0, :4] = *frame.size, *frame.own
        target[1 : 1 + len(own)] = own * [*np.tile(np.divide(frame.size, frame.own), 2), 1]
    return table


def in_own_pixels(boxes: np.ndarray, size: Any, own: Any) -> np.ndarray:
    """Boxes [G, 4] on the canvas as ICDAR's files have them: whole numbers, with right and bottom inside the box."""
    whole = np.rint(boxes * np.tile(np.divide(own, size, dtype=float), 2)).astype(np.int64)
    whole[:, 2:] = np.maximum(whole[:, 2:] - 1, whole[:, :2])
    return whole


@dataclass(frozen=True)
class SceneAugmentation(Augmentation):
    """`scale` and `flip` move a picture within its canvas, and its boxes with it."""

    @property
    def draws_for_images(self) -> bool:
        return True

    @property
    def _of_colours(self) -> Augmentation:
        return Augmentation(tuple(set(self.names) - {"scale", "flip"}), black=self.black, span=self.span)

    def fitted(self, x: Any, key: str) -> Augmentation:
        return replace(self, span=255.0)

    def draw(self, keys: np.ndarray, height: int, width: int) -> np.ndarray:
        key, scale, flip = np.moveaxis(uniform(keys[..., None], np.arange(3)), -1, 0)
        scale = SCALES[0] + scale * (SCALES[1] - SCALES[0]) if "scale" in self.names else np.ones_like(scale)
        own = np.stack([np.floor(key * 2**24), scale, (flip < 0.5) & ("flip" in self.names)], -1)
        return np.concatenate([own, self._of_colours.draw(keys, height, width)], -1, dtype=np.float32)

    def apply(self, images: Tensor, y: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        key, scale, flip = draws[:, :3, None].unbind(1)
        images, _ = self._of_colours.apply(images, y, draws[:, 3:])
        width, height, own_width, own_height, _ = y[:, 0, :, None].unbind(1)
        scale = scale.minimum(images.shape[3] / width).minimum(images.shape[2] / height)
        wide, high = ((side * scale).round().clamp(min=1) for side in (width, height))
        if self.names:
            rows = torch.cat([torch.zeros_like(height), height, high], 1)
            images = resampled(images, rows, torch.cat([flip * width, (1 - flip) * width, wide], 1))
        left, top, right, bottom, kind = y[:, 1:].unbind(2)
        left, right = (width - right).where(flip > 0, left), (width - left).where(flip > 0, right)
        across, down = wide / width, high / height
        boxes = torch.stack([left * across, top * down, right * across, bottom * down, kind], 2)
        return images, torch.cat([torch.stack([wide, high, own_width, own_height, key], 2), boxes], 1)


@dataclass(frozen=True)
class SceneReader(Reader):
    task = "text_detection"

    def __post_init__(self) -> None:
        require(not self.normalize, "data.normalize", "true", "false for text detection, whose models take 0 to 1")
        for step in listed(self.augment):
            require(step in STEPS, "data.augment", step, f"among {', '.join(STEPS)} for text detection")

    @property
    def augmentation(self) -> Augmentation:
        return SceneAugmentation(listed(self.augment))

    @abstractmethod
    def frame(self, width: int, height: int) -> Frame:
        """How a detector that has been trained on this data should see a picture."""
