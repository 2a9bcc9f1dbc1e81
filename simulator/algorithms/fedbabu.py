"""FedBABU: Oh, Kim and Yun, "FedBABU: Towards Enhanced Representation for Federated Image Classification"
(arXiv 2106.06042).

FedAvg on the body alone. The head keeps the random start that all clients share, so it is never sent. Each client then
fine-tunes the whole model, which is `eval.finetune`.
"""

from dataclasses import replace

from simulator import Algorithm, FedAvg, Pack, SetupContext, Weights, Workload, derived, option


@option("algorithm=fedbabu")
class FedBabu(FedAvg):
    head: str | None
    body: list[str] = derived()

    shared = ("head",)

    def fitted(self, context: SetupContext) -> Algorithm:
        if not context.evaluation.finetune.epochs and not context.task.views:
            context.note("fedbabu's personal scores are those before fine-tuning; its paper has eval.finetune.epochs=5")
        fixed = context.weights_of(context.head(self.head))
        return replace(self, body=[name for name in context.weights_of("") if name not in fixed])

    def workload(self) -> Workload:
        return Workload(self.body)

    def update(self, pack: Pack, model: Weights) -> Weights:
        pack.receive([w for name, w in model.items() if name not in self.body], counted=False)
        update = pack.update(model, only=self.body)
        return {name: update[name] for name in self.body}
