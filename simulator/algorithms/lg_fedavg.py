"""LG-FedAvg: Liang et al., "Think Locally, Act Globally" (arXiv 2001.01523).

FedPer reversed: each client keeps its body, and only the heads are averaged. So there is no global model.

Departure: the paper first trains a whole model by FedAvg. `init_weights` starts from such a run.
"""

from dataclasses import replace

from simulator import Algorithm, Federation, Models, SetupContext, State, option
from simulator.algorithms.personalised import PersonalHead


@option("algorithm=lg_fedavg")
class LgFedAvg(PersonalHead):
    refuses = dict.fromkeys(("privacy",), "saves each client's own body, which would get no noise")

    def fitted(self, context: SetupContext) -> Algorithm:
        context.without_global_model(self.name)
        head = context.weights_of(context.head(self.head))
        return self.keeping(context, [name for name in context.weights_of("") if name not in head])

    def models(self, fed: Federation, state: State) -> Models:
        return replace(super().models(fed, state), global_model="none")
