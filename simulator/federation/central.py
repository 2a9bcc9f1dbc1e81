"""Training a model on the server within a round, under DDP."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.engine.batches.batch import Loss, task_loss
from simulator.engine.ddp import CentralTrainer, Pool
from simulator.engine.local import LocalConfig
from simulator.engine.weights import Layout, Weights, on_device
from simulator.federation.rounds import Rounds
from simulator.federation.server_step import State
from simulator.federation.uploads import Uploads
from simulator.models.parts import output_of
from simulator.population.cohort import Cohort


class Central:
    """The model that the algorithm's `central` has named. Its state has the `model`, and what its optimiser keeps."""

    def __init__(self, fed: Rounds, local: LocalConfig, module: nn.Module) -> None:
        self._fed, self._local, self._module = fed, local, on_device(module, fed.device)

    @functools.cached_property
    def _trainer(self) -> CentralTrainer:
        fed = self._fed
        return CentralTrainer(self._module, fed.trainer.task, self._local, fed.trainer.precision, fed.group, fed.device)

    def init(self) -> State:
        return {"model": Layout(self._module).copy()}

    def module(self, state: State) -> nn.Module:
        """With the state's weights, in evaluation mode."""
        Layout(self._module).load(state["model"])
        return self._module.eval()

    def train(self, state: State, uploads: Uploads | None = None, loss: Loss = task_loss) -> State:
        """The state after some epochs on the uploads, or else on all clients' training samples."""
        fed, name = self._fed, "server" if uploads else "train"
        pool = (
            Pool(uploads, np.arange(len(uploads.rows)), True)
            if uploads
            else Pool(fed.trainer.loader, fed.data.seen_rows)
        )
        lr = fed.schedule.lr_at(self._local.lr, fed.round)
        with fed.stopwatch.phase("train"):
            for number in range(self._local.epochs):
                key = randomness.key(fed.seed, "central", fed.round, number)
                epoch = self._trainer.epoch(state, pool, loss, lr, key, f"round {fed.round}")
                state = epoch.state
                fed.stats.steps += epoch.steps
                fed.metrics |= {f"{name}/loss": epoch.loss, "time/samples_per_second": epoch.samples_a_second}
                if epoch.skipped_steps:
                    fed.metrics["train/skipped_steps"] += epoch.skipped_steps
        return state

    @contextlib.contextmanager
    def uploads(self, cohort: Cohort, weights: Weights, layer: str) -> Iterator[Uploads]:
        """What a layer of each client's model [C, ...] gives for its training samples, which are not augmented."""
        fed, rows = self._fed, self._fed.splits.rows_of_each("train", cohort.clients)
        module, rank, ranks = fed.trainer.module.eval(), fed.group.rank, fed.group.size

        def export() -> Iterator[Tensor]:
            first = 0
            for member, own in enumerate(rows):
                fed.trainer.layout.load({name: stack[member].to(fed.device) for name, stack in weights.items()})
                randomness.seed_globals(randomness.key(fed.seed, "export", fed.round, member), fed.device)
                for x, y in fed.splits.chunks("train", own[(rank - first) % ranks :: ranks]):
                    features, outputs = output_of(module, layer, x)
                    uploads.append(features, y)
                    yield outputs
                first += len(own)

        with torch.no_grad():
            shape = output_of(module, layer, next(fed.splits.chunks("train", fed.data.rows[:1]))[0])[0].shape[1:]
        with Uploads(np.concatenate(rows), shape, fed.group, fed.device, fed.clients.megabytes) as uploads:
            uploads.outputs = uploads.from_all_ranks(export())
            yield uploads
