"""ImageNet networks down to a stride of 16, with the parameter names under which their weights are published."""

from collections import OrderedDict

from torch import Tensor, nn

from simulator.models.resnet import convolution

# The blocks of each stage.
RESNETS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
# Each stage's width, as a multiple of the first, and its convolutions.
VGG16 = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))


def vgg16(width: int) -> tuple[nn.Module, int]:
    """The network up to conv5_3, and its channels."""
    channels, layers = 3, list[nn.Module]()
    for factor, count in VGG16:
        for _ in range(count):
            layer = nn.Conv2d(channels, factor * width, 3, padding=1)
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            layers += [layer, nn.ReLU()]
            channels = factor * width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(OrderedDict(features=nn.Sequential(*layers[:-1]))), channels


def resnet(name: str, width: int, max_pool: bool) -> tuple[nn.Module, int]:
    """To stop at a stride of 16, it leaves out either the stem's max-pool or the last stage."""
    layers = OrderedDict(conv1=convolution(3, width, 7, 2), bn1=nn.BatchNorm2d(width), relu=nn.ReLU())
    if max_pool:
        layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    channels = width
    for stage, count in enumerate(RESNETS[name][: 4 - max_pool]):
        outputs = width * 2**stage
        layers[f"layer{stage + 1}"] = nn.Sequential(
            *(_Block(outputs if k else channels, outputs) for k in range(count))
        )
        channels = outputs
    return nn.Sequential(layers), channels


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, outputs // inputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3, 1), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.extend([convolution(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()
