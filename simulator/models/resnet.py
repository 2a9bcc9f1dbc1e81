"""Residual networks for small images (He et al., arXiv 1512.03385): a 3x3 stem and no max-pool.

Shortcuts that change shape are 1x1 convolutions, the paper's option B.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from simulator.errors import require
from simulator.models.architecture import Architecture, WithChannels
from simulator.models.dense import classifier

# The width of each stage, and the blocks in a stage.
STAGES = {"resnet18": ((64, 128, 256, 512), 2), "resnet20": ((16, 32, 64), 3), "resnet56": ((16, 32, 64), 9)}


@dataclass(frozen=True)
class ResNet(Architecture):
    norm: Literal["batch", "group"]
    groups: int

    def __post_init__(self) -> None:
        narrowest = STAGES[self.name][0][0]
        require(
            self.groups >= 1 and narrowest % self.groups == 0, "model.groups", self.groups, f"a divisor of {narrowest}"
        )

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        widths, blocks = STAGES[self.name]
        channels = widths[0]
        layers = [WithChannels(), self._convolution(self.image_shape(shape)[0], channels, 3, 1), nn.ReLU()]
        for width in widths:
            for _ in range(blocks):
                layers.append(_Block(channels, width, self._convolution))
                channels = width
        return classifier([*layers, nn.AdaptiveAvgPool2d(1)], [channels], classes)

    def _convolution(self, inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
        norm = nn.BatchNorm2d(outputs) if self.norm == "batch" else nn.GroupNorm(self.groups, outputs)
        return nn.Sequential(convolution, norm)


class _Block(nn.Module):
    """Two convolutions and a shortcut. A block that widens also halves the image."""

    def __init__(self, inputs: int, outputs: int, convolution: Callable[[int, int, int, int], nn.Module]) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, 3, 1 if inputs == outputs else 2)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if inputs == outputs else convolution(inputs, outputs, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()
