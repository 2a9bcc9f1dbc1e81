"""Models on flattened features."""

import itertools
import math
from collections import OrderedDict
from dataclasses import replace

from torch import nn

from simulator.choices import Count, Fraction, option
from simulator.errors import require
from simulator.models.architecture import Architecture


@option("model=linear")
class Linear(Architecture):
    """Multinomial logistic regression."""

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return classifier([], [math.prod(shape)], classes)


@option("model=mlp")
class Mlp(Architecture):
    hidden: tuple[int, ...]
    dropout: Fraction
    projection: Count | None = None

    stem = "body.2"

    def __post_init__(self) -> None:
        require(self.hidden and min(self.hidden) >= 1, "model.hidden", list(self.hidden), "widths of at least 1")

    def divided(self, split: int) -> Architecture:
        hidden = tuple(math.ceil(width / math.sqrt(split)) for width in self.hidden)
        return replace(self, hidden=hidden, dropout=self.dropout / split)

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return classifier([], [math.prod(shape), *self.hidden], classes, self.dropout, projection=self.projection)


def classifier(
    first: list[nn.Module],
    widths: list[int],
    classes: int,
    dropout: float = 0.0,
    activation: type[nn.Module] = nn.ReLU,
    projection: int | None = None,
) -> nn.Module:
    """A `body` of the `first` layers and then dense ones of the given widths, under a linear `head`.

    With a `projection`, the body ends in MOON's projection head, which has so many outputs and no last activation.
    """
    layers = [*first, nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation(), nn.Dropout(dropout) if dropout else nn.Identity()]
    if projection:
        layers += [nn.Linear(widths[-1], widths[-1]), activation(), nn.Linear(widths[-1], projection)]
    return nn.Sequential(OrderedDict(body=nn.Sequential(*layers), head=nn.Linear(projection or widths[-1], classes)))
