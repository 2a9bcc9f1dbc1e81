"""FedGKT: He, Annavaram and Avestimehr, "Group Knowledge Transfer: Federated Learning of Large CNNs at the Edge"
(arXiv 2007.14513).

No weights are averaged. Each client trains a small model of its own on CE + alpha * KD(its logits, the server's), and
uploads each sample's features after the stem, its logits and its label. The server trains a large model on those
features with CE + server_alpha * KD(its logits, the client's), and returns its own logits. Both keep their optimisers.

Departures: logits are keyed by sample, and computed in evaluation mode on samples that are not augmented; the server
distils by default; clients start untrained; the server's learning rate follows the schedule, not the test accuracy.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from simulator import (
    Algorithm,
    Batch,
    ConfigError,
    Count,
    Federation,
    Gather,
    LocalConfig,
    Models,
    NotNegative,
    Pack,
    Positive,
    SetupContext,
    State,
    Weights,
    batch_norms,
    derived,
    option,
    output_of,
    require,
)
from simulator.algorithms.personalised import PERSONAL


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KD for each sample [B]: T^2 * KL(softmax(teacher / T) || softmax(student / T))."""
    own, wanted = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher.detach()))
    return temperature**2 * (wanted.exp() * (wanted - own)).sum(1)


class _Server(NamedTuple):
    module: nn.Module
    local: LocalConfig
    shape: torch.Size
    """Of one sample's features."""
    logits: tuple[int, int]
    """The rows of the data, and the classes."""


@option("algorithm=fedgkt")
class FedGkt(Algorithm):
    temperature: Positive
    alpha: NotNegative
    cut: str | None
    """The layer whose output is uploaded. By default, the end of a built-in model's stem."""
    server_alpha: NotNegative
    server_blocks: Count
    server_target: str | None
    server_epochs: int
    server_batch_size: int
    server_optimizer: Literal["sgd", "adam", "adamw"]
    server_lr: float
    server_momentum: float
    server_nesterov: bool
    server_amsgrad: bool
    server_weight_decay: float
    server: _Server = derived()

    has_server_step, is_personal, task = False, True, "classification"
    refuses = dict.fromkeys(
        ("deadline", "over_selection"), "has no rule for a client that is late for one of its phases"
    )
    refuses |= {"dp_sgd": "sends each sample's features"}
    has_global_model = False

    def fitted(self, context: SetupContext) -> Algorithm:
        epochs = context.evaluation.finetune.epochs
        require(not epochs, "eval.finetune.epochs", epochs, "0 for fedgkt, whose server relies on the clients' stems")
        context.without_global_model(self.name)
        floor = getattr(context.schedule, "floor", 0)
        require(floor <= self.server_lr, "schedule.floor", floor, f"at most algorithm.server_lr={self.server_lr} too")
        own = {key: getattr(self, f"server_{key}") for key in vars(context.local) if hasattr(self, f"server_{key}")}
        try:
            local = replace(context.local, **own, steps=None, accumulate=1)
        except ConfigError as error:
            raise ConfigError(str(error).replace("local.", "algorithm.server_")) from None
        cut, features, logits = context.features(self.cut)
        server = context.server_model(features, logits.shape[1], self.server_target, self.server_blocks)
        fits = self.server_batch_size > 1 or not batch_norms(server)
        require(fits, "algorithm.server_batch_size", 1, "at least 2 for a server with BatchNorm")
        if self.server_target or features.dim() != 4:
            context.no_effect("algorithm.server_blocks", "only the built-in server for feature maps has blocks")
        return replace(
            self, cut=cut, server=_Server(server, local, features.shape[1:], (context.rows, logits.shape[1]))
        )

    def central(self, local: LocalConfig, module: nn.Module) -> tuple[LocalConfig, nn.Module]:
        return self.server.local, self.server.module

    def init(self, fed: Federation, model: Weights) -> State:
        """`model` is what every client starts from. The server's `logits` are by row of the data."""
        return {
            "model": model,
            "central": fed.central.init(),
            "logits": torch.zeros(self.server.logits, device=fed.device),
        }

    def round(self, fed: Federation, state: State) -> State:
        cohort, features, classes = fed.sample(), self.server.shape.numel(), self.server.logits[1]

        def work(pack: Pack) -> dict[str, Any]:
            taught = pack.state.get("taught", torch.zeros((), device=fed.device))
            pack.receive(state["logits"], counted=False)  # Each gets only its own samples', which is counted below.
            weights = pack.fit(
                pack.state.get(PERSONAL, state["model"]),
                loss=self._client_loss,
                extras={"logits": state["logits"]},
                client_extras={"taught": taught},
                optimizer="optimizer",
            )
            pack.state.set(PERSONAL, weights)
            pack.state.set("taught", torch.ones_like(taught))
            pack.count_pass(lambda module, x, _: module(x), weights)  # For the uploads, which are computed below.
            pack.count(up=pack.sizes * (4 * (features + classes) + 8), down=pack.sizes * 4 * classes)
            # The ranks pass the small models around, and each computes the uploads that it will train on.
            return {"weights": Gather(weights, counted=False)}

        if not (out := fed.exchange(cohort, work)):
            return state
        with fed.central.uploads(cohort, out["weights"], str(self.cut)) as uploads:

            def server_loss(module: nn.Module, batch: Batch) -> Tensor:
                logits, teacher = module(batch.x), uploads.outputs[batch.rows]
                return batch.loss(logits) + self.server_alpha * distillation(logits, teacher, self.temperature)

            central = fed.central.train(state["central"], uploads, server_loss)
            replies = uploads.apply(fed.central.module(central), self.server_batch_size)
        return {**state, "central": central, "logits": state["logits"].index_copy(0, uploads.rows, replies)}

    def _client_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        logits = module(batch.x)
        kd = batch.mixed(lambda _, rows: distillation(logits, batch.extras["logits"][rows], self.temperature))
        return batch.loss(logits) + self.alpha * batch.extras["taught"] * kd

    def models(self, fed: Federation, state: State) -> Models:
        server, task = fed.central.module(state["central"]), fed.task

        def scores(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            features, logits = output_of(module, str(self.cut), x)
            return task.scores(server(features), y) | {"client_accuracy": task.scores(logits, y)["accuracy"]}

        return Models(state["model"], lambda pack: pack.state.get(PERSONAL, state["model"]), "none", scores, server)
