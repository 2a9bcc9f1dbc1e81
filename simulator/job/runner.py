"""From a job to one rank's engine."""

import torch
from torch import nn

from simulator.algorithms.algorithm import Algorithm
from simulator.choices import Custom, import_from
from simulator.engine.captured.lane import Capturing
from simulator.engine.captured.trainer import CapturedTrainer, LaneTrainer
from simulator.engine.loader import Loader
from simulator.engine.serial import SerialTrainer
from simulator.engine.splits import Splits
from simulator.engine.stacked.trainer import StackedTrainer
from simulator.engine.trainer import Trainer
from simulator.engine.weights import Layout
from simulator.federation import packing
from simulator.federation.client_state import ClientStore
from simulator.federation.federation import Federation
from simulator.federation.pipeline import UpdatePipeline
from simulator.job.job import Job, fitted_algorithm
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
    group.together(lambda: config.precision.check_claimed(device, config.engine != "serial"), interruptible=False)
    module = job.module()
    first = Layout(module).copy()
    algorithm = fitted_algorithm(config, job.data, module, lambda _: None)
    Layout(module).load(first)
    config.task.move_to(device)
    data = config.attack.poisoned(job.data, job.attackers)
    trainer = _trainer(job, module.to(device), Loader(data, device))
    fed = Federation(
        seed=config.seed,
        sampler=job.sampler,
        schedule=config.schedule,
        server=config.server,
        pipeline=UpdatePipeline(config.attack, job.attackers, config.compression, config.privacy, config.aggregator),
        planner=job.planner,
        packer=job.packer,
        trainer=trainer,
        splits=Splits(job.data, trainer.loader, packing.samples_a_pass(job.packer.cost, device.type == "cpu")),
        clients=ClientStore(group, config.state_memory),
        group=group,
        stopwatch=Stopwatch(device),
    )
    return fed, algorithm


def _trainer(job: Job, module: nn.Module, loader: Loader) -> Trainer:
    config, execution = job.config, job.execution
    parts = module, config.task, config.local, config.precision, loader
    has_users_code = isinstance(config.algorithm, Custom) or getattr(config.task, "loss", None) or config.callbacks
    capturing = Capturing(execution.captures, config.capture is True, bool(has_users_code))
    if execution.stacking is None:
        return LaneTrainer(*parts, capturing) if execution.engine == "lanes" else SerialTrainer(*parts)
    if execution.captures:
        return CapturedTrainer(*parts, execution.stacking, execution.pack_size, capturing)
    return StackedTrainer(*parts, execution.stacking)
