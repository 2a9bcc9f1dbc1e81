"""How a client trains in a round: the `local.*` settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from simulator.choices import Reasons
from simulator.errors import require
from simulator.runtime.amp import OptimizerSpec


@dataclass(frozen=True)
class LocalConfig:
    """The `local.*` settings."""

    epochs: int
    steps: int | None
    batch_size: int
    shuffle: bool
    run_on: bool
    optimizer: Literal["sgd", "adam", "adamw"]
    lr: float
    momentum: float
    nesterov: bool
    amsgrad: bool
    weight_decay: float
    decay_biases: bool
    label_smoothing: float
    clip: float | None
    accumulate: int
    fused: bool

    def __post_init__(self) -> None:
        def check(key: str, condition: bool, expectation: str) -> None:
            require(condition, f"local.{key}", getattr(self, key), expectation)

        for key in ("epochs", "batch_size", "accumulate"):
            check(key, getattr(self, key) >= 1, "at least 1")
        check("steps", self.steps is None or self.steps >= 1, "null or at least 1")
        check("run_on", self.steps is not None or not self.run_on, "false unless local.steps is set")
        check("lr", self.lr >= 0, "at least 0")
        check("weight_decay", self.weight_decay >= 0, "at least 0")
        check("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        check("label_smoothing", 0 <= self.label_smoothing <= 1, "from 0 to 1")
        check("clip", self.clip is None or self.clip > 0, "null or above 0")
        is_sgd = self.optimizer == "sgd"
        check("momentum", is_sgd or not self.momentum, f"0 with local.optimizer={self.optimizer}")
        check("nesterov", not self.nesterov or self.momentum > 0, "false unless local.momentum is above 0")
        check("amsgrad", not (self.amsgrad and is_sgd), "false with local.optimizer=sgd")

    @classmethod
    def plain_sgd(cls, batch_size: int, lr: float, momentum: float) -> "LocalConfig":
        """One shuffled epoch, and nothing else."""
        return cls(1, None, batch_size, True, False, "sgd", lr, momentum, False, False, 0.0, True, 0.0, None, 1, False)

    @property
    def samples_a_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def moments(self) -> list[str]:
        """The tensors of optimiser state for each parameter, by torch's names."""
        if self.optimizer == "sgd":
            return ["momentum_buffer"] if self.momentum else []
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + self.amsgrad]

    @property
    def takes_sparse_gradients(self) -> bool:
        return self.optimizer == "sgd" and not (self.weight_decay or self.clip or self.fused)

    def effective_steps(self, steps: np.ndarray) -> np.ndarray:
        """How far so many steps of SGD go at learning rate 1 on a gradient of 1: `steps`, or more with momentum."""
        rho = self.momentum
        heavy_ball = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return steps + rho * heavy_ball if self.nesterov else heavy_ball

    def decay(self, name: str) -> float:
        """A parameter's weight decay."""
        return self.weight_decay if self.decay_biases or "bias" not in name.rpartition(".")[2] else 0.0

    def optimizer_spec(self, names: Sequence[str]) -> OptimizerSpec:
        """For a torch optimiser of these parameters."""
        keys = ("lr", "momentum", "nesterov") if self.optimizer == "sgd" else ("lr", "amsgrad")
        groups = [([name for name in names if self.decay(name) == d], d) for d in dict.fromkeys(map(self.decay, names))]
        return OptimizerSpec(self.optimizer, self.fused, {key: getattr(self, key) for key in keys}, groups)

    def without_effect(self, run: Any) -> Reasons:
        decays = self.weight_decay or (run.central and run.central.weight_decay)
        return {
            "local.epochs": self.steps is not None and "local.steps takes its place",
            "local.decay_biases": not decays and "there is no weight decay",
        }
