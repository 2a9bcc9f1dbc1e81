"""HeteroFL's static BatchNorm: its statistics come from one pass over all clients' training data."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from simulator import Federation, Sum, Weights


def with_statistics(fed: Federation, model: Weights, norms: list[str]) -> tuple[Weights, int]:
    """The model with new statistics in the layers `norms`, and the bytes that real clients would send and receive."""
    measure = functools.partial(_statistics, norms)
    sums = fed.survey_all(lambda pack: {"sums": Sum(pack.apply(measure, model))})["sums"]
    model = dict(model)
    for name in (name for name in norms if f"{name} mean" in sums):
        values, freedom = sums[f"{name} counts"]
        model[f"{name}.running_mean"] = sums[f"{name} mean"] / values
        model[f"{name}.running_var"] = sums[f"{name} variance"] / freedom.clamp(min=1)
    return model, len(fed.all_clients) * sum(t.nbytes for t in (*model.values(), *sums.values()))


def _statistics(norms: list[str], module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Each layer normalises by the batch, as it does in training."""
    found: dict[str, Tensor] = {}

    def normalise(name: str, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        h = inputs[0]
        axes, wide, values = (0, *range(2, h.dim())), (-1, *[1] * (h.dim() - 2)), h.numel() // h.shape[1]
        variance, mean = torch.var_mean(h, axes, correction=0)
        counts = torch.tensor([values, values - 1.0], device=h.device)
        found.update({f"{name} counts": counts, f"{name} mean": values * mean, f"{name} variance": values * variance})
        normalised = (h - mean.view(wide)) * (variance.view(wide) + layer.eps).rsqrt()
        return normalised * layer.weight.view(wide) + layer.bias.view(wide) if layer.affine else normalised

    with contextlib.ExitStack() as hooks:
        for name in norms:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(functools.partial(normalise, name)))
        module(x)
    return found
