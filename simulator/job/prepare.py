"""From a config to a job: all that can be loaded, checked and decided before any rank starts."""

import torch

from simulator.choices import import_from
from simulator.config.config import Config
from simulator.job.data import build_population, load_data
from simulator.job.execution import plan_execution
from simulator.job.job import Job
from simulator.job.model import load_first_weights, set_up_model
from simulator.job.resume import PreviousRun
from simulator.notes import Notes
from simulator.runtime.devices import Devices


def prepare(config: Config, previous: PreviousRun | None = None) -> Job:
    """Raises ConfigError for whatever would make the run fail or mean nothing."""
    notes, checkpoint = Notes(previous.notes if previous else ()), previous.checkpoint if previous else None
    import_from(config.code_dir, config.live)
    torch.set_num_threads(config.threads)
    devices = Devices.find(config.device, config.device_list, notes)
    config.precision.check(devices)
    if config.nprocs != "auto":
        devices.check_room(config.nprocs)
    config, source = load_data(config, devices.kind, previous, notes)
    population = build_population(config, source, notes)
    del source
    config, population, model = set_up_model(config, population, previous, notes)
    config, execution = plan_execution(config, model, population.cohort_size, devices, checkpoint, notes)
    return Job(
        config, devices, population, load_first_weights(config, model, checkpoint, notes), execution, notes, checkpoint
    )
