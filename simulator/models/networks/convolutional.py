"""Small networks of two convolutions, 2x2 max-pooling and then dense layers."""

from torch import nn

from simulator.choices import Count, option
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
        channels, height, width = self.image_shape(shape)
        if min(height, width) < 6:
            raise ConfigError(f"model={self.name} needs images of at least 6x6, not {height}x{width}; try model=mlp")
        layers = [WithChannels(), nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.25)]
        return classifier(layers, [64 * ((height - 4) // 2) * ((width - 4) // 2), 128], classes, dropout=0.5)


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
