"""Whether each setting that differs from its default can act: as the config tells, and as the rounds have shown."""

from dataclasses import dataclass, field
from typing import Any

import torch

from simulator.algorithms.fedavg import FedAvg
from simulator.config.compose import with_new_defaults
from simulator.config.config import GROUPS, Config, differences, to_dict
from simulator.config.keys import OPEN
from simulator.data.federated import FederatedData
from simulator.engine.local import LocalConfig
from simulator.engine.step.loss_scales import HALVINGS
from simulator.errors import ConfigError, Diverged
from simulator.federation.stats import Event, RoundStats
from simulator.job.model import TrialModel
from simulator.notes import Notes
from simulator.population.clock import Clock

# The keys that need an event in some round, and why they had no effect without one.
EVENTS: dict[Event, tuple[str, str]] = {
    "momentum": ("local.momentum", "each client takes one step, with a fresh optimiser"),
    "server step": ("server", "the algorithm doesn't call fed.step"),
    "server data": ("data.server_fraction", "nothing uses the server's samples, which the clients now lack"),
    "selection": ("selection", "the algorithm chooses its clients itself"),
    "weighting": ("aggregator.weighting", "the algorithm takes no mean by samples"),
    "updates": (
        " ".join([*(f"attack={name}" for name in GROUPS["attack"]), "compression"]),
        "the algorithm doesn't read the Update's result. A Gather holds what honest clients would send; "
        "Update(..., each=True) gives each update as it arrives",
    ),
    "merged update": (
        " ".join([*(f"aggregator={name}" for name in GROUPS["aggregator"]), "privacy=gaussian privacy=ftrl"]),
        "the algorithm doesn't read the Update's result",
    ),
}


# If the first round changes the model without one of these, the figure would be that of another experiment.
ESSENTIAL: tuple[Event, ...] = ("server step", "selection", "updates", "merged update")


@dataclass(frozen=True)
class Facts:
    """What start-up knows of a run. Each section of the config judges its own keys by it, in `without_effect`."""

    config: Config
    data: FederatedData
    clock: Clock
    splits: dict[str, bool]
    """The source's own, and whether each names its clients."""
    has_clients: bool
    most_steps: int
    """That a client takes in a fit."""
    central: LocalConfig | None
    """Of what trains under DDP."""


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


def check_effects(
    config: Config, settings: list[str], model: TrialModel, clock: Clock, splits: dict[str, bool], notes: Notes
) -> list[str]:
    """Warn of those `settings` that can't act, and return the others."""
    algorithm, central = model.algorithm, model.algorithm.central(config.local, model.module)
    fits = algorithm.workload().fits if isinstance(algorithm, FedAvg) else (None,)
    steps = max(model.planner.with_epochs(epochs).most_steps for epochs in fits or (None,))
    run = Facts(config, model.planner.data, clock, splits, algorithm.has_clients, steps, central and central[0])
    sections = (each for each in (config, *vars(config).values()) if hasattr(each, "without_effect"))
    for reasons in [*(each.without_effect(run) for each in sections), model.idle] if config.rounds else ():
        for keys, reason in reasons.items():
            if reason and (idle := among(settings, keys)):
                notes.warn(no_effect(idle, str(reason)))
                settings = [each for each in settings if each not in idle]
    return settings


@dataclass
class Activity:
    """What has happened in the rounds since this start of a run. Every rank has one, and they agree."""

    settings: list[str]
    is_first_start: bool
    events: set[Event] = field(default_factory=set)
    steps: int = 0
    skipped_steps: int = 0
    up: int = 0
    down: int = 0
    rounds_without_step: int = 0
    """In a row, in which a loss scale has skipped every step."""

    def add(self, number: int, stats: RoundStats, before: dict[str, Any], after: dict[str, Any]) -> None:
        """A round, with the server's state around it. Raises if the run shouldn't go on."""
        is_first, skipped = self.is_first_start and not self.steps, stats.metrics.get("train/skipped_steps", 0)
        self.events |= stats.events
        self.up, self.down = self.up + stats.metrics["bytes/up"], self.down + stats.metrics["bytes/down"]
        self.steps, self.skipped_steps = self.steps + stats.steps, self.skipped_steps + skipped
        if stats.steps or skipped:
            self.rounds_without_step = 0 if stats.steps else self.rounds_without_step + 1
        if self.rounds_without_step > HALVINGS:
            raise self._overflowing(f"round {number}: for {self.rounds_without_step} rounds")
        for event in ESSENTIAL if is_first and stats.steps else ():
            keys, reason = EVENTS[event]
            idle = event not in self.events and among(self.settings, keys)
            if idle and not all(torch.equal(w, after["model"][name]) for name, w in before["model"].items()):
                raise ConfigError(f"round {number}: {no_effect(idle, reason)}").by_all()

    def judge(self, notes: Notes) -> None:
        """After the last round."""
        if not self.is_first_start:
            return  # The rounds before may have seen any event.
        if self.skipped_steps and not self.steps:
            raise self._overflowing("in the whole run")
        if self.skipped_steps > self.steps:
            total = self.skipped_steps + self.steps
            notes.warn(f"{self.skipped_steps:,} of {total:,} steps overflowed in float16, and were skipped")
        if not self.steps:
            notes.warn("no client has taken a step")
            return
        if self.up and not self.down:
            notes.warn("bytes/down is 0. If clients get anything from the server, count it with pack.receive")
        if "honest copies" in self.events and (parts := among(self.settings, EVENTS["updates"][0])):
            notes.warn(
                f"the algorithm gathers its clients' weights beside the Update, where {parts[0]} doesn't act on them"
            )
        for event, (keys, reason) in EVENTS.items():
            if event not in self.events and (idle := among(self.settings, keys)):
                notes.warn(no_effect(idle, reason))

    def _overflowing(self, when: str) -> Diverged:
        advice = "precision=bf16" if "data.normalize" in self.settings else "data.normalize=true, or precision=bf16"
        return Diverged(f"{when}, every step has overflowed in float16 and been skipped. Try {advice}")
