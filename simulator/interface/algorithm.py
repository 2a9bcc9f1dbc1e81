"""An algorithm is its round, in straight-line code that every rank runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import nn

from simulator.choices import Choice, Custom, option
from simulator.engine.local import LocalConfig
from simulator.engine.weights import Weights
from simulator.errors import ConfigError
from simulator.evaluation.evaluator import Models
from simulator.federation.federation import Federation
from simulator.federation.server_step import State
from simulator.interface.context import SetupContext
from simulator.models.architecture import Architecture
from simulator.population.system import SystemConfig

Component = Literal[
    "server", "weighting", "aggregator", "privacy", "compression", "attack", "label_flip",
    "dp_sgd", "selection", "server_update", "absence", "deadline", "over_selection",
]  # fmt: skip


@dataclass(frozen=True)
class Algorithm(Choice, ABC):
    """A federated method. It keeps nothing between rounds but the state that it returns, and changes none in place."""

    partial_work: ClassVar[Literal["keep", "drop"]] = "keep"
    """What `system.partial_work=auto` means. No built-in method changes it, so that all are compared alike."""
    has_clients: ClassVar[bool] = True
    """Whether clients train at all."""
    has_server_step: ClassVar[bool] = True
    """Whether its clients send an `Update` for `fed.step`. If not, the components that act on one are refused."""
    refuses: ClassVar[Mapping[Component, str]] = {}
    """Why it can't be combined with some components."""
    has_own_loss: ClassVar[bool] = True
    """Whether it may give `pack.fit` a loss, which can be stacked only by vmap."""
    is_personal: ClassVar[bool] = False
    """Whether each client has a model of its own."""
    has_global_model: ClassVar[bool] = True
    """Whether `state["model"]` is the whole of what clients start from, and worth scoring."""
    task: ClassVar[str | None] = None
    """The one task that it can train, if it can't train any."""
    keeps_features: ClassVar[bool] = False
    """Whether a narrower model gives its head as many features as the whole does."""

    def build(self) -> "Algorithm":
        return self

    def change_module(self, module: nn.Module) -> None:
        """Change each newly built module in place, as by freezing some parameters."""

    def fitted(self, context: SetupContext) -> "Algorithm":
        """The algorithm that will run, with whatever it must look up. An unfit setting is a ConfigError."""
        return self

    def init(self, fed: Federation, model: Weights) -> State:
        parameters = {name: model[name] for name in fed.parameters}
        return {"model": model, "server": fed.server.init(parameters)}

    @abstractmethod
    def round(self, fed: Federation, state: State) -> State: ...

    def models(self, fed: Federation, state: State) -> Models:
        """What to score and to save."""
        return Models(state["model"])

    # The rest is for the few methods that change what is trained, or by whom.

    def architecture(self, chosen: Architecture) -> Architecture:
        """What the clients train, given the config's `model`."""
        return chosen

    def cohort_size(self, drawn: int, system: SystemConfig) -> int:
        """How many updates a round usually merges."""
        return system.reporting(drawn)

    def central(self, local: LocalConfig, module: nn.Module) -> tuple[LocalConfig, nn.Module] | None:
        """The settings and the model of whatever it trains under DDP, given the clients'."""
        return None


@option("algorithm=custom")
class CustomAlgorithm(Custom):
    def build(self) -> Algorithm:
        algorithm = self.instantiate("algorithm")
        if not isinstance(algorithm, Algorithm):
            raise ConfigError(
                f"algorithm._target_={self._target_}: gave a {type(algorithm).__name__}, not an Algorithm"
            )
        return algorithm
