"""Setting an attack up for a job: what it is told of the run, and the loader of the attackers' poisoned batches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from simulator.components.attacks.attack import AttackSetup
from simulator.config.config import Config
from simulator.custom import HOST, seeded
from simulator.data import channels
from simulator.data.columns import Tree
from simulator.data.federated import FederatedData
from simulator.data.lazy import Lazy
from simulator.data.tensors import tensors_of
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.poisoning import Poisoning
from simulator.errors import ConfigError
from simulator.job.data import Population
from simulator.notes import Notes

SAMPLED = 256  # Of samples that stay on disk, so many are read for their largest value.


def check_attack(config: Config, population: Population, notes: Notes) -> None:
    """Let the attack object, and try its poison on a few samples."""
    attack, data, setting = config.attack, population.data, f"attack={config.attack.name}"
    if attack.name == "none" or not (config.rounds or attack.uses("poison")):  # Scores need the poison alone.
        return
    attack.check(setup := _setup(config, population, HOST, notes.warn))
    if attack.uses("forge") and len(population.attackers) == data.population:
        raise ConfigError(f"attack.fraction: {setting} needs honest clients, whose updates it looks at")
    if not attack.uses("poison"):
        return
    poisoning = _poisoning(config, population, setup, lambda: 0)
    if poisoning.held[data.rows[~data.held_by(population.attackers)]].any():
        raise ConfigError(f"{setting}: can't poison samples that the partition gives to honest clients too")
    with seeded(config.seed):
        samples = next(Loader(data, HOST).chunks(data.rows[:4], 4))
        x, y = poisoning.applied(*samples)
    if not all(tensor.isfinite().all() for tensor in tensors_of((x, y))):
        raise ConfigError(f"{setting}: poison returned values that are not finite")
    if setup.classes and len(outside := y[(y < 0) | (y >= setup.classes)]):
        raise ConfigError(f"{setting}: poison gave class {outside[0]}, but they are numbered 0 to {setup.classes - 1}")


def training_loader(config: Config, population: Population, device: torch.device, round: Callable[[], int]) -> Loader:
    data = config.attack.poisoned(population.data, population.attackers)
    loader = Loader(replace(data, y=data.y.copy()) if config.stream.changes else data, device)
    if config.attack.uses("poison"):
        loader.poisoning = _poisoning(config, population, _setup(config, population, device, Notes().warn), round)
    return loader


def _poisoning(config: Config, population: Population, setup: AttackSetup, round: Callable[[], int]) -> Poisoning:
    data = population.data
    held = np.zeros(len(data.y), bool)
    held[data.rows[data.held_by(population.attackers)]] = True
    return Poisoning(config.attack, setup, held, round)


def _setup(config: Config, population: Population, device: torch.device, warn: Callable[[str], None]) -> AttackSetup:
    data, clients = population.data, population.cohort_size
    attackers = round(clients * len(population.attackers) / data.population)
    classes = len(data.labels) if config.task.takes == "classification" else 0
    return AttackSetup(clients, attackers, classes, _white(data, device), channels.are_last(data.x), warn)


def _white(data: FederatedData, device: torch.device) -> torch.Tensor:
    if isinstance(data.x, Tree):
        return torch.ones((), device=device)
    known = np.asarray(data.x[data.rows[:SAMPLED]]) if isinstance(data.x, Lazy) else data.x
    sample = np.full((1, *known.shape[1:]), np.fmax.reduce(known, None), known.dtype)
    alone = replace(data, x=sample, y=data.y[:1], target=None, scaled_as=np.zeros(1, int))
    return next(Loader(alone, device).chunks(np.zeros(1, int), 1))[0][0]
