"""FedGKT: He, Annavaram and Avestimehr, "Group Knowledge Transfer: Federated Learning of Large CNNs at the Edge"
(arXiv 2007.14513).

No weights are averaged. Each client trains a small model of its own on CE + alpha * KD(its logits, the server's), and
uploads each sample's features after the stem, its logits and its label. The server trains a large model on those
features with CE + server_alpha * KD(its logits, the client's), and returns its own logits. Both keep their optimisers.

Departures: logits are keyed by sample, and computed in evaluation mode on samples that are not augmented; the server
distils by default; clients start untrained; the server's learning rate follows the schedule, not the test accuracy.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from simulator import randomness
from simulator.algorithms.algorithm import MULTI_PHASE_REFUSALS, Algorithm, SetupContext
from simulator.algorithms.personalised import PERSONAL
from simulator.engine.batches import Batch
from simulator.engine.central import Pool, most_ranks
from simulator.engine.local import LocalConfig
from simulator.engine.weights import Layout, Weights, on_device
from simulator.errors import ConfigError, require
from simulator.evaluation.evaluator import Models
from simulator.federation.federation import Federation
from simulator.federation.messages import Gather, Message
from simulator.federation.pack import Pack
from simulator.federation.server_step import State
from simulator.federation.server_training import Uploads, train_centrally
from simulator.models.parts import find_cut, output_of
from simulator.models.servers import server_model


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KD for each sample [B]: T^2 * KL(softmax(teacher / T) || softmax(student / T))."""
    own, wanted = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher.detach()))
    return temperature**2 * (wanted.exp() * (wanted - own)).sum(1)


class _Server(NamedTuple):
    module: nn.Module
    local: LocalConfig
    shape: torch.Size
    """Of one sample's features."""
    outputs: int


@dataclass(frozen=True)
class FedGkt(Algorithm):
    temperature: float
    alpha: float
    cut: str | None
    """The layer whose output is uploaded. By default, the end of a built-in model's stem."""
    server_alpha: float
    server_blocks: int
    server_target: str | None
    server_epochs: int
    server_batch_size: int
    server_optimizer: Literal["sgd", "adam", "adamw"]
    server_lr: float
    server_momentum: float
    server_nesterov: bool
    server_amsgrad: bool
    server_weight_decay: float

    has_server_step, is_personal, task = False, True, "classification"
    refuses = MULTI_PHASE_REFUSALS | {"dp_sgd": "sends each sample's features"}
    has_global_model = False
    _server: ClassVar[_Server]
    """Set by `fitted`."""

    def __post_init__(self) -> None:
        require(self.temperature > 0, "algorithm.temperature", self.temperature, "above 0")
        for key, least in {"alpha": 0, "server_alpha": 0, "server_blocks": 1}.items():
            require(getattr(self, key) >= least, f"algorithm.{key}", getattr(self, key), f"at least {least}")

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
        cut, features, logits = find_cut(context.module, context.x, self.cut or context.architecture.stem)
        server = server_model(self.server_target, self.server_blocks, features, logits.shape[1], context.seed)
        fits = most_ranks(local, server, context.task)
        require(fits, "algorithm.server_batch_size", 1, "at least 2 for a server with BatchNorm")
        fitted = replace(self, cut=cut)
        object.__setattr__(fitted, "_server", _Server(server, local, features.shape[1:], logits.shape[1]))
        return fitted

    def central(self, local: LocalConfig, module: nn.Module) -> tuple[LocalConfig, nn.Module]:
        return self._server.local, self._server.module

    def init(self, fed: Federation, model: Weights) -> State:
        """`model` is what every client starts from. The server's `logits` are by row of the data."""
        logits = torch.zeros(len(fed.data.y), self._server.outputs, device=fed.device)
        central = {"model": Layout(on_device(self._server.module, fed.device)).copy()}
        return {"model": model, "central": central, "logits": logits}

    def round(self, fed: Federation, state: State) -> State:
        cohort, server = fed.sample(), self._server

        def work(pack: Pack) -> dict[str, Message]:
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
            pack.count_pass(lambda module, x, _: module(x), weights)  # For the uploads, which `export` computes.
            samples = pack.sizes
            pack.count(
                up=samples * (4 * (server.shape.numel() + server.outputs) + 8), down=samples * 4 * server.outputs
            )
            # The ranks pass the small models around, and each computes the uploads that it will train on.
            return {"weights": Gather(weights, counted=False)}

        if not (out := fed.exchange(cohort, work)):
            return state
        rows = fed.splits.rows_of_each("train", cohort.clients)
        with Uploads(sum(map(len, rows)), server.shape, fed.group, fed.device, fed.clients.megabytes) as uploads:
            teacher = uploads.from_all_ranks(lambda: self.export(fed, out["weights"], rows, uploads))

            def server_loss(module: nn.Module, batch: Batch) -> Tensor:
                logits = module(batch.x)
                return batch.loss(logits) + self.server_alpha * distillation(
                    logits, teacher[batch.rows], self.temperature
                )

            pool = Pool(uploads, np.arange(len(teacher)), sharded=True)
            central = train_centrally(
                fed, server.module.to(fed.device), server.local, state["central"], pool, server_loss
            )
            replies = uploads.from_all_ranks(lambda: self._reply(fed, self._loaded(fed, central), uploads))
        places = torch.from_numpy(np.concatenate(rows)).to(fed.device)
        return {**state, "central": central, "logits": state["logits"].index_copy(0, places, replies)}

    def _client_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        logits = module(batch.x)
        kd = batch.mixed(lambda _, rows: distillation(logits, batch.extras["logits"][rows], self.temperature))
        return batch.loss(logits) + self.alpha * batch.extras["taught"] * kd

    @torch.no_grad()
    def export(self, fed: Federation, weights: Weights, rows: list[np.ndarray], uploads: Uploads) -> list[Tensor]:
        """Fill `uploads` with this rank's share of each client's `rows`, and return the clients' logits for them."""
        module, first, found = fed.trainer.module.eval(), 0, []
        for member, own in enumerate(rows):
            fed.trainer.layout.load({name: stack[member].to(fed.device) for name, stack in weights.items()})
            randomness.seed_globals(randomness.key(fed.seed, "export", fed.round, member), fed.device)
            for x, y in fed.splits.chunks("train", own[(fed.group.rank - first) % fed.group.size :: fed.group.size]):
                features, logits = output_of(module, str(self.cut), x)
                uploads.append(features, y)
                found.append(logits)
            first += len(own)
        return found

    @torch.no_grad()
    def _reply(self, fed: Federation, server: nn.Module, uploads: Uploads) -> list[Tensor]:
        return [server(features) for features in uploads.chunks(self.server_batch_size)]

    def _loaded(self, fed: Federation, central: State) -> nn.Module:
        server = self._server.module.to(fed.device).eval()
        Layout(server).load(central["model"])
        return server

    def models(self, fed: Federation, state: State) -> Models:
        server, task = self._loaded(fed, state["central"]), fed.trainer.task

        def scores(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            features, logits = output_of(module, str(self.cut), x)
            return task.scores(server(features), y) | {"client_accuracy": task.scores(logits, y)["accuracy"]}

        return Models(state["model"], lambda pack: pack.state.get(PERSONAL, state["model"]), "none", scores, server)
