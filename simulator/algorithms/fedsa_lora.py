"""FedSA-LoRA: Guo et al., "Selective Aggregation for Low-Rank Adaptation in Federated Learning" (arXiv 2410.01463).

Both factors of each adapter train. Only A is averaged; B, and whatever else is trainable, stays with the client. So
there is no global model.
"""

from dataclasses import replace

from simulator import Algorithm, Federation, Models, SetupContext, State, option
from simulator.algorithms.adapters import adapters_of
from simulator.algorithms.personalised import Personalised


@option("algorithm=fedsa_lora")
class FedSaLora(Personalised):
    refuses = dict.fromkeys(("privacy",), "saves each client's own B, which would get no noise")

    def fitted(self, context: SetupContext) -> Algorithm:
        context.without_global_model(self.name)
        shared = {each.a for each in adapters_of(context.module, self.name)}
        return self.keeping(context, [name for name in context.weights_of("") if name not in shared])

    def models(self, fed: Federation, state: State) -> Models:
        return replace(super().models(fed, state), global_model="none")
