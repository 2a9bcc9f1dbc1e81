"""Residual networks for small images (He et al., arXiv 1512.03385): a 3x3 stem and no max-pool.

Shortcuts that change shape are 1x1 convolutions, the paper's option B.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from torch import Tensor, nn

from simulator.choices import Count, option
from simulator.errors import require
from simulator.models.architecture import Architecture, WithChannels
from simulator.models.networks.dense import classifier

# The stages, each twice as wide as the one before, and the blocks in a stage.
STAGES = {"resnet18": (4, 2), "resnet20": (3, 3), "resnet56": (3, 9), "resnet110": (3, 18)}

Norm = Callable[[int], nn.Module]


def check_norm(width: int, norm: str, groups: int) -> None:
    require(norm == "batch" or width % groups == 0, "model.groups", groups, f"a divisor of {width}")


def norm_of(norm: str, groups: int) -> Norm:
    return nn.BatchNorm2d if norm == "batch" else functools.partial(nn.GroupNorm, groups)


@option("model=resnet18,resnet20,resnet56,resnet110")
class ResNet(Architecture):
    width: Count
    norm: Literal["batch", "group"]
    groups: Count

    stem = "body.2"

    def __post_init__(self) -> None:
        check_norm(self.width, self.norm, self.groups)

    def divided(self, split: int) -> Architecture:
        width = math.ceil(self.width / math.sqrt(split))
        return replace(self, width=width, groups=math.gcd(self.groups, width))

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        stages, blocks = STAGES[self.name]
        norm = norm_of(self.norm, self.groups)
        channels, layers = self.width, stem(self.image_shape(shape)[0], self.width, norm)
        for width in (self.width * 2**stage for stage in range(stages)):
            for _ in range(blocks):
                layers.append(_Block(channels, width, norm))
                channels = width
        return classifier([*layers, nn.AdaptiveAvgPool2d(1)], [channels], classes)


@option("model=resnet8")
class ResNet8(Architecture):
    """FedGKT's client (arXiv 2007.14513): the stem and two bottlenecks."""

    stem = "body.2"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return bottlenecks(stem(self.image_shape(shape)[0], 16), 16, (16,), 2, classes)


def stem(inputs: int, outputs: int, norm: Norm = nn.BatchNorm2d) -> list[nn.Module]:
    return [WithChannels(), _normed(inputs, outputs, 3, 1, norm), nn.ReLU()]


def bottlenecks(first: list[nn.Module], channels: int, widths: tuple[int, ...], blocks: int, classes: int) -> nn.Module:
    """The `first` layers, and then a stage of bottlenecks for each width. Each later stage halves the image."""
    layers = list(first)
    for stage, width in enumerate(widths):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    return classifier([*layers, nn.AdaptiveAvgPool2d(1)], [channels], classes)


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _normed(inputs: int, outputs: int, size: int, stride: int, norm: Norm = nn.BatchNorm2d) -> nn.Module:
    return nn.Sequential(convolution(inputs, outputs, size, stride), norm(outputs))


class _Block(nn.Module):
    """Two convolutions and a shortcut. A block that widens also halves the image."""

    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        self.first = _normed(inputs, outputs, 3, 1 if inputs == outputs else 2, norm)
        self.second = _normed(outputs, outputs, 3, 1, norm)
        self.shortcut = nn.Identity() if inputs == outputs else _normed(inputs, outputs, 1, 2, norm)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _normed(inputs, width, 1, 1), _normed(width, width, 3, stride)
        self.third = _normed(width, 4 * width, 1, 1)
        self.shortcut = nn.Identity() if (inputs, stride) == (4 * width, 1) else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.third(self.second(self.first(x).relu()).relu()) + self.shortcut(x)).relu()
