"""What combines with what. What makes no sense is refused with its reason, and never ignored."""

from pathlib import Path
from typing import Literal

import numpy as np

from simulator.components.dp_sgd import DpSgd
from simulator.components.privacy import ClientLevel
from simulator.components.rules.secure_sum import SecureSum
from simulator.config.config import Config
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError, require
from simulator.interface import Algorithm, Component
from simulator.notes import Notes
from simulator.population.clock import Clock
from simulator.population.sampling import Sampler
from simulator.population.selection import Selection
from simulator.runs import callbacks
from simulator.tasks.pooled_scores import pooled_scores

ON_UPDATES: tuple[Component, ...] = ("server", "weighting", "aggregator", "privacy", "compression", "attack")
CLASHES: dict[tuple[Component, Component], str] = {
    ("aggregator", "privacy"): "the accountant assumes the exact sum of the clipped updates",
    ("selection", "privacy"): "the accountant assumes that clients join by chance",
    ("over_selection", "privacy"): "the accountant assumes that no client's place depends on another's",
    ("selection", "dp_sgd"): "losses get no noise",
    ("stream", "dp_sgd"): "the accountant assumes that a client's samples stay the same",
    ("compression", "secure_sum"): "only whole vectors of integers can be masked",
}


def check_task(config: Config, algorithm: Algorithm, offered: str, notes: Notes) -> None:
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
    if task.views and (algorithm.is_personal or config.eval.finetune.epochs or config.eval.metrics):
        raise ConfigError(
            f"task={task.name}: scores one global backbone, "
            "so it takes no personalised algorithm, eval.finetune or eval.metrics"
        )


def note_shared_batches(config: Config, notes: Notes) -> None:
    """For central training on several ranks."""
    if config.task.mixes_samples:
        notes.info("under DDP each rank has a part of the batch, so a loss that mixes samples depends on nprocs")
    if config.task.name == "simclr":
        notes.warn("under DDP a sample's negatives are those of its own rank, so the loss depends on nprocs")


def check_watchers(config: Config, data: FederatedData, notes: Notes) -> None:
    """Refuse extra scores, early stopping and callbacks that can't work."""
    pooled_scores(config.eval.pooled, config.task, data, notes)
    callbacks.check(config.callbacks)
    if config.task.views:
        config.probe.augmentation(data)
    if metric := config.early_stop.metric:
        require(config.eval.every, "eval.every", 0, "at least 1 with early_stop.metric")
        if "val" not in data.held_out and metric.startswith(("val/", "personal/val_")):
            raise ConfigError(f"early_stop.metric={metric}: there is no validation data. Set data.val_fraction")


def components_in_use(config: Config, clock: Clock) -> dict[Component, str]:
    """By the component's name, the setting that asks for it."""
    system, aggregator, attack = config.system, config.aggregator, config.attack
    absence = "client_dropout" if system.client_dropout else "availability" if system.availability < 1 else "trace"
    components: dict[Component, tuple[object, str]] = {
        "server": (not config.server.is_plain, "server"),
        "aggregator": (not aggregator.is_mean, f"aggregator={aggregator.name}"),
        "secure_sum": (isinstance(aggregator, SecureSum), f"aggregator={aggregator.name}"),
        "stream": (config.stream.changes, f"stream={config.stream.name}"),
        "server_update": (getattr(aggregator, "needs_server_data", False), f"aggregator={aggregator.name}"),
        "weighting": (not aggregator.by_samples, "aggregator.weighting"),
        "privacy": (isinstance(config.privacy, ClientLevel), f"privacy={config.privacy.name}"),
        "dp_sgd": (isinstance(config.privacy, DpSgd), f"privacy={config.privacy.name}"),
        "selection": (isinstance(config.selection, Selection), f"selection={config.selection.name}"),
        "compression": (config.compression.is_lossy, f"compression={config.compression.name}"),
        "attack": (attack.falsifies, f"attack={attack.name}"),
        "label_flip": (attack.flips_labels or attack.uses("poison"), f"attack={attack.name}"),
        "absence": (system.client_dropout or clock.has_absences, f"system.{absence}"),
        "deadline": (system.deadline, "system.deadline"),
        "over_selection": (system.over_selection, "system.over_selection"),
    }
    return {component: setting for component, (is_set, setting) in components.items() if is_set}


def check_components(config: Config, algorithm: Algorithm, sampler: Sampler) -> None:
    """Refuse a component that the algorithm or another component has no place for."""
    clock, drawn, population = sampler.clock, sampler.clients_per_round, sampler.data.population
    name, components, system = config.algorithm.name, components_in_use(config, clock), config.system
    refused = dict(algorithm.refuses)
    if not algorithm.has_server_step:
        refused |= dict.fromkeys(ON_UPDATES, "takes no server step")
    if not algorithm.has_clients:
        refused |= dict.fromkeys(("selection", "dp_sgd"), "has no clients that train")
    if getattr(config.selection, "needs_global_model", False) and (config.task.views or not algorithm.has_global_model):
        refused.setdefault("selection", "has no whole global model with a loss for clients to report")
    if not algorithm.has_global_model:
        refused.setdefault("server_update", "has no whole global model for the server to train")
    for (one, other), reason in CLASHES.items():
        if one in components and other in components:
            raise ConfigError(f"{components[one]}: can't be combined with {components[other]}, since {reason}")
    if unfit := [components[each] for each in config.forget.refuses if each in components]:
        raise ConfigError(f"{unfit[0]}: can't be combined with forget={config.forget.name}. Retraining takes it")
    shares_samples = config.data.server_fraction or getattr(config.attack, "outsiders", False)
    if shares_samples and config.forget.name != "none":
        raise ConfigError(
            f"forget={config.forget.name}: under data.server_fraction or attack.outsiders, others hold some of the "
            "leavers' samples, and would go on training on them"
        )
    if "dp_sgd" in components:
        require(not config.local.run_on, "local.run_on", "true", "false under dp_sgd, whose samples join by chance")
    for component, setting in components.items():
        if component in refused:
            raise ConfigError(f"{setting}: can't be combined with algorithm={name}, which {refused[component]}")
    if "privacy" in components and config.task.views:
        raise ConfigError(
            f"{components['privacy']}: can't be combined with task={config.task.name}, "
            "which has BatchNorm in its projector"
        )
    if "privacy" in components and clock.has_absences and not system.deadline:
        raise ConfigError(
            f"{components['privacy']}: if clients may be offline, it needs system.deadline as every round's length. "
            "Otherwise one client's data would move the clock, and so decide who else takes part"
        )
    lacks_classes = config.task.views or (config.attack.flips_labels and config.task.takes != "classification")
    if "label_flip" in components and lacks_classes:
        raise ConfigError(
            f"{components['label_flip']}: can't be combined with task={config.task.name}, which trains on no classes"
        )
    if algorithm.has_clients:
        fits = drawn < population or not system.over_selection
        require(fits, "system.over_selection", system.over_selection, "given with clients_per_round below all clients")
        config.aggregator.check_cohort(algorithm.cohort_size(drawn, system), bool(config.data.server_fraction))


def check_model(config: Config, data: FederatedData, has_clients: bool, needs_pairs: bool) -> None:
    """`needs_pairs` if the model has BatchNorm."""
    require(
        config.local.batch_size > 1 or not needs_pairs, "local.batch_size", 1, "at least 2 for a model with BatchNorm"
    )
    if needs_pairs and (np.diff(data.offsets).max() if has_clients else len(data.seen_rows)) < 2:
        raise ConfigError(
            "no step can be taken: a model with BatchNorm needs two samples, and there is one to train on"
        )


def check_command(command: Literal["probe", "detect"], config: Config, run: Path) -> None:
    """Refuse a run whose algorithm has no single model for the command."""
    algorithm, chosen = config.algorithm.build(), f"{run}: algorithm={config.algorithm.name}"
    if command == "detect" and algorithm.is_personal:
        raise ConfigError(f"{chosen} has a detector for each client, not one for all")
    if command == "probe" and (algorithm.is_personal or algorithm.architecture(config.model) is not config.model):
        raise ConfigError(f"{chosen} has no single backbone to probe").by_all()
