"""The small convolutional networks of papers."""

import itertools
import math
from typing import Annotated

from torch import nn

from simulator.choices import Count, Range, option
from simulator.errors import ConfigError, require
from simulator.models.architecture import Architecture, WithChannels
from simulator.models.networks.dense import classifier


@option("model=lenet5")
class LeNet5(Architecture):
    """LeCun et al. (1998): 6 and 16 channels, then 400-120-84 on images of 28 or 32 pixels."""

    padded: bool = True
    """Whether smaller images are padded, so that 28 pixels count as 32."""
    projection: Count | None = None

    stem = "body.3"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        image = self.image_shape(shape)
        side = min(image[1:])
        require(self.padded or side >= 16, "model.padded", self.padded, "true for images of under 16 pixels")
        paddings = (0 if side >= 32 or not self.padded else 2, 0 if side >= 16 else 2)
        return _network(image, (6, 16), paddings, [120, 84], classes, projection=self.projection)


@option("model=cnn")
class Cnn(Architecture):
    """McMahan et al. (arXiv 1602.05629): 32 and 64 channels, then 512 units; 1,663,370 parameters on MNIST."""

    projection: Count | None = None

    stem = "body.3"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return _network(self.image_shape(shape), (32, 64), (2, 2), [512], classes, projection=self.projection)


@option("model=fedpac_cnn")
class FedPacCnn(Architecture):
    """Xu et al. (arXiv 2306.11867): 16 and 32 channels, then 128 units, with LeakyReLU; 117,066 parameters on MNIST."""

    stem = "body.3"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        image = self.image_shape(shape)
        return _network(image, (16, 32), (0, 1) if min(image[1:]) >= 16 else (2, 2), [128], classes, nn.LeakyReLU)


@option("model=pfllib_cnn")
class PflLibCnn(Architecture):
    """Zhang et al. (arXiv 2312.04992): McMahan's network without padding; 582,026 parameters on MNIST."""

    stem = "body.3"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        image = self.image_shape(shape)
        return _network(image, (32, 64), (0, 0) if min(image[1:]) >= 16 else (2, 2), [512], classes)


@option("model=emnist_cnn")
class EmnistCnn(Architecture):
    """Reddi et al. (arXiv 2003.00295): 3x3 to 32 and 64 channels, then 128 units; 1,206,590 parameters on EMNIST."""

    stem = "body.5"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        channels, height, width = _at_least(self, shape, 6)
        layers = [WithChannels(), nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), *self._pooling()]
        return classifier(layers, [64 * ((height - 4) // 2) * ((width - 4) // 2), 128], classes, dropout=0.5)

    def _pooling(self) -> list[nn.Module]:
        return [nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]


@option("model=bucketing_cnn")
class BucketingCnn(EmnistCnn):
    """Karimireddy et al. (arXiv 2006.09365): that one without its second ReLU, and with dropout of whole channels."""

    stem = "body.4"

    def _pooling(self) -> list[nn.Module]:
        return [nn.MaxPool2d(2), nn.Dropout2d(0.25)]


@option("model=tanh_cnn")
class TanhCnn(Architecture):
    """Tramèr and Boneh's for DP-SGD (arXiv 2011.11660): 16 and 32 channels, then 32 units; 26,010 parameters."""

    stem = "body.3"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        channels, *sides = _at_least(self, shape, 8)
        padding = 2 if min(sides) >= 16 else 6
        layers = [WithChannels(), nn.Conv2d(channels, 16, 8, 2, padding), nn.Tanh(), nn.MaxPool2d(2, 1)]
        layers += [nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)]
        features = 32 * math.prod((side + 2 * padding - 16) // 4 for side in sides)
        return classifier(layers, [features, 32], classes, activation=nn.Tanh)


@option("model=heterofl_cnn")
class HeteroFlCnn(Architecture):
    """Diao et al. (arXiv 2010.01264): four 3x3 convolutions with BatchNorm, each twice as wide as the one before."""

    width: Annotated[int, Range(1, 10**8)]

    stem = "body.4"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        widths = [_at_least(self, shape, 8)[0], *(self.width * 2**level for level in range(4))]
        layers: list[nn.Module] = [WithChannels()]
        for inputs, outputs in itertools.pairwise(widths):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        layers[-1] = nn.AdaptiveAvgPool2d(1)
        return classifier(layers, [widths[-1]], classes)


def _at_least(model: Architecture, shape: tuple[int, ...], side: int) -> tuple[int, int, int]:
    """An image's channels, height and width."""
    channels, height, width = model.image_shape(shape)
    if min(height, width) < side:
        raise ConfigError(
            f"model={model.name} needs images of at least {side}x{side}, not {height}x{width}; try model=mlp"
        )
    return channels, height, width


def _network(
    image: tuple[int, int, int],
    widths: tuple[int, int],
    paddings: tuple[int, int],
    dense: list[int],
    classes: int,
    activation: type[nn.Module] = nn.ReLU,
    projection: int | None = None,
) -> nn.Module:
    """Each convolution is 5x5, and has an activation and a pooling of its own."""
    channels, height, width = image
    if min(height, width) < 4:
        raise ConfigError(f"model: images of {height}x{width} pixels are too small to pool twice; try model=mlp")
    layers: list[nn.Module] = [WithChannels()]
    for outputs, padding in zip(widths, paddings, strict=True):
        layers += [nn.Conv2d(channels, outputs, 5, padding=padding), activation(), nn.MaxPool2d(2)]
        channels, height, width = outputs, (height + 2 * padding - 4) // 2, (width + 2 * padding - 4) // 2
    return classifier(
        layers, [channels * height * width, *dense], classes, activation=activation, projection=projection
    )
