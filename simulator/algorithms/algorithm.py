"""An algorithm is its round, in straight-line code that every rank runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import nn

from simulator.choices import Choice, Custom
from simulator.engine.federation import Federation, State
from simulator.engine.local import Local
from simulator.engine.weights import Weights
from simulator.errors import ConfigError


@dataclass(frozen=True)
class Algorithm(Choice, ABC):
    """It keeps nothing between rounds but the state that it returns, and changes no state in place."""

    partial_work: ClassVar[Literal["keep", "drop"]] = "keep"
    """What `system.partial_work=auto` means for this method."""
    has_clients: ClassVar[bool] = True
    """Whether clients train at all."""
    has_server_step: ClassVar[bool] = True
    """Whether it calls `fed.step`. If not, a server optimiser is refused."""

    def build(self) -> "Algorithm":
        return self

    def central(self, local: Local, module: nn.Module) -> tuple[Local, nn.Module] | None:
        """The settings and the model of whatever it trains under DDP, given the clients'."""
        return None

    def init(self, fed: Federation, model: Weights) -> State:
        return {
            "model": model,
            "server": fed.server.init({name: model[name] for name in fed.trainer.layout.parameters}),
        }

    @abstractmethod
    def round(self, fed: Federation, state: State) -> State: ...


@dataclass(frozen=True)
class CustomAlgorithm(Custom):
    def build(self) -> Algorithm:
        algorithm = self.instantiate("algorithm")
        if not isinstance(algorithm, Algorithm):
            raise ConfigError(
                f"algorithm._target_={self._target_}: gave a {type(algorithm).__name__}, not an Algorithm"
            )
        return algorithm
