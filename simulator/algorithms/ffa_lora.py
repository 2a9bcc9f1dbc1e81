"""FFA-LoRA: Sun, Li, Li and Ding, "Improving LoRA in Privacy-preserving Federated Learning" (arXiv 2403.12313).

Each adapter's A stays at the random start that all clients share, and only B is trained and averaged. So the mean of
the adapters is the mean of their products B A, also under noise. Whatever else is trainable is averaged as usual.
"""

from torch import nn

from simulator import FedAvg, option
from simulator.algorithms.adapters import adapters_of


@option("algorithm=ffa_lora")
class FfaLora(FedAvg):
    def change_module(self, module: nn.Module) -> None:
        for adapter in adapters_of(module, self.name):
            module.get_parameter(adapter.a).requires_grad_(False)
