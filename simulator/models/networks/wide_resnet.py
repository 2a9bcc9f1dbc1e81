"""Wide residual networks (Zagoruyko and Komodakis, arXiv 1605.07146)."""

import math
from dataclasses import replace

from torch import Tensor, nn

from simulator.choices import Count, Fraction, option
from simulator.errors import require
from simulator.models.architecture import Architecture
from simulator.models.networks.dense import classifier
from simulator.models.networks.resnet import convolution, stem

STEM = 16


@option("model=wide_resnet")
class WideResNet(Architecture):
    depth: int
    factor: Count
    dropout: Fraction

    stem = "body.2"

    def __post_init__(self) -> None:
        require(self.depth >= 10 and self.depth % 6 == 4, "model.depth", self.depth, "10, 16, 22, 28 or another 6n + 4")

    def divided(self, split: int) -> Architecture:
        return replace(self, factor=max(int(self.factor / math.sqrt(split) + 0.4), 1), dropout=self.dropout / split)

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        channels, layers = STEM, stem(self.image_shape(shape)[0], STEM)
        for stage in range(3):
            for block in range((self.depth - 4) // 6):
                width, stride = STEM * self.factor * 2**stage, 2 if stage and not block else 1
                layers.append(_Block(channels, width, stride, self.dropout, activated=not stage and not block))
                channels = width
        return classifier([*layers, _activation(channels), nn.AdaptiveAvgPool2d(1)], [channels], classes)


def _activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


class _Block(nn.Module):
    """Each convolution comes after its BatchNorm and ReLU. The first block has had those from the stem."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float, activated: bool) -> None:
        super().__init__()
        self.activation = nn.Identity() if activated else _activation(inputs)
        self.residual = nn.Sequential(
            convolution(inputs, outputs, 3, stride),
            _activation(outputs),
            nn.Dropout(dropout) if dropout else nn.Identity(),
            convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = None if inputs == outputs else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        return self.residual(activated) + (x if self.shortcut is None else self.shortcut(activated))
