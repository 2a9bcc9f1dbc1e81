"""A job: what every rank is given to run."""

import hashlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from simulator.config.config import Config
from simulator.config.keys import PATHS
from simulator.data.augment.augmentation import listed
from simulator.data.columns import bytes_in_memory
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError
from simulator.federation.packing import client_bytes
from simulator.job.data import Population
from simulator.job.execution import Execution
from simulator.job.identity import Identity
from simulator.job.model import FirstModel, restore_model
from simulator.notes import Notes
from simulator.population.cohort import Cohort
from simulator.runs.checkpoints import Checkpoint
from simulator.runtime.devices import Devices, cores
from simulator.runtime.memory import host_memory

# Starting another process takes up to this long, so it needs more work than that.
SECONDS_TO_START = 2.0
# And its share of a round, or of a step under DDP, must outweigh the collectives.
SECONDS_TO_MEET, SECONDS_TO_REDUCE = 0.005, 0.01
# Roughly what a process takes before its job, and how often a round holds the model: states, sums and checkpoints.
PROCESS_BYTES, MODEL_COPIES = 2**29, 12


@dataclass(frozen=True)
class Job:
    config: Config
    """With every choice made that affects the result."""
    devices: Devices
    population: Population
    model: FirstModel
    execution: Execution
    settings: list[str]
    """Those that differ from their defaults, and can act."""
    notes: Notes
    checkpoint: Checkpoint | None
    """Where to go on from."""
    made_by: Identity
    accepts_changes: bool

    @property
    def code(self) -> dict[str, str]:
        return self.made_by.code

    @property
    def data(self) -> FederatedData:
        return self.population.data

    @property
    def uses_ddp(self) -> bool:
        """Whether its result depends on the number of ranks."""
        probe = self.config.probe
        shares_probe = self.config.task.views and probe.epochs and listed(probe.augment)
        return self.execution.central_ranks is not None or bool(shares_probe)

    def module(self) -> nn.Module:
        return restore_model(self.config, self.data, self.model)

    def first_packs(self) -> list[float]:
        """The estimated seconds of each pack in the first round."""
        sampler = self.population.sampler
        drawn = Cohort.without_stragglers(
            sampler.any(sampler.generator(1), min(self.population.cohort_size, sampler.clients_per_round))
        )
        return self.execution.packer.cut(self.execution.planner, [drawn])[1]

    def processes(self) -> int:
        """How many ranks to start on this machine."""
        if self.config.nprocs != "auto":
            return self.config.nprocs
        most = min(
            len(self.devices.ids) or max(1, cores() // self.config.threads), self.execution.central_ranks or sys.maxsize
        )
        if self.devices.ids:
            return most
        if self.execution.central_ranks and self.checkpoint:
            return min(self.checkpoint.manifest["world_size"], self.execution.central_ranks)
        if not self.population.has_clients:
            step = self.execution.packer.cost.seconds(np.ones(1), np.array([self.config.local.samples_a_step]))[0]
            return max(1, min(int(step / SECONDS_TO_REDUCE), most))
        seconds = self.first_packs()
        spared = sum(seconds) - max(seconds, default=0)  # One rank must take the longest pack.
        others = int(spared * min(self.config.rounds / SECONDS_TO_START, 1 / SECONDS_TO_MEET))
        return max(1, min(len(seconds), 1 + others, most))

    def most_side_by_side(self) -> int:
        """How many jobs like this one the machine has room for: a device or the cores for each, and the memory."""
        data, cost = self.data, self.execution.packer.cost
        features = data.x, *(split.x for split in data.held_out.values())
        size = PROCESS_BYTES + sum(map(bytes_in_memory, features)) + MODEL_COPIES * self.model.tensors.nbytes
        size += min(int(self.config.state_memory * 2**20), 4 * cost.weights * data.clients)
        if not self.devices.ids:
            size += self.execution.packer.size * client_bytes(cost, self.config.local, 0)
            size += (
                4 * cost.activations * min(self.config.local.batch_size * self.execution.packer.size, len(data.rows))
            )
        return max(1, min(len(self.devices.ids) or cores() // self.config.threads, int(host_memory() // size)))

    def check_ranks(self, size: int) -> None:
        """Refuse a number of ranks that DDP can't use, and note one that changes its rounding."""
        if self.execution.central_ranks is None or not self.config.rounds:
            return
        if size > self.execution.central_ranks:
            raise ConfigError(
                f"{size} ranks can't share the batch under DDP: each needs a sample, or two with BatchNorm. "
                f"Raise the batch size, or use at most {self.execution.central_ranks}"
            ).by_all()
        if self.checkpoint and (before := self.checkpoint.manifest["world_size"]) != size:
            self.notes.warn(
                f"DDP ran on {before} ranks and now runs on {size}, so the result will differ from a run left alone"
            )

    def identity(self) -> dict[str, Any]:
        """What must be equal on all the nodes of a run, besides the config."""
        return {
            **self.population.fingerprint(),
            "hash of the first weights": hashlib.sha256(self.model.tensors.data).hexdigest()[:16],
            **{f"hash of {name}": own for name, own in self.code.items() if name not in PATHS},
            "kind of device": self.devices.kind,
            "engine": self.config.engine,
            "pack_size": self.config.pack_size,
            "use of compiled kernels": self.execution.uses_kernels,
        }
