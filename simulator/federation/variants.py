"""Other models than the run's own, and other settings: narrower copies, fresh weights, and training on the server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from simulator import randomness
from simulator.custom import seeded
from simulator.engine.batches.chunks import SERVER, Splits
from simulator.engine.batches.plan import Planner
from simulator.engine.local import LocalConfig
from simulator.engine.serial import SerialTrainer
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Layout, Weights, on_device
from simulator.errors import ConfigError, nearest
from simulator.federation.resources import Resources
from simulator.models.narrowing import narrowed


@dataclass
class Variants:
    """Each is made when first asked for, on every rank."""

    build: Callable[[int], nn.Module]
    """A new module on the CPU, from a seed."""
    make_trainer: Callable[[nn.Module], Trainer]
    """Of the run's engine, for a module on the device."""
    keeps_features: bool
    """Whether a narrower model gives its head as many features as the whole."""
    _made: dict[Any, Resources] = field(default_factory=dict)

    def at_width(self, whole: Resources, width: float) -> Resources:
        if width == 1:
            return whole
        if width not in self._made:
            x, _ = next(whole.splits.chunks("train", whole.data.rows[:3]))
            with seeded(0):
                module = narrowed(whole.trainer.module, x, width, self.keeps_features)
            trainer = self.make_trainer(on_device(module, whole.device))
            trainer.route = whole.trainer.route
            self._made[width] = replace(whole, trainer=trainer)
        return replace(whole, trainer=self._made[width].trainer)

    def of_server(self, whole: Resources, width: float, settings: Mapping[str, Any] | None) -> Resources:
        """The server as the one client of its own data. `settings` are `local.*` keys, over their defaults."""
        key = SERVER, width, settings and tuple(settings.items()), settings is None
        if key not in self._made:
            data, usual = whole.data.server, self.at_width(whole, width).trainer
            local, loader = usual.local if settings is None else _local(settings), whole.splits.loaders[SERVER]
            self._made[key] = replace(
                whole,
                planner=Planner(data, local, whole.planner.skips_single),
                trainer=SerialTrainer(usual.module, usual.task, local, usual.precision, loader),
                splits=Splits(data, loader, whole.splits.room),
            )
        return self._made[key]

    def new_weights(self, whole: Resources, number: int) -> Weights:
        seed, names = randomness.key(whole.seed, "new model", number), whole.trainer.layout.parameters
        with seeded(seed):
            module, other = self.build(seed), self.build(seed + 1)
            if all(torch.equal(module.get_parameter(name), other.get_parameter(name)) for name in names):
                # Building only copies a module that was given ready-made.
                for layer in module.modules():
                    getattr(layer, "reset_parameters", lambda: None)()
        return {name: tensor.to(whole.device) for name, tensor in Layout(module, names).copy().items()}


def _local(settings: Mapping[str, Any]) -> LocalConfig:
    usual = LocalConfig.plain_sgd(32, 0.05, 0.0)
    if unknown := sorted(settings.keys() - vars(usual).keys()):
        raise ConfigError(
            f"fed.on_server: local= has no key {unknown[0]!r}. {nearest(unknown[0], vars(usual), vars(usual))}"
        )
    return replace(usual, **settings)
