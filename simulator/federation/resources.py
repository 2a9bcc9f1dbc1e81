"""What the parts of an exchange work with: a rank's fixed parts, and where the run stands."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from simulator.data.federated import FederatedData
from simulator.engine.plan import Planner
from simulator.engine.splits import Splits
from simulator.engine.trainer import Trainer
from simulator.federation.client_state import ClientStore
from simulator.federation.packing import Packer
from simulator.notes import Notes
from simulator.parts import PartContexts
from simulator.population.sampling import Sampler
from simulator.runtime.group import Group
from simulator.runtime.profiler import Stopwatch


@dataclass
class Resources:
    seed: int
    sampler: Sampler
    planner: Planner
    packer: Packer
    trainer: Trainer
    splits: Splits
    clients: ClientStore
    group: Group
    stopwatch: Stopwatch
    notes: Notes
    """What has come up during the run, on any rank."""
    parts: PartContexts

    @property
    def data(self) -> FederatedData:
        return self.planner.data

    @property
    def device(self) -> torch.device:
        return self.trainer.loader.device


class RoundInfo(NamedTuple):
    number: int
    lr: float
    now: float
