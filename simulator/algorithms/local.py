"""The baseline without communication: each client trains a model of its own, in the rounds for which it is drawn."""

from dataclasses import replace

from simulator import Algorithm, Federation, Models, SetupContext, State, option
from simulator.algorithms.personalised import Personalised


@option("algorithm=local")
class LocalOnly(Personalised):
    has_server_step = False

    def fitted(self, context: SetupContext) -> Algorithm:
        context.without_global_model(self.name)
        return self.keeping(context, context.weights_of(""))

    def models(self, fed: Federation, state: State) -> Models:
        return replace(super().models(fed, state), global_model="none")
