"""Augmenting images as batched tensors. All draws are made on the host, from a key for each sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulator.data import channels
from simulator.data.augment.images import grey, jittered, resampled
from simulator.errors import ConfigError, require
from simulator.randomness import uniform

Step = Literal["resized_crop", "scale", "crop", "flip", "jitter", "grey", "blur", "erase", "mixup"]
Steps = tuple[Step, ...] | Step | Literal["none"]

# Random erasing (Zhong et al., arXiv 1708.04896): its chance, and the range of a box's area and aspect ratio.
ERASING, AREAS, ASPECTS = 0.5, (0.02, 1 / 3), (0.3, 1 / 0.3)
CROP_ASPECTS, CROP_TRIES = (3 / 4, 4 / 3), 10
WIDEST_PADDING = 4
"""In an image's longer sides. Beyond it, nearly every crop is blank."""
# The chances of these steps; how far brightness, contrast, saturation and hue may move; the blur's standard deviations.
JITTERING, GREYING, BLURRING = 0.8, 0.2, 0.5
JITTERS, SIGMAS = (0.4, 0.4, 0.2, 0.1), (0.1, 2.0)


def listed(steps: Steps) -> tuple[Step, ...]:
    return steps if isinstance(steps, tuple) else () if steps == "none" else (steps,)


@dataclass(frozen=True)
class Augmentation:
    names: tuple[str, ...] = ()
    padding: int = 0
    mixup_alpha: float = 1.0
    least_area: float = 1.0
    black: Any = 0.0
    span: Any = 1.0
    """A pixel goes from `black` to `black + span`. Once it is scaled, these are tensors by channel."""
    channels_last: bool = False
    """Whether images come, and must leave, as [N, H, W, C]."""
    ignore_label: int | None = None
    """Given if the targets are masks [N, H, W], which move with the pixels. What a crop uncovers gets this label."""

    @property
    def moves_pixels(self) -> bool:
        return any(step.move for step in self._steps)

    @property
    def draws_for_images(self) -> bool:
        return bool(self._steps)

    @property
    def _steps(self) -> list["_Step"]:
        return [step for name, step in STEPS.items() if name in self.names]

    def fitted(self, x: Any, key: str) -> "Augmentation":
        """For these samples [N, ...], or a ConfigError about the setting `key`."""
        if "scale" in self.names:
            raise ConfigError(f"{key}: scale is for text detection; use resized_crop")
        if (steps := [name for name in self.names if name != "mixup"]) and x.ndim not in (3, 4):
            raise ConfigError(f"{key}: {', '.join(steps)} need images, but a sample has shape {x.shape[1:]}")
        fitted = replace(self, channels_last=channels.are_last(x))
        if "crop" in self.names:
            most = WIDEST_PADDING * max(fitted.sides(x.shape))
            require(self.padding <= most, "data.crop_padding", self.padding, f"at most {most} for images of this size")
        if not {"jitter", "grey"} & set(self.names):
            return fitted
        if x.ndim == 4 and x.shape[3 if fitted.channels_last else 1] not in (1, 3):
            raise ConfigError(f"{key}: jitter and grey need 1 channel or 3, but a sample has shape {x.shape[1:]}")
        if x.dtype == np.uint8:
            return replace(fitted, span=255.0)
        seen = np.asarray(x if isinstance(x, np.ndarray) else x[:: len(x) // 256 + 1])
        low, high = float(seen.min()), float(seen.max())
        return replace(fitted, black=low, span=high - low or 1.0)

    def sides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The height and the width of samples or batches of this shape."""
        return shape[-3:-1] if self.channels_last else shape[-2:]

    def scaled(self, shift: Tensor, factor: Tensor) -> "Augmentation":
        """For images that come as (x - shift) * factor."""
        if self.channels_last and shift.ndim:
            shift, factor = shift.movedim(-1, 0), factor.movedim(-1, 0)
        return replace(self, black=(self.black - shift) * factor, span=self.span * factor)

    def draw(self, keys: np.ndarray, height: int, width: int) -> np.ndarray:
        """For each key, the numbers [..., D] of all steps in turn."""
        columns = [np.zeros((*keys.shape, 0))]
        for step in self._steps:
            uniforms = np.moveaxis(uniform(keys[..., None], np.array(step.uniforms)), -1, 0)
            columns.append(np.stack(step.draw(self, uniforms, height, width), -1))
        return np.concatenate(columns, -1, dtype=np.float32)

    def apply(self, images: Tensor, y: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Images [N, C, H, W], their targets, and their draws [N, D]. What a crop or an erasure uncovers is zero."""
        columns = iter(draws[:, :, None, None, None].unbind(1))
        if self.channels_last:
            images = images.movedim(3, 1).contiguous()
        for step in self._steps:
            own = [next(columns) for _ in range(step.columns)]
            images = step.apply(self, images, *own)
            if step.move and (ignored := self.ignore_label) is not None:
                y = (step.move(self, y.unsqueeze(1).int() - ignored, *own).squeeze(1) + ignored).to(y.dtype)
        return images.movedim(1, 3).contiguous() if self.channels_last else images, y

    def coefficients(self, keys: np.ndarray) -> np.ndarray:
        """Mixup's share for a sample itself (Zhang et al., arXiv 1710.09412), from Beta(alpha, alpha)."""
        from scipy.special import betaincinv

        return betaincinv(self.mixup_alpha, self.mixup_alpha, uniform(keys)).astype(np.float32)


class _Step(NamedTuple):
    uniforms: range
    """Which of a key's random numbers are its own."""
    draw: Callable[[Augmentation, np.ndarray, int, int], list[np.ndarray]]
    columns: int
    apply: Callable[..., Tensor]
    move: Callable[..., Tensor] | None = None
    """If it moves pixels: the same for masks [N, 1, H, W], where it may fill in 0."""


def _sides(area: np.ndarray, u: np.ndarray, aspects: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    aspect = aspects[0] * (aspects[1] / aspects[0]) ** u
    return np.sqrt(area * aspect).round(), np.sqrt(area / aspect).round()


def _placed(u: np.ndarray, rows: np.ndarray, columns: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    top, left = np.floor(u[0] * (height - rows + 1)), np.floor(u[1] * (width - columns + 1))
    return [top, top + rows, left, left + columns]


def _draw_window(settings: Augmentation, u: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    """The first of several tries that fits, or else the whole image."""
    area = (settings.least_area + u[2 : 2 + CROP_TRIES] * (1 - settings.least_area)) * height * width
    rows, columns = _sides(area, u[2 + CROP_TRIES :], CROP_ASPECTS)
    fits = list((rows >= 1) & (rows <= height) & (columns >= 1) & (columns <= width))
    return _placed(u, np.select(fits, list(rows), height), np.select(fits, list(columns), width), height, width)


def _resized_crop(_: Augmentation, images: Tensor, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = (
        torch.cat([start, end, torch.full_like(end, size)], 1).flatten(1)
        for start, end, size in ((top, bottom, images.shape[2]), (left, right, images.shape[3]))
    )
    return resampled(images, rows, columns)


def _grid(images: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(size, device=images.device) for size in images.shape[2:])
    return rows[:, None], columns


def _resized_mask(_: Augmentation, masks: Tensor, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Each pixel takes the label under its centre."""
    for axis, places, start, end in zip((2, 3), _grid(masks), (top, left), (bottom, right), strict=True):
        nearest = start.long() + (2 * places + 1) * (end - start).long() // (2 * masks.shape[axis])
        masks = masks.gather(axis, nearest.expand(masks.shape))
    return masks


def _flip(_: Augmentation, images: Tensor, is_on: Tensor) -> Tensor:
    return images.flip(3).where(is_on > 0, images)


def _crop(settings: Augmentation, images: Tensor, top: Tensor, left: Tensor) -> Tensor:
    padded, (rows, columns) = F.pad(images, [settings.padding] * 4), _grid(images)
    places = ((top.long() + rows) * padded.shape[3] + left.long() + columns).view(len(images), 1, -1)
    return padded.flatten(2).gather(2, places.expand(-1, images.shape[1], -1)).view(images.shape)


def _draw_jitter(_: Augmentation, u: np.ndarray, *size: int) -> list[np.ndarray]:
    *factors, hue = ((2 * each - 1) * most * (u[0] < JITTERING) for each, most in zip(u[1:], JITTERS, strict=True))
    return [*(1 + factor for factor in factors), hue]


def _in_colours(change: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def step(settings: Augmentation, images: Tensor, *draws: Tensor) -> Tensor:
        return change((images - settings.black) / settings.span, *draws) * settings.span + settings.black

    return step


def _draw_blur(_: Augmentation, u: np.ndarray, *size: int) -> list[np.ndarray]:
    """The weight of each of a pixel's two neighbours along an axis."""
    weight = np.exp(-0.5 / (SIGMAS[0] + u[1] * (SIGMAS[1] - SIGMAS[0])) ** 2) * (u[0] < BLURRING)
    return [weight / (1 + 2 * weight) * (weight > 1e-7)]


def _blur(_: Augmentation, images: Tensor, weight: Tensor) -> Tensor:
    for axis in (2, 3):
        if (size := images.shape[axis]) > 1:
            mirrored = torch.cat([images.narrow(axis, 1, 1), images, images.narrow(axis, size - 2, 1)], axis)
            images = images.lerp((mirrored.narrow(axis, 0, size) + mirrored.narrow(axis, 2, size)) / 2, 2 * weight)
    return images


def _draw_erasure(_: Augmentation, u: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    area = (AREAS[0] + u[1] * (AREAS[1] - AREAS[0])) * height * width * (u[0] < ERASING)
    rows, columns = _sides(area, u[2], ASPECTS)
    return _placed(u[3:], rows.clip(0, height), columns.clip(0, width), height, width)


def _erase(_: Augmentation, images: Tensor, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = _grid(images)
    return images.masked_fill(((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right)), 0)


# In the order in which they apply.
STEPS = {
    "resized_crop": _Step(range(16, 18 + 2 * CROP_TRIES), _draw_window, 4, _resized_crop, _resized_mask),
    "crop": _Step(range(2), lambda settings, u, *_: list(np.floor(u * (2 * settings.padding + 1))), 2, _crop, _crop),
    "flip": _Step(range(2, 3), lambda _, u, *size: [u[0] < 0.5], 1, _flip, _flip),
    "jitter": _Step(range(8, 13), _draw_jitter, 4, _in_colours(jittered)),
    "grey": _Step(
        range(13, 14), lambda _, u, *size: [u[0] < GREYING], 1, _in_colours(lambda x, on: x.lerp(grey(x), on))
    ),
    "blur": _Step(range(14, 16), _draw_blur, 1, _blur),
    "erase": _Step(range(3, 8), _draw_erasure, 4, _erase),
}
