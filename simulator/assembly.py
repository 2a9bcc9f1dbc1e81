"""From a job to one rank's engine."""

import torch

from simulator.algorithms.algorithm import Algorithm
from simulator.choices import import_from
from simulator.engine import packs
from simulator.engine.client_state import ClientStore
from simulator.engine.federation import Federation
from simulator.engine.loader import Loader
from simulator.engine.serial import SerialTrainer
from simulator.engine.splits import Splits
from simulator.engine.stacked.trainer import StackedTrainer
from simulator.engine.updates import Route
from simulator.engine.weights import Layout
from simulator.job import Job, fitted_algorithm
from simulator.runtime.group import Group
from simulator.runtime.memory import keep_freed_memory
from simulator.runtime.profiler import Stopwatch


def federation(job: Job, group: Group) -> tuple[Federation, Algorithm]:
    """Take this rank's device and set up the engine on it."""
    config = job.config
    import_from(config.code_dir, config.live)
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    device = job.devices.claim(group.local_rank)
    job.devices.platform.set_deterministic(config.deterministic)
    group.connect(device, config.timeout)
    group.together(lambda: config.precision.check_claimed(device, job.liberties is not None), interruptible=False)
    module = job.module()
    first = Layout(module).copy()
    algorithm = fitted_algorithm(config, job.data, module, lambda _: None)
    Layout(module).load(first)
    config.task.move_to(device)
    data = config.attack.poisoned(job.data, job.attackers)
    parts = module.to(device), config.task, config.local, config.precision, Loader(data, device)
    trainer = StackedTrainer(*parts, job.liberties) if job.liberties else SerialTrainer(*parts)
    fed = Federation(
        seed=config.seed,
        sampler=job.sampler,
        schedule=config.schedule,
        server=config.server,
        route=Route(config.attack, job.attackers, config.compression, config.privacy, config.aggregator),
        planner=job.planner,
        packer=job.packer,
        trainer=trainer,
        splits=Splits(job.data, trainer.loader, packs.chunk_size(job.packer.cost, device.type == "cpu")),
        clients=ClientStore(group, config.state_memory),
        group=group,
        stopwatch=Stopwatch(device),
    )
    return fed, algorithm
