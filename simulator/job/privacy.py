"""Privacy for a job: its noise, and keeping epsilon true of the saved model, for which only noised steps read data."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.components.dp_sgd import DpSgd
from simulator.components.ftrl import Ftrl
from simulator.components.privacy import ClientLevel
from simulator.config.config import Config
from simulator.custom import HOST, seeded
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors, cloned, count_of, picked
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError
from simulator.notes import Notes
from simulator.tasks.classification import Classification
from simulator.tasks.task import TaskChoice
from simulator.torch_internals import tree_leaves, tree_map_only

IF_PUBLIC = "If the data is a public benchmark, add data.public=true"
# The trial of a loss takes a sample of each of so many classes, and so many more at random, in batches of this size.
CLASSES, OTHERS, BATCH = 64, 16, 4
TOLERANCE, LOSS_TOLERANCE = 0.02, 2e-6


def keep_private(
    config: Config, data: FederatedData, module: nn.Module, splits: dict[str, bool], notes: Notes
) -> Config:
    """`splits` are the source's own, and whether each names its clients. `module` is one that may be spoilt."""
    privacy = config.privacy
    if config.rounds and isinstance(privacy, DpSgd):
        _check_each_sample_counts_alone(config.task, data, module)
    if config.data.public or not privacy.adds_noise:
        return config
    if config.rounds:
        _check_early_stop(config, has_own_validation=splits.get("val") is False and not config.data.val_fraction)
        _check_attack(config)
    if not (isinstance(config.task, Classification) and config.task.class_weights == "balanced"):
        return config
    if not len(rows := data.server_rows):
        raise ConfigError(
            f"task.class_weights=balanced: would count the clients' labels, which privacy={privacy.name} doesn't "
            "cover. Give a weight for each class, as in task.class_weights=[1,4], or let the server count its own "
            f"samples, with data.server_fraction=0.05. {IF_PUBLIC}"
        )
    notes.info(f"privacy: the classes' weights come from the server's {len(rows):,} samples")
    servers = replace(data, rows=rows, offsets=np.array([0, len(rows)]), unseen=rows[:0])
    return replace(config, task=config.task.fitted(servers))


def _check_early_stop(config: Config, has_own_validation: bool) -> None:
    """Validation samples that are no client's are not protected, so their scores may choose the model."""
    metric = config.early_stop.metric
    if metric and not (has_own_validation and metric.startswith("val/")):
        raise ConfigError(
            f"early_stop.metric={metric}: would choose the model by the clients' data, which "
            f"privacy={config.privacy.name} doesn't cover. Set early_stop.metric=null, or use a val/ score on a "
            f"validation split that comes with the data and names no clients. {IF_PUBLIC}"
        )


def _check_attack(config: Config) -> None:
    attack = config.attack
    if getattr(attack, "outsiders", False):
        raise ConfigError(
            f"attack.outsiders=true: they copy the clients' samples, so epsilon would not hold. {IF_PUBLIC}"
        )
    forges = attack.uses("forge") and isinstance(
        config.privacy, ClientLevel
    )  # DP-SGD's updates have their noise by then.
    if forges or attack.name == "backdoor":
        seen = "the honest clients' updates" if forges else "the largest value of all clients' data"
        raise ConfigError(
            f"attack={attack.name}: its attackers see {seen} without noise, "
            f"so epsilon would not hold. Choose another attack. {IF_PUBLIC}"
        )


def _check_each_sample_counts_alone(task: TaskChoice, data: FederatedData, module: nn.Module) -> None:
    """DP-SGD shows the model and the loss one sample at a time. A batch's gradient must be their mean or their sum."""
    rows, loader, was_training = data.seen_rows, Loader(data, HOST), module.training
    of_classes = np.unique(data.y[rows], return_index=True)[1][:CLASSES]
    places = np.concatenate([of_classes, randomness.generator(0, "trial").choice(len(rows), OTHERS)])
    module.eval()
    for start in range(0, len(places), BATCH):
        x, y = loader.fetch(loader.index(rows[places[start : start + BATCH]]))
        with seeded(0), torch.enable_grad():
            together, again = (_gradient(task, module, x, y) for _ in range(2))
            if not _is_near(again, together):
                continue  # It draws random numbers, and nothing can be compared.
            try:
                alone = sum(_gradient(task, module, *picked((x, y), [row])) for row in range(count_of(y)))
            except Exception:
                alone = torch.zeros_like(together)
            is_mixed = task.has_users_loss and _loss_reads_others(task, module(cloned(x)), y)
        if is_mixed or not (_is_near(alone / count_of(y), together) or _is_near(alone, together)):
            culprit = f"the model or {setting}" if (setting := getattr(task, "loss_setting", "")) else "the model"
            raise ConfigError(
                f"privacy=dp_sgd: takes each sample's gradient alone, but {culprit} mixes the samples of a batch. "
                "A sample's loss must not depend on the others. To weigh classes, use task.class_weights=[1,4], or "
                "a loss with reduction='none'. privacy=gaussian takes any loss"
            )
    module.train(was_training)


def _loss_reads_others(task: TaskChoice, output: Any, y: Tensor) -> bool:
    """Whether the first sample's gradient changes with the others. It shows a term too small for the whole gradient."""

    def of_first(rows: Tensor) -> Tensor:
        own = tree_map_only(Tensor, lambda t: t.detach()[rows] if t.shape[:1] == rows.shape else t.detach(), output)
        tensors = [t for t in tree_leaves(own) if isinstance(t, Tensor) and t.shape[:1] == rows.shape]
        leaves = [t.requires_grad_() for t in tensors if t.is_floating_point()]
        with seeded(0):
            loss = task.losses(tree_map_only(Tensor, torch.clone, own), picked(y, rows)).mean()
        found = torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
        return torch.cat([torch.zeros(1), *(each[0].flatten() for each in found)])

    among_others, among_copies = of_first(rows := torch.arange(count_of(y))), of_first(rows * 0)
    return bool((among_others - among_copies).norm() > LOSS_TOLERANCE * among_others.norm())


def _gradient(task: TaskChoice, module: nn.Module, x: Tensors, y: Tensor) -> Tensor:
    if (loss := task.losses(module(cloned(x)), y).mean()).requires_grad:
        loss.backward()
    trained = [p for p in module.parameters() if p.requires_grad]
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in trained])
    module.zero_grad()
    return gradient


def _is_near(one: Tensor | float, other: Tensor) -> bool:
    return bool((one - other).norm() <= TOLERANCE * other.norm() + 1e-6)


def calibrate_privacy(config: Config, drawn: int, population: int, notes: Notes) -> Config:
    """Work out the noise, and refuse to spend past a budget."""
    planned = config.schedule.rounds or 1
    if not isinstance(privacy := config.privacy.fitted(drawn, population, planned), ClientLevel):
        return config
    if (multiplier := privacy.update_multiplier(drawn)) != privacy.multiplier:
        notes.info(f"privacy: beside the count for adaptive clipping, the updates get noise multiplier {multiplier:g}")
    if (epsilon := privacy.spent(config.rounds)) is None:
        notes.warn("without noise there is no privacy, so epsilon is null")
    else:
        notes.info(
            f"privacy: noise multiplier {privacy.multiplier:g} {privacy.assumption} "
            f"gives epsilon {epsilon:.4g} at delta {privacy.delta:g} after {config.rounds} rounds"
        )
    if epsilon is not None and privacy.delta >= 1 / population:
        notes.warn(
            f"privacy.delta={privacy.delta:g} is at least 1 / {population:,} clients, which allows a client's data "
            f"to be given away whole, whatever epsilon is. Set it well below {1 / population:.2g}"
        )
    if isinstance(privacy, Ftrl) and config.rounds * drawn > population * privacy.participations:
        raise ConfigError(
            f"rounds={config.rounds}: every client will have joined {privacy.participations:,} times before that, the "
            f"most that privacy=ftrl accounts for. Start a new run with rounds={config.rounds}"
        )
    if privacy.epsilon and config.rounds > planned and (epsilon is None or epsilon > privacy.epsilon):
        raise ConfigError(
            f"rounds={config.rounds}: would spend more than privacy.epsilon={privacy.epsilon:g}, since the noise is "
            f"set to last for schedule.rounds={planned}. Keep to rounds={planned}, or start a new run with "
            f"rounds={config.rounds} schedule.rounds={config.rounds}"
        )
    return replace(config, privacy=privacy)


def check_dp_sgd(config: Config, privacy: DpSgd, data: FederatedData, keeps_statistics: bool, notes: Notes) -> None:
    """Refuse whatever lets a sample act beyond its own clipped gradient."""
    obstacles = {
        "a model with BatchNorm or other buffers that training changes. Try model.norm=group": keeps_statistics,
        f"task={config.task.name}, whose loss mixes samples": config.task.mixes_samples or config.task.views,
        "data.augment=mixup, which puts a sample into two gradients": "mixup" in data.augmentation.names,
        "a dynamic loss scale, whose skipped steps tell of the samples": config.precision.scaling == "dynamic",
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        raise ConfigError(f"privacy=dp_sgd: can't be combined with {found[0]}")
    if not privacy.noise_multiplier:
        notes.warn("without noise there is no privacy, so epsilon is null")
    elif privacy.delta >= 1 / (most := int(np.diff(data.offsets).max())):
        notes.warn(
            f"privacy.delta={privacy.delta:g} is at least 1 / {most:,} samples of the largest client, which allows a "
            "sample to be given away whole, whatever epsilon is"
        )
