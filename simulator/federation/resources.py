"""What the parts of an exchange work with: a rank's fixed parts, and where the run stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from simulator.custom import ComponentContexts
from simulator.data.federated import FederatedData
from simulator.engine.batches.chunks import Splits
from simulator.engine.batches.plan import Planner
from simulator.engine.counting.meter import Meter
from simulator.engine.route import News
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Weights
from simulator.federation.client_state import ClientStore
from simulator.federation.packing import Packer
from simulator.notes import Notes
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
    components: ComponentContexts

    def hear(self, news: Sequence[News], counts_steps: bool = False) -> None:
        """What each rank's trainer has to tell."""
        self.notes.extend(line for own in news for line in own.notes if line not in self.notes)
        self.trainer.route.hear(news, counts_steps)

    @property
    def data(self) -> FederatedData:
        return self.planner.data

    @property
    def all_data(self) -> FederatedData:
        """With the rows that don't exist now, too."""
        return self.data.whole or self.data

    @property
    def device(self) -> torch.device:
        return self.trainer.loader.device


class RoundInfo(NamedTuple):
    number: int
    lr: float
    now: float
    model: Weights = {}  # noqa: RUF012 (a default)
    """The global weights at the start of the round."""
    polled: np.ndarray = np.zeros(0, int)
    """The clients that have received those already."""
    meter: Meter | None = None
    """None where work takes no simulated time."""
    constant: frozenset[str] = frozenset()
    """The buffers that have never changed, so that nobody sends them."""
    is_first_exchange: bool = False
    """Of its cohort, which has no global weights yet."""
    exchanges: int = 0
    """How many the round has begun."""
