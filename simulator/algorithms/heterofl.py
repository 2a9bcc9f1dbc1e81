"""HeteroFL: Diao, Ding and Tarokh, "HeteroFL: Computation and Communication Efficient Federated Learning for
Heterogeneous Clients" (arXiv 2010.01264).

A client of width r holds the first ceil(r * channels) of each hidden layer, and in training divides that layer's output
by r. Each entry of the model becomes the plain mean over the clients that hold it. BatchNorm's statistics are not sent;
before scoring they are measured on all training data. With `label_mask`, the logits of a client's absent classes are
0, and it has no say in their rows of the head.

Without a width of 1, the global model is the widest one: r is relative to that, and all other entries are scored as 0.
"""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    ConfigError,
    Federation,
    Models,
    Pack,
    SetupContext,
    State,
    Sum,
    Update,
    Weights,
    derived,
    option,
    require,
)


@option("algorithm=heterofl")
class HeteroFl(Algorithm):
    widths: tuple[float, ...]
    redraw: bool
    label_mask: bool
    head: str = derived()
    norms: list[str] = derived()

    refuses = dict.fromkeys(
        ("aggregator", "privacy", "compression", "attack", "deadline", "over_selection"), "has updates of several sizes"
    )

    def fitted(self, context: SetupContext) -> Algorithm:
        context.needs_labels(self.name)
        context.check_widths(self.widths)
        layers = dict(context.module.train().named_modules())
        if 1 not in self.widths:
            mixes = any(isinstance(layer, nn.GroupNorm | nn.LayerNorm) for layer in layers.values())
            if mixes or not all(p.requires_grad for p in context.module.parameters()):
                culprit = "a norm over channels" if mixes else "a frozen layer"
                raise ConfigError(
                    f"algorithm.widths has no 1, and {culprit} would bring channels that nobody trains into the "
                    "scores. Add a width of 1, or choose a narrower model"
                )
            context.note(f"the global model has a width of {max(self.widths):g}, and its other entries are 0")
        has_classes = context.task.name == "classification"
        require(has_classes or not self.label_mask, "algorithm.label_mask", "true", "false unless task=classification")
        norms = [name for name, each in layers.items() if getattr(each, "track_running_stats", False) and each.training]
        return replace(self, head=context.head(), norms=norms)

    def round(self, fed: Federation, state: State) -> State:
        def widths(clients: np.ndarray) -> np.ndarray:
            drawn = fed.generator("widths").integers(len(self.widths), size=len(clients)) if self.redraw else clients
            return np.array(self.widths)[drawn % len(self.widths)]

        def work(pack: Pack) -> dict[str, Any]:
            start = fed.narrow(state["model"], pack.width)
            pack.receive([w for name, w in start.items() if name not in pack.parameters], counted=False)
            held = {"held": pack.apply(self._count, start, masked=True) > 0} if self.label_mask else {}
            loss = functools.partial(self._loss, pack.width / max(self.widths))
            update = pack.update(start, loss=loss, client_extras=held)
            says = None
            if held:
                everyone = torch.ones(len(pack.clients), device=fed.device)
                says = {name: held["held"] if name.startswith(f"{self.head}.") else everyone for name in update}
            return {"update": Update({name: update[name] for name in pack.parameters}, weights=says)}

        out = fed.exchange(fed.sample(), work, evenly=True, widths=widths)
        return fed.step(state, out["update"]) if out else state

    def models(self, fed: Federation, state: State) -> Models:
        model = state["model"]
        if (widest := max(self.widths)) < 1:
            trained = {name: torch.zeros_like(model[name]) for name in fed.parameters}
            own = fed.narrow(model, widest)
            for name, corner in fed.narrow(trained, widest).items():
                corner.copy_(own[name])
            model = model | trained
        if not self.norms:
            return Models(model)
        model, traffic = with_statistics(fed, model, self.norms)
        return Models(model, evaluate=lambda: {"bytes/statistics": traffic})

    def _count(self, module: nn.Module, x: Tensor, y: Tensor, real: Tensor) -> Tensor:
        classes = torch.arange(len(module.get_parameter(f"{self.head}.weight")), device=y.device)
        return ((y == classes.unsqueeze(1)) * real).sum(1)

    def _loss(self, width: float, module: nn.Module, batch: Batch) -> Tensor:
        with contextlib.ExitStack() as scalers:
            for name, layer in module.named_modules() if width != 1 else ():
                if name != self.head and isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    scalers.enter_context(layer.register_forward_hook(lambda _, inputs, y: y / width))
            output = module(batch.x)
        return batch.loss(output * batch.extras["held"] if self.label_mask else output)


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
