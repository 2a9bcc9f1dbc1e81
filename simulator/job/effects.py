"""Whether each setting that differs from its default can act. `watch.py` has those that only the rounds can tell."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from simulator.config.compose import with_new_defaults
from simulator.config.config import GROUPS, Config, differences, to_dict
from simulator.config.keys import OPEN
from simulator.data.augment.augmentation import listed
from simulator.data.partitions.partition import LEAST_CAPPED
from simulator.engine.plan import Planner
from simulator.engine.schedules import Step
from simulator.job.data import Population
from simulator.notes import Notes
from simulator.population.cohort import Cohort


@dataclass(frozen=True)
class Facts:
    """What start-up knows of a run, besides its config."""

    population: Population
    splits: dict[str, bool]
    """The source's own, and whether each names its clients."""
    planner: Planner
    central: nn.Module | None
    """What trains under DDP."""

    @property
    def uploads_images(self) -> bool:
        return self.central is not None and any(isinstance(layer, nn.Conv2d) for layer in self.central.modules())

    @property
    def most_steps(self) -> int:
        """That a client takes in a round."""
        largest = np.diff(self.planner.data.offsets).argmax(0, keepdims=True)
        return int(self.planner.step_counts(Cohort.without_stragglers(largest))[0][0])


class Need(NamedTuple):
    keys: str
    """A section stands for all its keys, and a group for its choice too."""
    is_met: Callable[[Any, Facts], object]
    """Of the config."""
    otherwise: str


def _augments(step: str) -> Callable[[Any, Facts], bool]:
    return lambda c, _: any(step in listed(getattr(part, "augment", "none")) for part in (c.data, c.task, c.probe))


def _untraced(column: str) -> Callable[[Any, Facts], bool]:
    return lambda _, facts: not (trace := facts.population.sampler.clock.trace) or column not in trace.columns


def _leaf_form(*forms: str) -> Callable[[Any, Facts], bool]:
    return lambda c, facts: c.data.name != "leaf" or facts.population.data.encoding.get("form") in forms


def _draws_data(c: Any, facts: Facts) -> object:
    holds_out = c.data.val_fraction or c.data.server_fraction
    holds_out = holds_out or ("test" not in facts.splits and getattr(c.data, "test_fraction", 0))
    return holds_out or c.data.name in ("synthetic", "rendered_text", "shapes")


NEEDS = [
    Need(
        "clients_per_round system local.epochs local.steps engine pack_size",
        lambda _, facts: facts.population.has_clients,
        "a round of this algorithm is one epoch on all data",
    ),
    Need("sweep", lambda *_: False, "this is no sweep"),  # A sweep takes it out of its jobs' configs.
    Need("local.epochs", lambda c, _: c.local.steps is None, "local.steps takes its place"),
    Need("local.decay_biases", lambda c, _: _decays(c), "there is no weight decay"),
    Need(
        "system.stragglers",
        lambda c, facts: facts.most_steps > 1 or c.system.partial_work == "drop" or _has_longer_fits(c),
        "each client's work is one step, which a straggler finishes too",
    ),
    Need("system.period", lambda _, facts: facts.population.sampler.clock.has_absences, "clients are always online"),
    *(
        Need(f"system.{column} system.{column}_spread", _untraced(column), f"system.trace gives the {column}")
        for column in ("speed", "bandwidth", "availability")
    ),
    Need(
        "schedule.rounds",
        lambda c, _: (
            c.schedule.name == "cosine" or c.schedule.rounds == c.rounds or getattr(c.privacy, "epsilon", None)
        ),
        "it is for schedule=cosine and privacy.epsilon",
    ),
    Need(
        "schedule=step schedule.every schedule.gamma",
        lambda c, _: not isinstance(c.schedule, Step) or c.schedule.every < c.rounds,
        "the run ends before the learning rate first drops",
    ),
    Need("aggregator.weighting", lambda _, facts: not facts.population.sampler.poisson, "privacy weighs all alike"),
    Need("privacy.clip_lr privacy.count_noise", lambda c, _: c.privacy.quantile is not None, "the clip is fixed"),
    Need("attack.rounds", lambda c, _: min(c.attack.rounds) <= c.rounds, "the run ends before any of them"),
    Need("data.crop_padding", _augments("crop"), "data.augment has no crop"),
    Need("data.crop_area", _augments("resized_crop"), "data.augment has no resized_crop"),
    Need("data.mixup_alpha", _augments("mixup"), "data.augment has no mixup"),
    Need("data.test_fraction", lambda _, facts: "test" not in facts.splits, "the data has a test split of its own"),
    Need("data.seed", _draws_data, "no samples are generated or held out at random"),
    Need(
        "data.positive",
        lambda c, _: {"auroc", "auprc", "f1"} & {*c.eval.metrics, *c.task.pooled},
        "no score in eval.metrics uses it",
    ),
    Need("data.size data.channels", lambda _, facts: facts.population.data.x.ndim == 4, "the data has no pictures"),
    Need("data.length data.tokenizer", lambda c, _: getattr(c.data, "text", True), "data.text names no column"),
    Need("data.shape", lambda _, facts: not facts.population.data.encoding, "the samples are not numbers"),
    Need("data.size", _leaf_form("pictures"), "the samples name no pictures"),
    Need("data.length", _leaf_form("posts", "comments"), "the samples are not whole posts or comments"),
    Need("data.vocabulary", _leaf_form("posts", "comments", "rows of words"), "the samples are not words"),
    Need(
        "partition.min_size",
        lambda c, _: not getattr(c.partition, "capped", False) or c.partition.min_size >= LEAST_CAPPED,
        f"partition.capped gives each client at least {LEAST_CAPPED} samples",
    ),
    Need("data.alpha data.beta", lambda c, _: not getattr(c.data, "iid", False), "data.iid is true"),
    Need(
        "partition.seed",
        lambda c, facts: c.partition.name != "natural" or c.partition.unseen or not all(facts.splits.values()),
        "nothing about the data's own clients is drawn",
    ),
    Need("partition.groups partition.classes", lambda c, _: c.partition.uniform < 1, "partition.uniform is 1"),
    Need("model.groups", lambda c, _: getattr(c.model, "norm", "group") == "group", "model.norm is not group"),
    Need("model.pretrained", lambda c, _: c.init_weights is None, "init_weights takes its place"),
    Need("algorithm.ramp", lambda c, _: getattr(c.algorithm, "cotraining", 1), "algorithm.cotraining is 0"),
    Need(
        "algorithm.staleness",
        lambda c, _: c.aggregator.name != "fltrust" or c.aggregator.mixing is not None or c.aggregator.bucketing,
        "aggregator=fltrust gives all updates one length",
    ),
    Need(
        "algorithm.server_blocks",
        lambda c, facts: not getattr(c.algorithm, "server_target", None) and facts.uploads_images,
        "only the built-in server for feature maps has blocks",
    ),
    Need(
        "eval.finetune eval.metrics partition.test_samples",
        lambda c, facts: facts.population.data.held_out or c.eval.metrics == ("dissimilarity",),
        "there is no test or validation data",
    ),
    Need("probe", lambda c, _: c.task.views, "only a self-supervised run, or `fedstack probe`, trains a probe"),
    Need("early_stop", lambda c, _: c.early_stop.metric, "early_stop.metric is not set"),
]


def _has_longer_fits(config: Any) -> bool:
    return any((getattr(config.algorithm, key, None) or 1) > 1 for key in ("head_epochs", "personal_epochs"))


def _decays(config: Any) -> object:
    return config.local.weight_decay or getattr(config.algorithm, "server_weight_decay", 0)


def changed_settings(config: Config) -> list[str]:
    """Each choice, as GROUP=NAME, and each key that differs from its default."""
    values = to_dict(config)
    usual, defaults = (
        with_new_defaults({}),
        with_new_defaults({group: {"name": values[group]["name"]} for group in GROUPS}),
    )
    choices = [f"{group}={values[group]['name']}" for group in GROUPS if values[group]["name"] != usual[group]["name"]]
    # A saved config has what its run decided in place of each open choice, and that is no setting of the user's.
    is_saved = config.engine != "auto" and config.pack_size != "auto" and config.system.partial_work != "auto"
    return choices + [key for key, _, _ in differences(values, defaults, OPEN if is_saved else ())]


def among(settings: list[str], keys: str) -> list[str]:
    return [
        each
        for each in settings
        if any(f"{each}.".replace("=", ".").startswith(f"{key}.".replace("=", ".")) for key in keys.split())
    ]


def no_effect(settings: list[str], reason: str) -> str:
    return f"{' and '.join(settings)} {'has' if len(settings) == 1 else 'have'} no effect, since {reason}"


def check_needs(config: Config, settings: list[str], facts: Facts, notes: Notes) -> list[str]:
    """Warn of those `settings` that can't act, and return the others."""
    for keys, is_met, reason in NEEDS if config.rounds else ():
        if (idle := among(settings, keys)) and not is_met(config, facts):
            notes.warn(no_effect(idle, reason))
            settings = [each for each in settings if each not in idle]
    return settings
