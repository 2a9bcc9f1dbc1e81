"""The Connectionist Text Proposal Network: Tian et al., arXiv 1609.03605.

Its backbones are ImageNet networks down to a stride of 16, with the names under which their weights are published.
"""

from collections import OrderedDict
from typing import Literal

import torch
from torch import Tensor, nn

from simulator.choices import Count, option
from simulator.errors import ConfigError, require
from simulator.models.architecture import Architecture
from simulator.models.building import fill
from simulator.models.networks.resnet import convolution
from simulator.models.weight_files import published_weights

# The blocks of each stage.
RESNETS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
# Each stage's width, as a multiple of the first, and its convolutions.
VGG16 = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))
HEIGHTS = (11, 16, 23, 33, 48, 68, 97, 139, 198, 283)
# For each anchor: the logits of background and text, the offsets of its centre and height, and that of a side.
OUTPUTS = 5
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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


@option("model=ctpn")
class Ctpn(Architecture):
    backbone: Literal["vgg16", "resnet18", "resnet34"]
    max_pool: bool
    width: Count
    hidden: Count
    pretrained: str | None

    def __post_init__(self) -> None:
        require(self.width == 64 or not self.pretrained, "model.width", self.width, "64 with model.pretrained")

    def check_task(self, task: str) -> None:
        if task != "text_detection":
            raise ConfigError("model=ctpn: finds text in colour pictures; use data=rendered_text or icdar")

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        if self.backbone == "vgg16":
            return TextProposals(*vgg16(self.width), self.hidden)
        return TextProposals(*resnet(self.backbone, self.width, self.max_pool), self.hidden)

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained is not None

    def load_pretrained(self, module: nn.Module) -> None:
        source, backbone = f"model.pretrained={self.pretrained}", module.get_submodule("backbone")
        wanted, layers = backbone.state_dict(keep_vars=True), dict(backbone.named_children())
        found = published_weights(str(self.pretrained), source)
        # Older files have no batch counters.
        wanted = {name: tensor for name, tensor in wanted.items() if tensor.is_floating_point()}
        found = {name: t for name, t in found.items() if name.partition(".")[0] in layers and t.is_floating_point()}
        fill(wanted, found, source)


class TextProposals(nn.Module):
    """From pictures [B, 3, H, W] of 0 to 1, to [B, H / 16, W / 16, anchors, OUTPUTS]."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, backbone: nn.Module, channels: int, hidden: int) -> None:
        super().__init__()
        self.backbone, self.window = backbone, nn.Conv2d(channels, 4 * hidden, 3, padding=1)
        self.rows = nn.LSTM(4 * hidden, hidden, batch_first=True, bidirectional=True)
        self.dense, self.head = nn.Linear(2 * hidden, 4 * hidden), nn.Linear(4 * hidden, len(HEIGHTS) * OUTPUTS)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(IMAGENET_DEVIATION).view(3, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        cells = self.window(self.backbone((x - self.mean) / self.deviation)).relu().permute(0, 2, 3, 1)
        context, _ = self.rows(cells.flatten(0, 1))
        return self.head(self.dense(context).relu()).reshape(*cells.shape[:3], len(HEIGHTS), OUTPUTS)
