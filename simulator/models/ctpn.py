"""The Connectionist Text Proposal Network: Tian et al., arXiv 1609.03605."""

from typing import Literal

import torch
from torch import Tensor, nn

from simulator.choices import Count, option
from simulator.errors import ConfigError, require
from simulator.models import backbones
from simulator.models.architecture import Architecture
from simulator.models.building import fill
from simulator.models.weight_files import published_weights

HEIGHTS = (11, 16, 23, 33, 48, 68, 97, 139, 198, 283)
# For each anchor: the logits of background and text, the offsets of its centre and height, and that of a side.
OUTPUTS = 5
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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
            return TextProposals(*backbones.vgg16(self.width), self.hidden)
        return TextProposals(*backbones.resnet(self.backbone, self.width, self.max_pool), self.hidden)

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
