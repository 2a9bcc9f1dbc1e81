"""Whether a config's task and watchers fit its data, and the settings that follow from others."""

from collections.abc import Callable
from dataclasses import replace

from simulator.algorithms.algorithm import Algorithm
from simulator.config.config import Config
from simulator.data.federated import FederatedData
from simulator.data.labels import for_task
from simulator.data.sources.reader import Source
from simulator.data.splitting import federate
from simulator.engine.schedules import Cosine
from simulator.errors import ConfigError, require
from simulator.runs import callbacks
from simulator.tasks import implied_task
from simulator.tasks.pooled_scores import pooled_scores

Note = Callable[[str], None]


def read_source(config: Config, note: Note) -> tuple[Config, Source]:
    """The source, and the config with the task that it implies."""
    source = for_task(config.data.read(), "auto" if config.task.name == "auto" else config.task.takes)
    for line in source.notes:
        note(line)
    return replace(config, task=implied_task(config.task, source.task)), source


def split(config: Config, source: Source, note: Note) -> FederatedData:
    seed = config.seed if config.partition.seed is None else config.partition.seed
    return federate(source, config.data, config.partition, seed, note)


def check_task(config: Config, algorithm: Algorithm, offered: str, note: Note) -> None:
    """Refuse a task that the algorithm, the data or a setting doesn't fit. The data is for the task `offered`."""
    task, chosen = config.task, f"algorithm={config.algorithm.name}"
    if algorithm.task not in (None, task.name):
        raise ConfigError(f"task={task.name}: {chosen} trains only task={algorithm.task}")
    if task.takes != offered:
        unfit = chosen if algorithm.task else f"task={task.name}"
        raise ConfigError(f"{unfit}: can't train on data={config.data.name}, which is for {offered}")
    config.model.check_task(offered)
    smoothing = config.local.label_smoothing
    require(
        task.smooths_labels or not smoothing,
        "local.label_smoothing",
        smoothing,
        f"0 with task={task.name} or task.loss",
    )
    if not task.views:
        return
    if algorithm.is_personal or config.eval.finetune.epochs or config.eval.metrics:
        raise ConfigError(
            f"task={task.name}: scores one global backbone, "
            "so it takes no personalised algorithm, eval.finetune or eval.metrics"
        )
    if not algorithm.has_clients and task.name == "simclr":
        note("warning: under DDP a sample's negatives are those of its own rank, so the loss depends on nprocs")


def check_watchers(config: Config, data: FederatedData, note: Note) -> None:
    """Refuse extra scores, early stopping and callbacks that can't work."""
    pooled_scores(config.eval.pooled, config.task.name, data, note)
    callbacks.check(config.callbacks)
    if config.task.views:
        config.probe.augmentation(data)
    if metric := config.early_stop.metric:
        require(config.eval.every, "eval.every", 0, "at least 1 with early_stop.metric")
        if "val" not in data.held_out and not metric.startswith("train/"):
            raise ConfigError(f"early_stop.metric={metric}: there is no validation data. Set data.val_fraction")


def resolve_defaults(config: Config, note: Note) -> Config:
    """Fill in the settings that follow from others."""
    schedule, system, usual = config.schedule, config.system, config.algorithm.build().partial_work
    if isinstance(schedule, Cosine) and not schedule.floor and config.rounds > (schedule.rounds or config.rounds):
        note(f"warning: the cosine schedule ends at round {schedule.rounds}, and later rounds have rate 0")
    return replace(
        config,
        schedule=replace(schedule, rounds=config.rounds or None) if schedule.rounds is None else schedule,
        system=replace(system, partial_work=usual) if system.partial_work == "auto" else system,
    )
