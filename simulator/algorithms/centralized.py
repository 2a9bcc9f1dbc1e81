"""The baseline without federation: one model on all clients' training samples, under DistributedDataParallel.

A round is one epoch, at the schedule's learning rate. The optimiser's state carries over from one to the next.
"""

from dataclasses import replace

from torch import nn

from simulator import Algorithm, Federation, LocalConfig, State, Weights, option


@option("algorithm=centralized")
class Centralized(Algorithm):
    has_clients = has_server_step = False

    def central(self, local: LocalConfig, module: nn.Module) -> tuple[LocalConfig, nn.Module]:
        return replace(local, epochs=1), module

    def init(self, fed: Federation, model: Weights) -> State:
        return {"model": model}

    def round(self, fed: Federation, state: State) -> State:
        return fed.central.train(state)
