"""Text detection as CTPN trains it (Tian et al., arXiv 1609.03605), by the paper's recipe or the Ascend model zoo's.

A picture's loss is cross-entropy on a sample of its anchors, plus smooth-L1 on their centres and heights, plus
side_weight times smooth-L1 on the ends of their words.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulator.choices import NotNegative, option
from simulator.data.sources import scenes
from simulator.data.sources.scenes import STRIDE
from simulator.data.tensors import Tensors
from simulator.errors import ConfigError
from simulator.models.networks.ctpn import HEIGHTS, OUTPUTS
from simulator.tasks.task import TaskChoice
from simulator.tasks.text import anchors, deteval
from simulator.tasks.text.lines import Linking, text_lines


class Recipe(NamedTuple):
    negative_iou: float
    regressed_iou: float
    """Above this, an anchor is regressed even if it is not positive."""
    sampled: int
    hard: bool
    """Whether negatives are the hardest of those within the border, and the class loss is divided by `sampled`."""
    knee: float
    linking: Linking


RECIPES = {
    "paper": Recipe(0.5, 0.5, 128, False, 1.0, Linking(likeness=0.7, gap=50, score=0.7, aspect=1.2)),
    "ascend": Recipe(0.3, 1.0, 300, True, 1 / 9, Linking(likeness=0.6, gap=60, score=0.9, aspect=0.5)),
}
PRIME = 2**31 - 1


@option("task=text_detection")
class TextDetection(TaskChoice):
    recipe: Literal["paper", "ascend"]
    side_weight: NotNegative

    takes, headline, large_samples = "text_detection", "f1", True

    def abridged(self, x: Tensor) -> Tensor:
        return x[..., : 4 * STRIDE, : 6 * STRIDE].contiguous()

    def check_output(self, output: Any, x: Tensors, y: Tensors, outputs: int) -> None:
        expected = (len(x), x.shape[2] // STRIDE, x.shape[3] // STRIDE, len(HEIGHTS), OUTPUTS)
        if not isinstance(output, Tensor) or output.shape != expected:
            raise ConfigError(f"model: must return shape {expected} for pictures {tuple(x.shape)}; try model=ctpn")

    def losses(self, output: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
        recipe, found = RECIPES[self.recipe], anchors.assign(y, *output.shape[1:3])
        wanted = anchors.Targets(*(each.expand_as(found.iou).flatten(1) for each in found))
        background, text, centre, height, side = output.float().flatten(1, 3).unbind(2)
        logit, luck = text - background, _shuffled(y[:, 0, 4], text.shape[1])

        positive = _first(wanted.positive, luck, recipe.sampled // 2, recipe.sampled)
        candidates = wanted.usable & ~wanted.positive & (wanted.iou < recipe.negative_iou)
        if recipe.hard:
            candidates, luck = candidates & ~wanted.crossing, logit.detach()
        negative = _first(candidates, luck, recipe.sampled - positive.sum(1, keepdim=True), recipe.sampled)
        entropies = torch.nn.functional.softplus(torch.where(positive, -logit, logit))
        chosen = positive | negative
        classes = (entropies * chosen).sum(1) / recipe.sampled if recipe.hard else _mean(entropies, chosen)

        regressed = positive | (wanted.usable & ~wanted.positive & (wanted.iou > recipe.regressed_iou))
        vertical = smooth_l1(centre - wanted.centre, recipe.knee) + smooth_l1(height - wanted.height, recipe.knee)
        sides = _mean(smooth_l1(side - wanted.side, recipe.knee), positive & wanted.near_side)
        return classes + _mean(vertical, regressed) + self.side_weight * sides

    def detect(self, output: Tensor, size: Any, own: Any) -> np.ndarray:
        """One picture's lines [L, 4] in its own pixels, given its size on the canvas and its own."""
        lines = text_lines(output, (float(size[0]), float(size[1])), RECIPES[self.recipe].linking, self.side_weight > 0)
        return scenes.in_own_pixels(lines[:, :4], size, own)

    def scores(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        tallies = []
        for each, target in zip(output, y.cpu().numpy(), strict=True):
            size, own, kinds = target[0, :2], target[0, 2:4], target[1:, 4]
            boxes = scenes.in_own_pixels(target[1:, :4], size, own)
            found = self.detect(each, size, own)
            tallies.append(deteval.tally(boxes[kinds == scenes.TEXT], boxes[kinds == scenes.IGNORED], found))
        columns = torch.tensor(tallies, dtype=torch.float32).unbind(1)
        return {"loss": self.losses(output, y), **dict(zip(deteval.Tally._fields, columns, strict=True))}

    def summary(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {**deteval.rates(means), "loss": means["loss"]}


def smooth_l1(error: Tensor, knee: float) -> Tensor:
    size = error.abs()
    return torch.where(size < knee, size.square() / (2 * knee), size - knee / 2)


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum(1) / counted.sum(1).clamp(min=1)


def _shuffled(keys: Tensor, count: int) -> Tensor:
    """Pseudo-random numbers [B, count] for keys [B], which are the same on any device and engine."""
    state = torch.arange(count, device=keys.device) * 48271 + keys.long().unsqueeze(1) * 69621 + 16807
    for _ in range(3):
        state = (state % PRIME) ** 2 + 12345
    return (state % PRIME).float()


def _first(candidates: Tensor, merit: Tensor, count: Tensor | int, most: int) -> Tensor:
    """A mask [B, N] of the `count` candidates with the highest merit, where `count` is at `most` a fixed number."""
    best = merit.masked_fill(~candidates, -1e30).topk(min(most, merit.shape[1])).indices
    taken = (torch.arange(best.shape[1], device=best.device) < count).expand_as(best).float()
    return candidates & (torch.zeros_like(merit).scatter_add(1, best, taken) > 0)
