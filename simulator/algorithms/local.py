"""The baseline without communication: each client trains a model of its own, in the rounds for which it is drawn."""

from dataclasses import dataclass, replace

from simulator.algorithms.algorithm import Algorithm, SetupContext
from simulator.algorithms.personalised import Personalised
from simulator.evaluation.evaluator import Models
from simulator.federation.federation import Federation
from simulator.federation.server_step import State


@dataclass(frozen=True)
class LocalOnly(Personalised):
    has_server_step = False

    def fitted(self, context: SetupContext) -> Algorithm:
        context.without_global_model(self.name)
        return self

    def personal_names(self, fed: Federation) -> list[str]:
        return list(fed.trainer.layout.shapes)

    def models(self, fed: Federation, state: State) -> Models:
        return replace(super().models(fed, state), global_model="none")
