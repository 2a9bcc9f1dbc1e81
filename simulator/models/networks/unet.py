"""A small U-Net (Ronneberger et al., arXiv 1505.04597), for pictures of any size.

Departures: convolutions are padded and normalised, and the way up repeats pixels rather than learning to.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulator.choices import Count, option
from simulator.errors import ConfigError, require
from simulator.models.architecture import Architecture, WithChannels
from simulator.models.networks.resnet import Norm, check_norm, norm_of


@option("model=unet")
class UNet(Architecture):
    width: Count
    depth: Count
    norm: Literal["batch", "group"]
    groups: Count

    def __post_init__(self) -> None:
        check_norm(self.width, self.norm, self.groups)

    def check_task(self, task: str) -> None:
        if task not in ("segmentation", "custom"):
            raise ConfigError(f"model=unet: is for segmentation, and this data is for {task}")

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        channels, *sides = self.image_shape(shape)
        most = min(sides).bit_length() - 1
        require(self.depth <= most, "model.depth", self.depth, f"at most {most} for pictures of this size")
        widths = [self.width * 2**level for level in range(self.depth + 1)]
        return _UNet(channels, widths, classes, norm_of(self.norm, self.groups))


class _UNet(nn.Module):
    def __init__(self, channels: int, widths: list[int], classes: int, norm: Norm) -> None:
        super().__init__()
        self.first = nn.Sequential(WithChannels(), _block(channels, widths[0], norm))
        self.down = nn.ModuleList(_block(width, 2 * width, norm) for width in widths[:-1])
        self.up = nn.ModuleList(_block(3 * width, width, norm) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.first(x), []
        for block in self.down:
            skipped.append(x)
            x = block(F.max_pool2d(x, 2))
        for block, fine in zip(self.up, reversed(skipped), strict=True):
            x = block(torch.cat([fine, F.interpolate(x, fine.shape[2:])], 1))
        return self.head(x)


def _block(inputs: int, width: int, norm: Norm) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), norm(width), nn.ReLU()]
    return nn.Sequential(*layers)
