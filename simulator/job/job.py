"""A job: what every rank is given to run."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.algorithms.algorithm import Algorithm, SetupContext
from simulator.config.config import Config
from simulator.data.federated import FederatedData
from simulator.engine.loader import Loader
from simulator.engine.plan import Planner
from simulator.errors import ConfigError
from simulator.federation import packing
from simulator.job.execution import Execution
from simulator.models import building
from simulator.population.clock import Clock
from simulator.population.sampling import Sampler
from simulator.runs.checkpoints import Checkpoint
from simulator.runtime.devices import Devices, cores
from simulator.tasks.task import Task

# Starting another process takes about this long, so it needs more work than that.
SECONDS_TO_START = 1.5
# And under DDP, its share of a step must outweigh the all-reduce.
SECONDS_TO_REDUCE = 0.01


@dataclass(frozen=True)
class Job:
    config: Config
    """With every choice made that affects the result."""
    data: FederatedData
    tensors: np.ndarray
    """The module's first weights, as the bytes of a safetensors file: a user's module may not build alike twice."""
    model_hash: str
    source_hash: str
    """Of the data as it was read, before any split."""
    classes: int
    """What the module was built for."""
    devices: Devices
    sampler: Sampler
    attackers: np.ndarray
    planner: Planner
    packer: packing.Packer
    execution: Execution
    revision: int
    """Of the arithmetic that the run began with."""
    has_clients: bool
    cluster_size: int
    cohort_size: int
    """How many updates a round usually merges."""
    central_ranks: int | None
    """If anything trains under DDP: the most ranks that its batch can feed."""
    notes: list[str]
    """Lines for the log."""
    checkpoint: Checkpoint | None
    """Where to go on from."""

    def module(self) -> nn.Module:
        return restore_model(self.config, self.data, self.classes, self.tensors)

    def first_packs(self) -> list[float]:
        """The estimated seconds of each pack in the first round."""
        drawn = self.sampler.clusters(1, self.cluster_size, False)
        return self.packer.cut(self.planner, drawn[np.arange(len(drawn))[: self.cohort_size]])[1]

    def processes(self) -> int:
        """How many ranks to start on this machine."""
        if self.config.nprocs != "auto":
            return self.config.nprocs
        most = min(len(self.devices.ids) or max(1, cores() // self.config.threads), self.central_ranks or sys.maxsize)
        if self.devices.ids:
            return most
        if self.central_ranks and self.checkpoint:
            return min(self.checkpoint.manifest["world_size"], self.central_ranks)
        if not self.has_clients:
            step = self.packer.cost.seconds(np.ones(1), np.array([self.config.local.samples_a_step]))[0]
            return max(1, min(int(step / SECONDS_TO_REDUCE), most))
        seconds = self.first_packs()
        return max(1, min(len(seconds), int(sum(seconds) * self.config.rounds / SECONDS_TO_START), most))

    def check_ranks(self, size: int) -> None:
        """Refuse a number of ranks that DDP can't use, and note one that changes its rounding."""
        if self.central_ranks is None or not self.config.rounds:
            return
        if size > self.central_ranks:
            raise ConfigError(
                f"{size} ranks can't share the batch under DDP: each needs a sample, or two with BatchNorm. "
                f"Raise the batch size, or use at most {self.central_ranks}"
            ).by_all()
        if self.checkpoint and (before := self.checkpoint.manifest["world_size"]) != size:
            self.notes.append(
                f"warning: DDP ran on {before} ranks and now runs on {size}, "
                "so the result will differ from a run left alone"
            )

    def identity(self) -> dict[str, Any]:
        """What must be equal on all the nodes of a run, besides the config."""
        return {
            **fingerprint(self.data, self.sampler.clock),
            "hash of the first weights": hashlib.sha256(self.tensors.data).hexdigest()[:16],
            "kind of device": self.devices.kind,
            "engine": self.config.engine,
            "pack_size": self.config.pack_size,
        }


def fingerprint(data: FederatedData, clock: Clock) -> dict[str, Any]:
    """Equal for two runs only if they have read the same files."""
    return data.fingerprint() | ({"hash of system.trace": clock.trace.digest} if clock.trace else {})


def build_model(config: Config, data: FederatedData, classes: int) -> nn.Module:
    architecture = config.task.architecture(config.algorithm.build().architecture(config.model))
    return building.build(architecture, data.x.shape[1:], classes, config.seed)


def fitted_algorithm(config: Config, data: FederatedData, module: nn.Module, note: Callable[[str], None]) -> Algorithm:
    """It may call `module`, which is on the CPU."""
    context = SetupContext(
        module=module,
        x=some_samples(data, config.task, 3)[0],
        architecture=config.model,
        task=config.task,
        clients_per_round=config.clients_per_round or data.population,
        data=data,
        schedule=config.schedule,
        local=config.local,
        system=config.system,
        evaluation=config.eval,
        seed=config.seed,
        note=note,
    )
    return config.algorithm.build().fitted(context)


def restore_model(config: Config, data: FederatedData, classes: int, tensors: np.ndarray) -> nn.Module:
    module = build_model(config, data, classes)
    building.try_out(module, some_samples(data, config.task, 3)[0])
    building.fill(building.every_tensor(module), safetensors.torch.load(tensors.tobytes()), "its first build")
    return module


def some_samples(data: FederatedData, task: Task, count: int) -> tuple[Tensor, Tensor]:
    """Training samples from all over the data, to try a model on."""
    loader = Loader(data, torch.device("cpu"))
    places = randomness.generator(0, "trial").choice(len(data.rows), count, replace=len(data.rows) < count)
    x, y = loader.fetch(loader.index(data.rows[places]))
    return task.abridged(x), y
