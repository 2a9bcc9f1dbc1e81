"""From a config to a job that trains or scores: all that can be loaded, checked and decided before any rank starts."""

import sys
from dataclasses import replace

import torch

from simulator.choices import import_from
from simulator.config import saved, schema
from simulator.config.config import Config
from simulator.data.checks.copies import trained_keys
from simulator.data.tables.columns import Columns
from simulator.errors import ConfigError, needs_memory
from simulator.job import limits
from simulator.job.attacks import check_attack
from simulator.job.data import build_population, load_data
from simulator.job.effects import changed_settings, check_effects
from simulator.job.execution import plan_execution
from simulator.job.identity import named_in
from simulator.job.job import Job
from simulator.job.model import load_first_weights, set_up_model
from simulator.job.privacy import keep_private
from simulator.job.resume import PreviousRun, check_same_model, continued_identity, hinting_at_moves
from simulator.job.reuse import record_of
from simulator.job.sending import Parcel
from simulator.job.sources import Sources
from simulator.models.building import within_memory
from simulator.notes import Notes
from simulator.runs.trained import Trained
from simulator.runtime.devices import Devices
from simulator.runtime.memory import host_memory
from simulator.tasks.implied import OtherTask


def prepare(config: Config, previous: PreviousRun | None = None, sources: Sources | None = None) -> Job:
    """Raises ConfigError for whatever would make the run fail or mean nothing."""
    notes = previous.notes if previous else []
    try:
        return _prepare(config, previous, Notes(notes), sources)
    except OtherTask as other:
        config, notes = replace(config, task=other.task), [*notes, str(other)]
    return _prepare(config, previous, Notes(notes), sources)


def _prepare(config: Config, previous: PreviousRun | None, notes: Notes, sources: Sources | None) -> Job:
    checkpoint = previous.checkpoint if previous else None
    limits.check_settings(config)
    import_from(config.code_dir, config.live)
    made_by = continued_identity(config, previous, notes)
    torch.set_num_threads(config.threads)
    devices = Devices.find(config.device, config.device_list, notes)
    config = replace(config, model=config.model.located(devices.kind))
    config.precision.check(devices)
    if config.nprocs != "auto":
        devices.check_room(config.nprocs)
    settings = changed_settings(config)
    with needs_memory("the data", limits.data_advice(config), ConfigError), hinting_at_moves(config, bool(previous)):
        config, source = load_data(config, devices.kind, previous, notes, sources)
        population = build_population(config, source, notes, previous)
    splits = {name: samples.client is not None for name, samples in source.splits.items()}
    del source
    with within_memory(sys.maxsize if config.model.language else host_memory(), limits.model_advice(config)):
        config, population, model = set_up_model(config, population, previous, notes)
    if previous:
        check_same_model(config, model.module, model.first.hash, previous, notes)
    check_attack(config, population, notes)
    config = keep_private(config, population.data, model.module, splits, notes)
    with needs_memory("the model", limits.model_advice(config), ConfigError):
        config, execution = plan_execution(config, model, population.cohort_size, devices, previous, notes)
        limits.check_round(config, population, execution)
        first = load_first_weights(config, model, checkpoint, notes)
    settings = check_effects(config, settings, model, population.sampler.clock, splits, notes)
    # It holds for one command, and is not saved for the next.
    accepts_changes, config = config.accept_changes, replace(config, accept_changes=False)
    if config.live is not None:
        named = [*named_in(config), *(own["_target_"] for own in config.callbacks.values())]
        config = replace(config, live=Parcel(config.live, named, config.world_size is None))
    return Job(config, devices, population, first, execution, settings, notes, checkpoint, made_by, accepts_changes)


def prepare_scoring(config: Config, run: PreviousRun) -> Job:
    try:
        return prepare(config, run)
    except ConfigError as error:
        own_error = error
    try:
        trained = trained_of(run, with_keys=True)
    except ConfigError as error:
        if str(error) == str(own_error):
            raise
        raise ConfigError(
            f"{run.path} has no record of its training samples, so scoring other data takes its own too: {error}"
        ) from None
    reader = replace(config.data, split_by=None) if isinstance(config.data, Columns) else config.data
    return prepare(replace(config, data=reader), replace(run, trained=trained))


def trained_of(run: PreviousRun, with_keys: bool = False) -> Trained:
    """What the run's folder doesn't record is found by reading the run's data again."""
    trained = Trained.of_run(run.path)
    if trained and (trained.keys is not None or not with_keys):
        return trained
    job = prepare(schema.build(saved.for_scoring([], run.path)), run)
    return replace(trained or record_of(job.config, job.data, ()), keys=trained_keys(job.data))
