"""Reading and splitting a job's data, and the population of clients that holds it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from simulator.aggregation.privacy import Gaussian
from simulator.config.config import Config
from simulator.data import channels
from simulator.data.federated import FederatedData, hash_of
from simulator.data.labels import for_task
from simulator.data.masks import IGNORED
from simulator.data.samples import Source
from simulator.data.sources.reader import REVISION, Purpose
from simulator.data.splitting import federate
from simulator.engine.schedules import Cosine
from simulator.errors import ConfigError, require
from simulator.job import compatibility, resume
from simulator.job.resume import PreviousRun
from simulator.job.sources import Sources
from simulator.notes import Notes
from simulator.population.clock import Clock
from simulator.population.sampling import Sampler
from simulator.population.trace import read_trace
from simulator.tasks.implied import implied_task


@dataclass(frozen=True)
class Population:
    sampler: Sampler
    attackers: np.ndarray
    source_hash: str
    """Of the data as it was read, before any split."""
    has_clients: bool
    """Whether they train at all."""
    cluster_size: int
    cohort_size: int
    """How many updates a round usually merges."""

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
    revision = previous.checkpoint.revision if previous and previous.checkpoint else REVISION
    config = resume.inherit(config, device, previous) if previous else config
    config, source = read_source(config, notes, revision, sources)
    config = resolve_defaults(config, notes)
    if previous:
        resume.check_same_training(config, device, previous, notes)
    compatibility.check_task(config, config.algorithm.build(), source.task, notes)
    return config, source


def build_population(config: Config, source: Source, notes: Notes) -> Population:
    data, algorithm = config.task.fitted_data(split(config, source, notes)), config.algorithm.build()
    source_hash = hash_of(*(each for s in source.splits.values() for each in (s.x, s.y, s.client, s.target)))
    drawn = config.clients_per_round or data.population
    require(drawn <= data.population, "clients_per_round", drawn, f"at most the {data.population} clients that train")
    trace = read_trace(config.system.trace, data, notes) if config.system.trace else None
    sampler = Sampler(Clock(config.system, config.seed, trace), data, drawn, isinstance(config.privacy, Gaussian))
    attackers = config.attack.attackers(data, config.seed)
    compatibility.check_components(config, algorithm, sampler)
    if not (reporting := algorithm.cohort_size(drawn, config.system)) and algorithm.has_clients and not sampler.poisson:
        notes.warn("every client straggles and system.partial_work=drop, so the model will never change")
    return Population(sampler, attackers, source_hash, algorithm.has_clients, algorithm.cluster_size, reporting)


def read_source(
    config: Config, notes: Notes, revision: int = REVISION, sources: Sources | None = None
) -> tuple[Config, Source]:
    """The source, and the config with the task that it implies."""
    purpose = Purpose(functools.cache(config.model.count_inputs), revision, task=config.task.name)
    task = config.task
    wanted, ignored = "auto" if task.name == "auto" else task.takes, getattr(task, "ignore_label", IGNORED)
    source = sources.read(config.data, purpose) if sources else config.data.read_for(purpose)
    source = for_task(source, wanted, ignored, has_own_loss=bool(getattr(task, "loss", None)))
    notes.extend(source.notes)
    return replace(config, task=implied_task(task, source.task)), source


def split(config: Config, source: Source, notes: Notes) -> FederatedData:
    seed = config.seed if config.partition.seed is None else config.partition.seed
    return federate(source, config.data, config.partition, seed, notes)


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
            fitted = fit(config, data.with_channels_first(config.data.normalize), notes)
        except ConfigError as moved:
            same = str(moved) == str(as_given)
            raise (moved if same else ConfigError(f"{as_given}. With the channels first, {moved}")) from moved.__cause__
        notes.info(f"the pictures have shape {data.x.shape[1:]}, and the model gets them with their channels first")
        return fitted
    if config.data.normalize:
        notes.warn(
            f"data.normalize standardises each row of pixels, not each channel, since the model takes pictures of "
            f"shape {data.x.shape[1:]} as they are. To go by channel, save x.transpose(0, 3, 1, 2)"
        )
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
