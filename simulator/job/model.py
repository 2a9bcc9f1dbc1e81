"""A job's model: built for its data, tried on a few samples, and given its first weights."""

import contextlib
import json
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.components.dp_sgd import DpSgd
from simulator.config.config import Config
from simulator.data import channels
from simulator.data.columns import Ragged, Tree, name_of
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors, cloned, picked, tensors_of
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.plan import Planner
from simulator.engine.counting.cost import Cost
from simulator.engine.stacked import trial
from simulator.engine.trainer import smallest_batch
from simulator.errors import ConfigError, naming, require
from simulator.federation.pipeline import unprotected
from simulator.interface import Algorithm, SetupContext
from simulator.job import compatibility, resume
from simulator.job.data import Population, fit_channels, settle
from simulator.job.forward_state import check_stateless
from simulator.job.inputs import fitted_to_inputs
from simulator.job.labels import with_old_positive
from simulator.job.language import check_texts, with_answers, with_packing
from simulator.job.outputs import fitted_to_outputs, output_of_trained, with_whole_outputs
from simulator.job.privacy import calibrate_privacy, check_dp_sgd
from simulator.job.resume import PreviousRun
from simulator.models import building
from simulator.models.architecture import CustomModel, WithArguments, takes_integers
from simulator.models.arguments import check_for_built_in
from simulator.models.modes import hold_modes, turn_dropout_off
from simulator.models.networks.huggingface import Transformers
from simulator.models.outputs import hand_over
from simulator.models.tying import tie, untie
from simulator.models.unpacking import unpacker_of
from simulator.notes import Notes
from simulator.runs.checkpointer import model_tensors
from simulator.runs.checkpoints import Checkpoint
from simulator.tasks.classification import Binary, Classification
from simulator.tasks.implied import check_implied


@dataclass(frozen=True)
class FirstModel:
    tensors: np.ndarray
    """The bytes of a safetensors file: a user's module may not build alike twice."""
    hash: str
    """Of its layers."""
    classes: int
    """What it was built for."""
    reference: np.ndarray
    """The `tensors` that the run began with, if its task compares with those."""

    @property
    def names(self) -> set[str]:
        length = int.from_bytes(self.tensors[:8].tobytes(), "little")
        return set(json.loads(self.tensors[8 : 8 + length].tobytes()))


@dataclass(frozen=True)
class TrialModel:
    """The module that start-up runs, which spoils it for training."""

    module: nn.Module
    first: FirstModel
    algorithm: Algorithm
    idle: dict[str, object]
    planner: Planner
    cost: Cost
    x: Tensors
    y: Tensors


def set_up_model(
    config: Config, population: Population, previous: PreviousRun | None, notes: Notes
) -> tuple[Config, Population, TrialModel]:
    """Also gives the task and the data as they fit the model."""
    classes, config = population.data.outputs, with_whole_outputs(_of_its_revision(config, previous))
    module, data = fit_channels(config, population.data, _fitted_module, notes)
    first = FirstModel(_saved(module), building.model_hash(module), classes, np.zeros(0, np.uint8))
    config, data = fitted_to_inputs(config, module, data, notes)
    config = with_packing(config, module, data, some_samples(config, data, trial.SAMPLES)[0], notes)
    if config.model.language and not (config.model.packs or unpacker_of(module)):
        module = restore_model(config, data, first)
    idle: dict[str, object] = {}
    algorithm = fitted_algorithm(config, data, module, notes, idle)
    if previous and (checkpoint := previous.checkpoint):
        resume.check_same_data(population.with_data(data).fingerprint(), data, previous, notes)
        data = _as_it_was_trained(config, data, checkpoint, notes)
    config = replace(config, task=replace(config.task.fitted(data), advice=config.task.advice_for(data)))
    config = with_answers(config, module, data)
    compatibility.check_watchers(config, data, notes)
    planner = Planner(data, config.local, skips_single=smallest_batch(module, config.task) > 1)
    compatibility.check_model(config, data, population.has_clients, planner.skips_single)

    x, y = some_samples(config, data, trial.SAMPLES)
    scale = _usual_size(data) * trial.SAMPLES / sum(tensor.numel() for tensor in tensors_of(x))
    if config.task.views:
        x = torch.stack([x.lerp(x.roll(1, 0), view / 4) for view in range(config.task.views)], 1)
    with building.watching_state(module) as changed_buffers:
        if config.rounds and isinstance(config.model, CustomModel):
            check_stateless(module, x)
        with naming("model: fails in training mode", Exception):
            cost = Cost.count(module, cloned(picked(x, slice(2))), scale)
    config = fitted_to_outputs(config, module, x, y, len(data.labels) if data.target is None else classes, notes)
    settle(notes, previous)
    if population.sampler.poisson and changed_buffers:
        raise unprotected(changed_buffers[0])
    if isinstance(config.privacy, DpSgd):
        check_dp_sgd(config, config.privacy, data, bool(changed_buffers or planner.skips_single), notes)
    config = calibrate_privacy(config, population.sampler.clients_per_round, data.population, notes)
    return config, population.with_data(data), TrialModel(module, first, algorithm, idle, planner, cost, x, y)


def model_to_predict(config: Config, data: FederatedData, run: PreviousRun) -> nn.Module:
    """A run's module without its weights, for these new samples. It returns one tensor: logits, if it has classes."""
    config = _of_its_revision(config, run)
    module, (x, _) = build_model(config, data, data.outputs), some_samples(config, data, 3)
    building.try_out(module, x)
    fitted_to_inputs(config, module, data, Notes())
    return hand_over(module, output_of_trained(config.task, module, x))


def _of_its_revision(config: Config, previous: PreviousRun | None) -> Config:
    is_old = bool(previous and previous.checkpoint and previous.checkpoint.is_old)
    return replace(config, model=replace(config.model, is_old=is_old))


def _as_it_was_trained(config: Config, data: FederatedData, checkpoint: Checkpoint, notes: Notes) -> FederatedData:
    """With the scaling of a run that is resumed or scored."""
    scaled = data.with_scaling(checkpoint.manifest["scaling"], f"checkpoint {checkpoint.path}")
    if channels.are_last(data.x) and scaled.scaling and scaled.scaling.shift.shape[1:] == (1, 1):
        notes.trained_wrongly("data.normalize standardised each row of pixels, and not each channel")
    return with_old_positive(scaled, checkpoint.manifest["config"], notes) if config.model.is_old else scaled


def load_first_weights(config: Config, model: TrialModel, checkpoint: Checkpoint | None, notes: Notes) -> FirstModel:
    """Only after the trial, so that its verdict is the same at every start of a run."""
    tensors = _first_weights(config, model, checkpoint, notes)
    if not config.task.has_reference:
        return replace(model.first, tensors=tensors)
    reference = _first_weights(config, model, None, Notes()) if checkpoint else tensors
    return replace(model.first, tensors=tensors, reference=reference)


def _first_weights(config: Config, model: TrialModel, checkpoint: Checkpoint | None, notes: Notes) -> np.ndarray:
    if not (checkpoint or config.init_weights is not None or config.model.is_pretrained):
        return model.first.tensors
    given: Collection[str] = ()
    module = restore_model(config, model.planner.data, model.first)
    if checkpoint:
        if untied := building.load_checkpoint(
            module, given := model_tensors(checkpoint), f"checkpoint {checkpoint.path}"
        ):
            notes.warn(
                f"this run trained {untied[0]} apart from the weight whose memory it shares. "
                "It now takes that weight's values, so the scores change; start a new run for sound ones"
            )
    elif config.init_weights is not None:
        given = building.load_weights(module, config.init_weights, picked(model.x, slice(3)), notes)
    else:
        config.model.load_pretrained(module)
    return _saved(module, given)


def build_model(config: Config, data: FederatedData, classes: int) -> nn.Module:
    chosen = config.model.for_columns(data.encoding)
    if (data.inputs and not data.is_joined) or data.padding is not None or chosen.language:
        chosen = WithArguments(chosen, data.inputs, data.padding, name=chosen.name)
    algorithm = config.algorithm.build()
    architecture = config.task.architecture(algorithm.architecture(chosen).for_columns(data.encoding))
    module = building.build(architecture, data.sample_shape, classes, config.seed)
    if not config.task.has_dropout:
        turn_dropout_off(module)
    algorithm.change_module(untie(module))  # It may freeze or replace a parameter by any of its names.
    return hand_over(tie(hold_modes(module)), config.task.output)


def fitted_algorithm(
    config: Config, data: FederatedData, module: nn.Module, notes: Notes, idle: dict[str, object] | None = None
) -> Algorithm:
    """It may call `module`, which is on the CPU. `idle` gets the keys that it says can't act, with the reasons."""
    x, y = some_samples(config, data, 3)
    context = SetupContext(
        module=module,
        x=x,
        y=y,
        architecture=config.model,
        task=config.task,
        clients_per_round=config.clients_per_round or data.population,
        data=data,
        schedule=config.schedule,
        local=config.local,
        system=config.system,
        evaluation=config.eval,
        aggregator=config.aggregator,
        no_effect=({} if idle is None else idle).__setitem__,
        seed=config.seed,
        note=notes.info,
        warn=notes.warn,
    )
    return config.forget.applied(config.algorithm.build().fitted(context), context)


def restore_model(config: Config, data: FederatedData, first: FirstModel) -> nn.Module:
    module = build_model(config, data, first.classes)
    building.try_out(module, some_samples(config, data, 3)[0])
    tensors = safetensors.torch.load(first.tensors.tobytes())
    building.fill(building.every_tensor(module, tensors), tensors, "its first build")
    return module


def some_samples(config: Config, data: FederatedData, count: int) -> tuple[Tensors, Tensors]:
    """Training samples from all over the data, to try a model on."""
    loader = Loader(data, torch.device("cpu"))
    places = randomness.generator(0, "trial").choice(len(data.rows), count, replace=len(data.rows) < count)
    x, y = loader.fetch(loader.index(data.rows[places]))
    return config.model.abridged(config.task.abridged(x), y)


def _usual_size(data: FederatedData) -> float:
    """How many numbers a sample has in a batch. Where that varies, a batch is as large as its larger samples."""
    if not isinstance(data.x, Tree):
        return math.prod(data.sample_shape)
    return sum(
        np.quantile(own.sizes.prod(1), 0.9 if data.is_ragged else 1)
        if isinstance(own, Ragged)
        else math.prod(own.shape[1:])
        for own in data.x.columns.values()
    )


def _fitted_module(config: Config, data: FederatedData, notes: Notes) -> tuple[nn.Module, FederatedData]:
    """The module, and the data in the form that it takes."""
    if isinstance(config.model, Transformers):
        check_texts(config.model, data)
        data = replace(data, pads_to="bucket")
    if data.inputs and config.model.is_built_in and not data.inputs.collate:
        check_for_built_in(data.inputs)
        if len(data.inputs.leaves) > 1:
            names = ", ".join(name_of(leaf.path) for leaf in data.inputs.leaves)
            notes.info(f"a built-in model takes one tensor, so it gets {names} flattened and side by side")
            data = replace(data, is_joined=True)
    module = build_model(config, data, data.outputs)
    if data.padding is not None and not config.model.is_old:
        require(not config.data.normalize, "data.normalize", "true", "false for token ids")
        require(not data.augmentation.names, "data.augment", "[...]", "none for token ids")
    if isinstance(data.x, Tree):
        data = _with_integers(config, data, module)
    elif data.x.dtype.kind != "f" and not config.data.normalize and takes_integers(module):
        require(not data.augmentation.names, "data.augment", "[...]", "none for a model that takes token ids")
        data = replace(data, keep_integers=True, scaling=None)
    x, y = some_samples(config, data, 3)
    output = building.try_out(module, x)
    check_implied(config.task, data, output, config.eval.pooled)
    (config.task.fitted(data) if data.target is not None else config.task).check_output(output, x, y, data.outputs)
    building.check_trainable(module)
    if not isinstance(config.task, Classification):
        return module, data

    assert isinstance(output, Tensor)
    labels, outputs = data.labels, 2 if isinstance(config.task, Binary) else output.shape[1]
    if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < outputs:
        if labels[-1] >= len(labels):
            numbered = replace(data, y=data.y.clip(min=0)).with_labels_as_classes(outputs)
            data = replace(numbered, y=np.where(data.y < 0, data.y, numbered.y))
    else:
        shown = ", ".join(map(str, labels[:5])) + (", ..." if len(labels) > 5 else "")
        notes.info(f"the labels {shown} are the model's classes 0 to {len(labels) - 1}, as summary.json lists")
    return module, data


def _with_integers(config: Config, data: FederatedData, module: nn.Module) -> FederatedData:
    """A tree's whole numbers stay such, unless the model can take them only as magnitudes."""
    exact = replace(data, keep_integers=True)
    if data.keep_integers or takes_integers(module):
        return exact
    for each in (exact, data):
        with contextlib.suppress(ConfigError):
            building.try_out(module, some_samples(config, each, 3)[0])
            return each
    return exact


def _saved(module: nn.Module, kept: Collection[str] = ()) -> np.ndarray:
    tensors = {
        name: tensor.detach().contiguous().clone() for name, tensor in building.every_tensor(module, kept).items()
    }
    return np.frombuffer(safetensors.torch.save(tensors), np.uint8)
