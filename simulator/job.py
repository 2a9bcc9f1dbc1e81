"""From a config to a job: all that can be loaded, checked and decided before any rank starts."""

import hashlib
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from simulator import randomness, resuming
from simulator.aggregation.server import Sgd
from simulator.algorithms.algorithm import Algorithm
from simulator.choices import import_from
from simulator.config import Config
from simulator.data.federated import FederatedData
from simulator.data.splitting import federate
from simulator.engine import packs
from simulator.engine.batches import Planner
from simulator.engine.central import most_ranks
from simulator.engine.cost import Cost
from simulator.engine.loader import Loader
from simulator.engine.stacked import trial
from simulator.engine.stacked.trainer import Liberties, StackedTrainer
from simulator.engine.trainer import trains_batch_norm
from simulator.errors import ConfigError, one_line, require
from simulator.models import building
from simulator.resuming import Past
from simulator.runs.checkpointer import model_tensors
from simulator.runs.checkpoints import Checkpoint
from simulator.runtime.devices import Devices, cores
from simulator.runtime.precision import Precision
from simulator.stacking import choose_engine

CPU = torch.device("cpu")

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
    classes: int
    """What the module was built for."""
    devices: Devices
    planner: Planner
    packer: packs.Packer
    liberties: Liberties | None
    """None for the serial engine."""
    has_clients: bool
    central_ranks: int | None
    """If anything trains under DDP: the most ranks that its batch can feed."""
    notes: list[str]
    """Lines for the log."""
    checkpoint: Checkpoint | None
    """Where to go on from."""

    @property
    def drawn(self) -> int:
        return self.config.clients_per_round or self.data.clients

    def module(self) -> nn.Module:
        module = building.build(self.config.model, self.data.x.shape[1:], self.classes, self.config.seed)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            building.try_out(module, _samples(self.data, 2)[0])
        building.fill(building.every_tensor(module), safetensors.torch.load(self.tensors.tobytes()), "its first build")
        return module

    def first_packs(self) -> list[float]:
        """The estimated seconds of each pack in the first round."""
        return self.packer.cut(
            self.planner, self.config.system.sample(self.data.clients, self.drawn, self.config.seed, 1)
        )[1]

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
            **self.data.fingerprint(),
            "hash of the first weights": hashlib.sha256(self.tensors.data).hexdigest()[:16],
            "kind of device": self.devices.kind,
            "engine": self.config.engine,
            "pack_size": self.config.pack_size,
        }


def prepare(config: Config, past: Past | None = None) -> Job:
    """Raises ConfigError for whatever would make the run fail or mean nothing."""
    notes = list(past.notes) if past else []
    checkpoint = past.checkpoint if past else None
    import_from(config.code_dir)
    torch.set_num_threads(config.threads)
    devices = Devices.find(config.device, config.device_list, notes.append)
    config.precision.check(devices)
    on_cpu = devices.kind == "cpu"
    if config.nprocs != "auto":
        devices.check_room(config.nprocs)
    config = _settled(resuming.inherit(config, devices.kind, past) if past else config)
    if past:
        notes += resuming.check_same_training(config, devices.kind, past)

    seed = config.seed if config.partition.seed is None else config.partition.seed
    data = federate(config.data.read(), config.data, config.partition, seed, notes.append)
    drawn = config.clients_per_round or data.clients
    require(drawn <= data.clients, "clients_per_round", drawn, f"at most the {data.clients} clients that exist")
    algorithm = config.algorithm.build()
    _check_parts(config, algorithm, notes)
    if not (reporting := config.system.reporting(drawn)) and algorithm.has_clients:
        notes.append("warning: every client straggles and system.partial_work=drop, so the model will never change")

    classes = len(data.labels)
    module, data = _fitted_module(config, data, notes)
    if past and checkpoint:
        notes += resuming.check_same_data(data.fingerprint(), past)
        building.fill(building.every_tensor(module), model_tensors(checkpoint), f"checkpoint {checkpoint.path}")
    elif config.init_weights is not None:
        building.load_weights(module, config.init_weights)
    tensors = safetensors.torch.save(
        {name: t.detach().contiguous().clone() for name, t in building.every_tensor(module).items()}
    )
    planner = Planner(data, config.local, skips_single=trains_batch_norm(module))
    batch_size = config.local.batch_size
    require(batch_size > 1 or not planner.skips_single, "local.batch_size", 1, "at least 2 for a model with BatchNorm")

    x, y = _samples(data, trial.SAMPLES)
    try:
        cost = Cost.count(module, x[:2].clone())
    except Exception as error:
        raise ConfigError(f"model: fails in training mode: {one_line(error)}") from error
    fitting = packs.fitting_clients(cost, config.local, min(batch_size, int(np.diff(data.offsets).max())), on_cpu)
    size = packs.automatic_size(fitting, reporting, on_cpu) if config.pack_size == "auto" else config.pack_size
    trainer = StackedTrainer(module, config.task, config.local, Precision(), Loader(data, CPU), Liberties(False, False))
    central = algorithm.central(config.local, module)
    liberties = (
        choose_engine(config, devices, min(size, reporting), trainer, x, y, notes) if algorithm.has_clients else None
    )
    stacked = liberties is not None
    if not stacked and config.pack_size == "auto":
        size = 1
    config = replace(config, engine="stacked" if stacked else "serial", pack_size=size)
    packer = packs.Packer(size, cost, stacked)
    return Job(
        config=config,
        data=data,
        tensors=np.frombuffer(tensors, np.uint8),
        classes=classes,
        devices=devices,
        planner=planner,
        packer=packer,
        liberties=liberties,
        has_clients=algorithm.has_clients,
        central_ranks=central and most_ranks(*central),
        notes=notes,
        checkpoint=checkpoint,
    )


def _check_parts(config: Config, algorithm: Algorithm, notes: list[str]) -> None:
    """Refuse a part that the algorithm has no place for."""
    name = config.algorithm.name
    if not algorithm.has_server_step and config.server != Sgd(1, 0, name="sgd"):
        raise ConfigError(f"server: algorithm={name} takes no server step, so leave server and its keys alone")
    if not algorithm.has_clients:
        # A baseline is run by adding its name to a federated command, so these are not refused.
        local = config.local
        settings = {"clients_per_round": config.clients_per_round, "system.stragglers": config.system.stragglers}
        settings |= {"local.epochs": local.epochs - 1, "local.steps": local.steps}
        settings |= {"engine": config.engine == "stacked"}
        if idle := [key for key, is_set in settings.items() if is_set]:
            notes.append(f"warning: a round of {name} is one epoch on all data, whatever {' and '.join(idle)} may say")


def _settled(config: Config) -> Config:
    """Fill in the settings that follow from others."""
    schedule, system, usual = config.schedule, config.system, config.algorithm.build().partial_work
    return replace(
        config,
        schedule=replace(schedule, rounds=config.rounds or None) if schedule.rounds is None else schedule,
        system=replace(system, partial_work=usual) if system.partial_work == "auto" else system,
        task=replace(config.task, name="classification"),
    )


def _fitted_module(config: Config, data: FederatedData, notes: list[str]) -> tuple[nn.Module, FederatedData]:
    """The module, and the data in the form that it takes."""
    module = building.build(config.model, data.x.shape[1:], len(data.labels), config.seed)
    if data.x.dtype.kind != "f" and not config.data.normalize and building.takes_integers(module):
        data = replace(data, keep_integers=True, scaling=None)
    x, _ = _samples(data, 3)
    output = building.try_out(module, x)
    config.task.check_output(output, len(x), len(data.labels))
    building.check_trainable(module)

    assert isinstance(output, Tensor)
    labels, outputs = data.labels, output.shape[1]
    if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < outputs:
        if labels[-1] >= len(labels):
            data = data.with_labels_as_classes(outputs)
    else:
        shown = ", ".join(map(str, labels[:5])) + (", ..." if len(labels) > 5 else "")
        notes.append(f"the labels {shown} are the model's classes 0 to {len(labels) - 1}, as summary.json lists")
    return module, data


def _samples(data: FederatedData, count: int) -> tuple[Tensor, Tensor]:
    """Training samples from all over the data."""
    loader = Loader(data, CPU)
    places = randomness.generator(0, "trial").choice(len(data.rows), count, replace=len(data.rows) < count)
    return loader.fetch(loader.index(data.rows[places]))
