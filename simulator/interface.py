"""What an algorithm extends, and what it is told at start-up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor, nn

from simulator.choices import Choice, Custom, option
from simulator.components.rules.aggregator import AggregatorChoice
from simulator.custom import seeded
from simulator.data.federated import FederatedData
from simulator.data.tensors import Tensors, tensors_of
from simulator.engine.batches.plan import Planner
from simulator.engine.counting.cut import Crossing, crossing
from simulator.engine.local import LocalConfig
from simulator.engine.schedules import Schedule
from simulator.engine.trainer import smallest_batch
from simulator.engine.weights import Layout, Weights
from simulator.errors import ConfigError, require
from simulator.evaluation.evaluator import EvalConfig, Models
from simulator.federation.federation import Federation
from simulator.federation.server_step import State
from simulator.models.architecture import Architecture
from simulator.models.narrowing import narrowed
from simulator.models.networks.servers import server_model
from simulator.models.parts import find_cut, find_feature_head, find_head, layers_up_to
from simulator.population.clock import SystemConfig
from simulator.population.graphs import Graph, make_graph
from simulator.tasks.task import TaskChoice

Component = Literal[
    "server", "weighting", "aggregator", "privacy", "compression", "attack", "label_flip",
    "dp_sgd", "selection", "server_update", "absence", "deadline", "over_selection", "secure_sum", "stream",
]  # fmt: skip


@dataclass(frozen=True)
class SetupContext:
    """What an algorithm is about to run on."""

    module: nn.Module
    """The clients' model, on the CPU."""
    x: Tensors
    """A few samples for it."""
    architecture: Architecture
    task: TaskChoice
    data: FederatedData
    clients_per_round: int
    schedule: Schedule
    local: LocalConfig
    system: SystemConfig
    evaluation: EvalConfig
    aggregator: AggregatorChoice
    seed: int
    note: Callable[[str], None]
    warn: Callable[[str], None]
    """These add a line to the log, or a warning."""
    no_effect: Callable[[str, str], None]
    """Takes a key and the reason why it can't act. If the user has set that key, they are warned."""
    y: Tensors
    """The targets of `x`."""

    @property
    def clients(self) -> int:
        """How many may train and have samples."""
        return len(self.data.trainers)

    @property
    def server_samples(self) -> int:
        return len(self.data.server_rows)

    @property
    def rows(self) -> int:
        """How many the data has, which `batch.rows` number."""
        return len(self.data.y)

    @property
    def classes(self) -> int:
        return len(self.data.labels)

    @property
    def is_augmented(self) -> bool:
        return bool(self.data.augmentation.names)

    @property
    def target_bytes(self) -> int:
        """Of one sample."""
        return sum(tensor[0].nbytes for tensor in tensors_of(self.y))

    @property
    def most_steps(self) -> int:
        """That any client takes in a fit of the usual length."""
        return Planner(self.data, self.local, smallest_batch(self.module, self.task) > 1).most_steps

    def head(self, name: str | None = None, takes_features: bool = False) -> str:
        """The name of the model's head: `name` once checked, or else the last linear layer that `forward` calls."""
        return (find_feature_head if takes_features else find_head)(self.module, self.x, name)

    def weights_of(self, layer: str | nn.Module) -> list[str]:
        return Layout(self.module).names_in([self.module.get_submodule(layer) if isinstance(layer, str) else layer])

    def cut(self, name: str | None = None) -> tuple[list[str], int]:
        """The weights up to and in a layer, by default a built-in model's stem, and how many values cross there."""
        name = self.features(name)[0]
        return Layout(self.module).names_in(layers_up_to(self.module, self.x, name)), self.crossing(name).values

    def crossing(self, name: str | None = None) -> Crossing:
        """What a sample costs if the model is cut after that layer, with every skip connection that passes it."""
        return crossing(self.module, self.x, self.features(name)[0])

    def features(self, name: str | None = None) -> tuple[str, Tensor, Tensor]:
        """For that cut: the layer's name, its output for `x`, and the model's."""
        return find_cut(self.module, self.x, name or self.architecture.stem)

    def server_model(self, features: Tensor, outputs: int, target: str | None, blocks: int) -> nn.Module:
        """A new module for such features: the user's `target`, or else a ResNet of so many `blocks` or an MLP."""
        return server_model(target, blocks, features, outputs, self.seed)

    def check_widths(self, widths: Collection[float], keeps_features: bool = False) -> None:
        """Refuse a model that can't be narrowed so."""
        fits = widths and all(0 < width <= 1 for width in widths)
        require(fits, "algorithm.widths", list(widths), "some numbers above 0 and at most 1")
        for width in sorted({*widths} - {1}):
            with seeded(0):
                narrowed(self.module, self.x, width, keeps_features)

    def graph(self, topology: str, chance: float | None = None) -> Graph:
        """Over the clients that train: one of TOPOLOGIES, or a file of edges. `chance` is that of a random edge."""
        return make_graph(topology, chance, self.data, self.seed, self.warn)

    def needs_labels(self, name: str) -> None:
        """For a method that takes losses or outputs outside training."""
        require(not self.task.views, "task", self.task.name, f"one with labels for {name}")

    def needs_sgd(self, name: str) -> None:
        """For a method that takes a client's update for a sum of gradients."""
        optimizer = self.local.optimizer
        require(optimizer == "sgd", "local.optimizer", optimizer, f"sgd for {name}, which reads gradients off updates")

    def without_global_model(self, name: str) -> None:
        """For a method that has none: object to the settings that would score it."""
        if "dissimilarity" in self.evaluation.metrics:
            raise ConfigError(f"eval.metrics: algorithm={name} has no global model to measure")
        if len(self.data.unseen):
            self.warn(f"{name} has no model for a client that never trains, so unseen clients get no scores")


@dataclass(frozen=True)
class Algorithm(Choice, ABC):
    """A federated method. It keeps nothing between rounds but the state that it returns, and changes none in place."""

    partial_work: ClassVar[Literal["keep", "drop"]] = "keep"
    """What `system.partial_work=auto` means. No built-in method changes it, so that all are compared alike."""
    has_clients: ClassVar[bool] = True
    """Whether clients train at all."""
    has_server_step: ClassVar[bool] = True
    """Whether its clients send an `Update` for `fed.step`. If not, the components that act on one are refused."""
    refuses: ClassVar[Mapping[Component, str]] = {}
    """Why it can't be combined with some components."""
    has_own_loss: ClassVar[bool] = True
    """Whether it may give `pack.fit` a loss, which can be stacked only by vmap."""
    is_personal: ClassVar[bool] = False
    """Whether each client has a model of its own."""
    has_global_model: ClassVar[bool] = True
    """Whether `state["model"]` is the whole of what clients start from, and worth scoring."""
    task: ClassVar[str | None] = None
    """The one task that it can train, if it can't train any."""
    keeps_features: ClassVar[bool] = False
    """Whether a narrower model gives its head as many features as the whole does."""

    uses_unlabelled: ClassVar[bool] = False
    """Whether its clients keep their rows without a label, whose class is negative. A user's algorithm always does."""
    usual_clients: ClassVar[int | None] = None
    """How many `partition=auto` makes, if not as the data suggests."""

    def build(self) -> "Algorithm":
        return self

    def change_module(self, module: nn.Module) -> None:
        """Change each newly built module in place, as by freezing some parameters."""

    def fitted(self, context: SetupContext) -> "Algorithm":
        """The algorithm that will run, with whatever it must look up. An unfit setting is a ConfigError."""
        return self

    def init(self, fed: Federation, model: Weights) -> State:
        parameters = {name: model[name] for name in fed.parameters}
        return {"model": model, "server": fed.server.init(parameters)}

    @abstractmethod
    def round(self, fed: Federation, state: State) -> State: ...

    def models(self, fed: Federation, state: State) -> Models:
        """What to score and to save."""
        return Models(state["model"])

    # The rest is for the few methods that change what is trained, or by whom.

    def architecture(self, chosen: Architecture) -> Architecture:
        """What the clients train, given the config's `model`."""
        return chosen

    def cohort_size(self, drawn: int, system: SystemConfig) -> int:
        """How many updates a round usually merges."""
        return system.reporting(drawn)

    def central(self, local: LocalConfig, module: nn.Module) -> tuple[LocalConfig, nn.Module] | None:
        """The settings and the model of whatever it trains under DDP, given the clients'."""
        return None


@option("algorithm=custom")
class CustomAlgorithm(Custom):
    def build(self) -> Algorithm:
        algorithm = self.instantiate("algorithm")
        if not isinstance(algorithm, Algorithm):
            raise ConfigError(
                f"algorithm._target_={self._target_}: gave a {type(algorithm).__name__}, not an Algorithm"
            )
        return algorithm
