"""An algorithm is its round, in straight-line code that every rank runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from simulator.choices import Choice
from simulator.engine.federation import Federation, State
from simulator.engine.weights import Weights


@dataclass(frozen=True)
class Algorithm(Choice, ABC):
    """It keeps nothing between rounds but the state that it returns, and changes no state in place."""

    partial_work: ClassVar[Literal["keep", "drop"]] = "keep"
    """What `system.partial_work=auto` means for this method."""

    def init(self, fed: Federation, model: Weights) -> State:
        return {
            "model": model,
            "server": fed.server.init({name: model[name] for name in fed.trainer.layout.parameters}),
        }

    @abstractmethod
    def round(self, fed: Federation, state: State) -> State: ...
