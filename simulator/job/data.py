"""Reading and splitting a job's data, and the population of clients that holds it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from simulator.components.dp_sgd import DpSgd
from simulator.components.privacy import ClientLevel
from simulator.config.config import Config
from simulator.custom import HOST
from simulator.data import channels, private
from simulator.data.description import with_classes
from simulator.data.federated import FederatedData, hash_of
from simulator.data.partitions.partition import Auto
from simulator.data.reader import OwnData, Reader
from simulator.data.samples import Purpose, Source
from simulator.data.sources.csv import Csv
from simulator.data.splitting import federate
from simulator.data.tables.columns import Columns
from simulator.engine.batches.loader import Loader
from simulator.engine.schedules import Cosine
from simulator.errors import ConfigError, require
from simulator.job import compatibility, resume, reuse
from simulator.job.labels import seed_of_partition, with_final_classes, with_labels_read
from simulator.job.resume import PreviousRun
from simulator.job.sources import Sources
from simulator.job.staging import stages_of
from simulator.notes import FAULT, QUESTION, WARNING, Notes
from simulator.population.clock import Clock
from simulator.population.sampling import Sampler
from simulator.population.trace import read_trace
from simulator.runs.trained import Trained
from simulator.tasks.task import TaskChoice

MOST_QUESTIONS, WEIGHED_AT_ONCE = 50, 4096


@dataclass(frozen=True)
class Population:
    sampler: Sampler
    attackers: np.ndarray
    source_hash: str
    """Of the data as it was read, before any split."""
    has_clients: bool
    """Whether they train at all."""
    cohort_size: int
    """How many updates a round usually merges."""
    trained_before: tuple[np.ndarray, ...] = ()
    """The keys of the samples of each run that the first weights came from."""

    @property
    def data(self) -> FederatedData:
        return self.sampler.data

    def with_data(self, data: FederatedData) -> "Population":
        return replace(self, sampler=replace(self.sampler, data=data))

    def fingerprint(self) -> dict[str, Any]:
        """Equal for two runs only if they have read the same files."""
        trace = self.sampler.clock.trace
        return self.data.fingerprint() | ({"hash of system.trace": trace.digest} if trace else {})


def load_data(
    config: Config, device: str, previous: PreviousRun | None, notes: Notes, sources: Sources | None
) -> tuple[Config, Source]:
    """The source, and the config with what follows from it and from an earlier start."""
    if (start := previous and previous.checkpoint) and isinstance(config.data, Csv) and config.data.header == "auto":
        header: Any = start.manifest["config"]["data"].get("header") is True or "auto"
        config = replace(config, data=replace(config.data, header=header))
    config = resume.inherit(config, device, previous) if previous else config
    trained = reuse.trained_model(config, previous)
    config, source = read_source(config, notes, not (start and start.is_old), sources, trained)
    config = resolve_defaults(config, notes)
    if previous:
        resume.check_same_training(config, device, previous, notes)
    compatibility.check_task(config, config.algorithm.build(), source.task, notes)
    return config, source


def build_population(config: Config, source: Source, notes: Notes, previous: PreviousRun | None = None) -> Population:
    trained, algorithm = reuse.trained_model(config, previous), config.algorithm.build()
    if previous and previous.trained:
        data = reuse.for_scoring(config, source, previous, notes)
    else:
        data = config.attack.joining(split(config, source, notes, trained), config.seed)
    settle(notes, previous)
    data = config.task.fitted_data(with_final_classes(config, data, source, notes))
    data = replace(data, weights=_weights(config.task, data))
    source_hash = hash_of(*(each for s in source.splits.values() for each in (s.x, s.y, s.client, s.target)))
    drawn = config.clients_per_round or data.population
    require(drawn <= data.population, "clients_per_round", drawn, f"at most the {data.population} clients that train")
    trace = read_trace(config.system.trace, data, notes) if config.system.trace else None
    sampler = Sampler(Clock(config.system, config.seed, trace), data, drawn, isinstance(config.privacy, ClientLevel))
    attackers = config.attack.attackers(data, config.seed)
    if stages := stages_of(config, data):
        for stage in range(len(stages.starts)):  # The stream may object.
            stages.data_of(stage), stages.test_of(stage)
    compatibility.check_components(config, algorithm, sampler)
    reporting = algorithm.cohort_size(drawn, config.system)
    if not config.system.reporting(drawn) and algorithm.has_clients and not sampler.poisson:
        raise ConfigError(
            f"system.stragglers={config.system.stragglers:g}: all {drawn} clients of a round would straggle, and "
            "system.partial_work=drop leaves none to train. Lower it, or say system.partial_work=keep"
        )
    earlier = trained.all_keys if trained else ()
    return Population(sampler, attackers, source_hash, algorithm.has_clients, reporting, earlier)


def _weights(task: TaskChoice, data: FederatedData) -> np.ndarray | None:
    """How much each training sample counts in its step's loss, unless they count alike."""
    loader, found = Loader(replace(data, pads_to="longest"), HOST), []
    for rows in torch.arange(len(data.y)).split(WEIGHED_AT_ONCE):
        if (weights := task.sample_weights(loader.targets(rows))) is None:
            return None
        found.append(weights.float().numpy())
    return amounts if np.ptp(amounts := np.concatenate(found)) else None


def read_source(
    config: Config,
    notes: Notes,
    mends_data: bool = True,
    sources: Sources | None = None,
    trained: Trained | None = None,
) -> tuple[Config, Source]:
    """The source, and the config with the task and the partition that it implies."""
    config = replace(config, model=config.model.located())
    reader, task, partition, language = reader_of(config), config.task, config.partition, config.model.language
    is_private = config.privacy.adds_noise and not reader.public
    encoding = trained.description.encoding if trained else {}
    if (column := getattr(config.stream, "column", None)) and not isinstance(reader, Columns):
        raise ConfigError(f"stream.column={column}: data={reader.name} has no columns. Without one, its order counts")
    count_inputs = functools.cache(config.model.count_inputs)
    purpose = Purpose(
        count_inputs, mends_data, task.name, encoding, is_private, config.model.takes_ids, language, column
    )
    source = replace(sources.read(reader, purpose) if sources else reader.read(purpose), purpose=purpose)
    classes = reader.classes if isinstance(reader, OwnData) else None
    source = reader.unified(source) if isinstance(reader, OwnData) else source
    wanted = task.takes if task.name != "auto" else "classification" if classes else "auto"
    if window := source.encoding.get("window"):
        require(wanted in ("auto", "regression", "custom"), "data.window", window, "null unless the task is regression")
        wanted = "regression" if wanted == "auto" else wanted
    if config.stream.changes and (train := source.splits.get("train")) and train.time is None:
        source = replace(source, splits=source.splits | {"train": replace(train, time=np.arange(len(train.y)))})
    with _with_questions(source.notes):
        task, source = with_labels_read(config, source, wanted)
    notes.extend(source.notes)
    if classes:
        require(source.task == "classification", "data.classes", list(classes), f"null for {source.task}")
        source = with_classes(source, list(classes), "data.classes")
    if trained and "train" in source.splits:
        source = reuse.with_trained_classes(source, trained.description, bool(config.rounds), notes)
    if language and source.task == "classification":
        own = {str(name).lower(): str(name) for name in source.class_labels()}
        if sorted(own) == sorted(theirs := [name.lower() for name in language.labels]):
            source = replace(source, order=tuple(own[name] for name in theirs))
    if isinstance(partition, Auto):
        partition = partition.chosen(
            any(samples.client is not None for samples in source.splits.values()),
            config.algorithm.build().usual_clients,
        )
    return replace(config, task=task, partition=partition, model=config.model.for_task(source.task)), source


def reader_of(config: Config) -> Reader:
    """Texts go through a published model's own tokenizer, unless another is named."""
    if (language := config.model.language) and getattr(config.data, "tokenizer", "") is None:
        return replace(config.data, tokenizer=language.tokenizer)  # type: ignore[call-arg]
    return config.data


def split(config: Config, source: Source, notes: Notes, trained: Trained | None = None) -> FederatedData:
    """Refuses with all the questions that the data has raised. `trained` is the model that the run starts from."""
    reader, seed = config.data, seed_of_partition(config)
    with _with_questions(notes):
        data, is_scaled = federate(source, reader, config.partition, seed, notes), False
        if trained:
            data, is_scaled = reuse.for_first_weights(data, config, trained, notes)
        if source.purpose.is_private:
            private.check_sizes(data, config.model.language is None)
            private.check_classes(data, source, isinstance(config.privacy, DpSgd), notes)
            data = private.without_clients_facts(data, source, reader, not is_scaled, notes)
        if isinstance(reader, Columns) and reader.scaling and source.columns:
            data = private.with_given_scaling(data, source, reader)
    if source.purpose.mends_data and (questions := _starting(notes, QUESTION)):
        raise ConfigError(_listed(questions))
    return data


def settle(notes: Notes, previous: PreviousRun | None) -> None:
    """An older run was never asked, and has trained with its data's faults. It is scored, but can't go on with one."""
    if previous and previous.config is not None and (faults := _starting(notes, FAULT)):
        raise resume.trained_wrongly(previous, "; ".join(faults))
    notes[:] = [re.sub(f"^({QUESTION}|{FAULT})", WARNING, line) for line in notes]


@contextlib.contextmanager
def _with_questions(notes: Sequence[str]) -> Iterator[None]:
    """A refusal in the block also names what else is needed."""
    try:
        yield
    except ConfigError as error:
        error.args = (_listed([*_starting(notes, QUESTION), str(error)]),)
        raise


def _starting(notes: Sequence[str], start: str) -> list[str]:
    return [line.removeprefix(start) for line in dict.fromkeys(notes) if line.startswith(start)]


def _listed(questions: list[str]) -> str:
    if len(questions) == 1:
        return questions[0]
    lines = [f"({number}) {text}." for number, text in enumerate(questions[:MOST_QUESTIONS], 1)]
    return " ".join([f"the data leaves {len(questions)} things open; answers to one key go in one list.", *lines])


def fit_channels(
    config: Config,
    data: FederatedData,
    fit: Callable[[Config, FederatedData, Notes], tuple[nn.Module, FederatedData]],
    notes: Notes,
) -> tuple[nn.Module, FederatedData]:
    """`fit` a model to the data. Pictures whose channels come last stay so for a model that takes them so."""
    if not channels.are_last(data.x):
        return fit(config, data, notes)
    try:
        fitted = fit(config, data, notes)
    except ConfigError as as_given:
        try:
            fitted = fit(config, data.with_channels_first(), notes)
        except ConfigError as moved:
            same = str(moved) == str(as_given)
            raise (moved if same else ConfigError(f"{as_given}. With the channels first, {moved}")) from moved.__cause__
        notes.info(f"the pictures have shape {data.x.shape[1:]}, and the model gets them with their channels first")
    return fitted


def resolve_defaults(config: Config, notes: Notes) -> Config:
    """Fill in the settings that follow from others."""
    schedule, system, usual = config.schedule, config.system, config.algorithm.build().partial_work
    if isinstance(schedule, Cosine) and not schedule.floor and config.rounds > (schedule.rounds or config.rounds):
        notes.warn(f"the cosine schedule ends at round {schedule.rounds}, and later rounds have a learning rate of 0")
    return replace(
        config,
        schedule=replace(schedule, rounds=config.rounds or None) if schedule.rounds is None else schedule,
        system=replace(system, partial_work=usual) if system.partial_work == "auto" else system,
    )
