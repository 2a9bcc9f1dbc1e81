"""A run's whole config, checked. Each component's own settings are a dataclass beside it."""

import importlib
import pkgutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from simulator.choices import (
    OPTIONS,
    Choice,
    Count,
    Custom,
    Live,
    NotNegative,
    Range,
    Reasons,
    Whole,
    derived,
    settings_of,
)
from simulator.components.attacks.attack import AttackChoice
from simulator.components.compression import CompressionChoice
from simulator.components.privacy import Privacy
from simulator.components.rules.aggregator import AggregatorChoice
from simulator.components.server import Server
from simulator.custom import CustomComponent
from simulator.data.partitions.partition import PartitionChoice
from simulator.data.reader import Reader
from simulator.data.streams import StreamChoice
from simulator.engine.local import LocalConfig
from simulator.engine.schedules import Cosine, Schedule
from simulator.errors import require
from simulator.evaluation.evaluator import EvalConfig
from simulator.evaluation.probe import Probe
from simulator.interface import Algorithm
from simulator.models.architecture import Architecture
from simulator.population.clock import SystemConfig
from simulator.runs.checkpointer import CheckpointConfig
from simulator.runs.early_stop import EarlyStop
from simulator.runtime.precision import Precision
from simulator.tasks.task import TaskChoice
from simulator.unlearning.forget import Forget

MOST_PROCESSES = 1024
WITH_OPTIONS = ("algorithms", "components", "data.sources", "data.partitions", "models.networks", "tasks", "unlearning")
ORDER = "algorithm data partition stream model task schedule selection server aggregator privacy compression attack"
ORDER += " forget precision"
# Each option names itself with `@option`, so a new one needs only its module in one of these, and its file in conf/.
for _package in map(importlib.import_module, (f"simulator.{name}" for name in WITH_OPTIONS)):
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
GROUPS = {group: dict(sorted(OPTIONS[group].items())) for group in ORDER.split()}


@dataclass(frozen=True)
class SweepConfig:
    parallel: Annotated[int, Range(1, MOST_PROCESSES)] | Literal["auto"]
    """How many jobs run side by side."""


@dataclass(frozen=True)
class Config:
    experiment: str | None
    label: str | None
    """What reports call the method."""
    note: str | None
    seed: Whole
    rounds: Whole
    clients_per_round: Count | None
    algorithm: Algorithm
    data: Reader
    partition: PartitionChoice
    stream: StreamChoice
    model: Architecture
    init_weights: str | None
    task: TaskChoice
    local: LocalConfig
    schedule: Schedule
    selection: Choice
    server: Server
    aggregator: AggregatorChoice
    privacy: Privacy
    compression: CompressionChoice
    attack: AttackChoice
    forget: Forget
    system: SystemConfig
    eval: EvalConfig
    probe: Probe
    early_stop: EarlyStop
    callbacks: dict[str, Any]

    checkpoint: CheckpointConfig
    sweep: SweepConfig
    run_dir: str | None
    resume: bool | Literal["auto"]
    accept_changes: bool
    code_dir: str | None
    state_memory: NotNegative
    device: Literal["auto", "cpu", "cuda", "npu"]
    device_list: tuple[int, ...] | None
    nprocs: Count | Literal["auto"]
    threads: Count
    engine: Literal["auto", "stacked", "lanes", "serial"]
    pack_size: Count | Literal["auto"]
    capture: bool | Literal["auto"]
    kernels: bool | Literal["auto"]
    precision: Precision
    timeout: Annotated[float, Range(1)]
    deterministic: bool
    profile: bool
    live: Mapping[str, Live] | None = derived()
    """The objects that were given to `simulator.run`."""
    world_size: int | None = derived()
    """How many ranks torchrun has started."""

    @property
    def folder(self) -> Path | None:
        return None if self.run_dir is None else Path(self.run_dir).expanduser()

    def __post_init__(self) -> None:
        for group, component in vars(self).items():
            if isinstance(component, CustomComponent) and component.run_seed != self.seed:
                vars(self)[group] = replace(component, run_seed=self.seed)
        require(
            not self.resume or self.run_dir,
            "resume",
            str(self.resume).lower(),
            "given with run_dir, the folder to continue",
        )
        if (ids := self.device_list) is not None:
            require(
                ids and min(ids) >= 0 and len(set(ids)) == len(ids), "device_list", list(ids), "distinct ids from 0"
            )
        if isinstance(self.schedule, Cosine):
            floor, lr = self.schedule.floor, self.local.lr
            require(floor <= lr, "schedule.floor", floor, f"at most local.lr={lr}; it is a learning rate, not a share")

    def without_effect(self, run: Any) -> Reasons:
        return {
            "clients_per_round system local.epochs local.steps engine pack_size": not run.has_clients
            and "a round of this algorithm is one epoch on all data",
            "sweep": "this is no sweep",  # A sweep takes it out of its jobs' configs.
            "eval.finetune eval.metrics partition.test_samples": not (
                run.data.held_out or self.eval.metrics == ("dissimilarity",)
            )
            and "there is no test or validation data",
            "probe": not self.task.views and "only a self-supervised run, or `fedstack probe`, trains a probe",
            "early_stop": not self.early_stop.metric and "early_stop.metric is not set",
        }


def to_dict(value: Any) -> Any:
    """A config as the dictionaries and lists that config.yaml holds."""
    if not is_dataclass(value):
        return list(map(to_dict, value)) if isinstance(value, tuple) else value
    values = {field.name: to_dict(getattr(value, field.name)) for field in settings_of(value)}
    if isinstance(value, Custom):
        values |= values.pop("arguments")
    return values


def place(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The section of a plain config that holds a key, and the key's name there."""
    section, _, last = key.rpartition(".")
    return values[section] if section else values, last


def differences(
    one: dict[str, Any], other: dict[str, Any], ignored: Collection[str] = (), prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Each key whose value differs between two plain configs, and both values. Another choice is one difference."""
    for key in {**one, **other}:
        first, second = one.get(key, "unset"), other.get(key, "unset")
        if f"{prefix}{key}" in ignored or first == second:
            continue
        if not (isinstance(first, dict) and isinstance(second, dict)):
            yield f"{prefix}{key}", first, second
        elif first.get("name") != second.get("name"):
            yield f"{prefix}{key}", first.get("name"), second.get("name")
        else:
            yield from differences(first, second, ignored, f"{prefix}{key}.")
