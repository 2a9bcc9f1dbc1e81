"""Whether each setting that differs from its default can act. `watch.py` has those that only the rounds can tell."""

from dataclasses import dataclass

from simulator.algorithms.fedavg import FedAvg
from simulator.config.compose import with_new_defaults
from simulator.config.config import GROUPS, Config, differences, to_dict
from simulator.config.keys import OPEN
from simulator.data.federated import FederatedData
from simulator.engine.local import LocalConfig
from simulator.job.model import TrialModel
from simulator.notes import Notes
from simulator.population.clock import Clock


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
