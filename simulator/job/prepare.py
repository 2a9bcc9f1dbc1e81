"""From a config to a job: all that can be loaded, checked and decided before any rank starts."""

import math
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from simulator.aggregation.privacy import Gaussian
from simulator.choices import import_from
from simulator.config.config import Config
from simulator.data.federated import FederatedData, hash_of
from simulator.engine.central import most_ranks
from simulator.engine.cost import Cost
from simulator.engine.loader import Loader
from simulator.engine.plan import Planner
from simulator.engine.stacked import trial
from simulator.engine.stacked.trainer import StackedTrainer, StackingOptions
from simulator.engine.trainer import smallest_batch
from simulator.errors import ConfigError, one_line, require
from simulator.federation import packing
from simulator.federation.pipeline import unprotected
from simulator.job import compatibility, resume
from simulator.job import data as fitting
from simulator.job.execution import Candidate, choose_execution
from simulator.job.job import Job, build_model, fingerprint, fitted_algorithm, restore_model, some_samples
from simulator.job.resume import PreviousRun
from simulator.models import building
from simulator.population.clock import Clock
from simulator.population.sampling import Sampler
from simulator.population.trace import read_trace
from simulator.runs.checkpointer import model_tensors
from simulator.runs.checkpoints import REVISION
from simulator.runtime.devices import Devices
from simulator.runtime.precision import Precision
from simulator.tasks.classification import Classification
from simulator.tasks.supervised import Supervised

CPU = torch.device("cpu")


def prepare(config: Config, previous: PreviousRun | None = None) -> Job:
    """Raises ConfigError for whatever would make the run fail or mean nothing."""
    notes = list(previous.notes) if previous else []
    checkpoint = previous.checkpoint if previous else None
    import_from(config.code_dir, config.live)
    torch.set_num_threads(config.threads)
    devices = Devices.find(config.device, config.device_list, notes.append)
    config.precision.check(devices)
    if config.nprocs != "auto":
        devices.check_room(config.nprocs)
    config, source = fitting.read_source(
        resume.inherit(config, devices.kind, previous) if previous else config, notes.append
    )
    config, algorithm = fitting.resolve_defaults(config, notes.append), config.algorithm.build()
    if previous:
        notes += resume.check_same_training(config, devices.kind, previous)
    fitting.check_task(config, algorithm, source.task, notes.append)
    data = config.task.fitted_data(fitting.split(config, source, notes.append))
    source_hash = hash_of(*(each for s in source.splits.values() for each in (s.x, s.y, s.client, s.target)))
    del source
    drawn = config.clients_per_round or data.population
    require(drawn <= data.population, "clients_per_round", drawn, f"at most the {data.population} clients that train")
    trace = read_trace(config.system.trace, data, notes.append) if config.system.trace else None
    clock = Clock(config.system, config.seed, trace)
    attackers, is_private = config.attack.attackers(data, config.seed), isinstance(config.privacy, Gaussian)
    sampler = Sampler(clock, data, drawn, is_private)
    compatibility.check(config, algorithm, sampler, notes.append)
    if not (reporting := algorithm.cohort_size(drawn, config.system)) and algorithm.has_clients and not is_private:
        notes.append("warning: every client straggles and system.partial_work=drop, so the model will never change")

    classes = data.outputs
    module, data = _fitted_module(config, data, notes)
    model_hash, tensors = building.model_hash(module), _saved(module)
    algorithm = fitted_algorithm(config, data, module, notes.append)
    if previous and checkpoint:
        notes += resume.check_same_data(fingerprint(data, clock), previous) + resume.check_same_model(
            model_hash, previous
        )
        data = data.with_scaling(checkpoint.manifest["scaling"], f"checkpoint {checkpoint.path}")
    config = replace(config, task=config.task.fitted(data))
    fitting.check_watchers(config, data, notes.append)
    planner = Planner(data, config.local, skips_single=smallest_batch(module, config.task) > 1)
    batch_size = config.local.batch_size
    require(batch_size > 1 or not planner.skips_single, "local.batch_size", 1, "at least 2 for a model with BatchNorm")

    if planner.skips_single and (np.diff(data.offsets).max() if algorithm.has_clients else len(data.seen_rows)) < 2:
        raise ConfigError(
            "no step can be taken: a model with BatchNorm needs two samples, and there is one to train on"
        )

    x, y = some_samples(data, config.task, trial.SAMPLES)
    scale = math.prod(data.x.shape[1:]) / x[0].numel()
    if config.task.views:
        x = torch.stack([x.lerp(x.roll(1, 0), view / 4) for view in range(config.task.views)], 1)
    with building.watching_state(module, notes.append) as changed_buffers:
        try:
            cost = Cost.count(module, x[:2].clone(), scale)
        except Exception as error:
            raise ConfigError(f"model: fails in training mode: {one_line(error)}") from error
    if is_private and changed_buffers:
        raise unprotected(changed_buffers[0])
    config = compatibility.calibrate_privacy(config, drawn, data.population, notes.append)
    if isinstance(config.task, Supervised) and config.task.loss:
        config.task.try_loss(building.try_out(module, x[:3]), y[:3])
    trainer = StackedTrainer(
        module, config.task, config.local, Precision(), Loader(data, CPU), StackingOptions(False, False)
    )
    central = algorithm.central(config.local, module)
    batch, revision = min(batch_size, int(np.diff(data.offsets).max())), checkpoint.revision if checkpoint else REVISION
    candidate = Candidate(module, cost, batch, reporting, lambda: trial.check_stackable(trainer, x, y))
    execution = choose_execution(config, devices, candidate, revision == 1, notes)
    # Only now, so that the trial's verdict is the same at every start of a run.
    if checkpoint or config.init_weights is not None or config.model.is_pretrained:
        module = restore_model(config, data, classes, tensors)
        if checkpoint:
            building.fill(building.every_tensor(module), model_tensors(checkpoint), f"checkpoint {checkpoint.path}")
        elif config.init_weights is not None:
            building.load_weights(module, config.init_weights, x[:3], notes.append)
        else:
            config.model.load_pretrained(module)
        tensors = _saved(module)
    config = replace(config, engine=execution.engine, pack_size=execution.pack_size)
    packer = packing.Packer(execution.pack_size, cost, execution.engine != "serial")
    return Job(
        config=config,
        data=data,
        tensors=tensors,
        model_hash=model_hash,
        source_hash=source_hash,
        classes=classes,
        devices=devices,
        sampler=replace(sampler, data=data),
        attackers=attackers,
        planner=planner,
        packer=packer,
        execution=execution,
        revision=revision,
        has_clients=algorithm.has_clients,
        cluster_size=algorithm.cluster_size,
        cohort_size=reporting,
        central_ranks=central and most_ranks(*central, config.task),
        notes=notes,
        checkpoint=checkpoint,
    )


def _fitted_module(config: Config, data: FederatedData, notes: list[str]) -> tuple[nn.Module, FederatedData]:
    """The module, and the data in the form that it takes."""
    module = build_model(config, data, data.outputs)
    if data.x.dtype.kind != "f" and not config.data.normalize and building.takes_integers(module):
        require(not data.augmentation.names, "data.augment", "[...]", "none for a model that takes token ids")
        data = replace(data, keep_integers=True, scaling=None)
    x, _ = some_samples(data, config.task, 3)
    output = building.try_out(module, x)
    (config.task.fitted(data) if data.target is not None else config.task).check_output(output, x, data.outputs)
    building.check_trainable(module)
    if not isinstance(config.task, Classification):
        return module, data

    assert isinstance(output, Tensor)
    labels, outputs = data.labels, output.shape[1]
    if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < outputs:
        if labels[-1] >= len(labels):
            data = data.with_labels_as_classes(outputs)
    else:
        shown = ", ".join(map(str, labels[:5])) + (", ..." if len(labels) > 5 else "")
        notes.append(f"the labels {shown} are the model's classes 0 to {len(labels) - 1}, as summary.json lists")
    return module, data


def _saved(module: nn.Module) -> np.ndarray:
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in building.every_tensor(module).items()}
    return np.frombuffer(safetensors.torch.save(tensors), np.uint8)
