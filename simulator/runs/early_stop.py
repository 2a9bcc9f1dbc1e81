"""Stopping when a validation score has stopped improving, or when any score has reached a target."""

from dataclasses import dataclass
from typing import Any, Literal

from simulator.choices import Count, NotNegative, Reasons
from simulator.errors import ConfigError, nearest, require
from simulator.tasks.task import lower_is_better

# `personal/*` and `unseen/*` are otherwise scores on test data.
ALLOWED = ("val/", "personal/val_", "train/")
COSTS = ("round", "elapsed", "bytes/", "clock/", "time/", "privacy/")


@dataclass(frozen=True)
class EarlyStopState:
    best: dict[str, Any]
    """The metrics of the best round so far."""
    waited: int
    """The scored rounds since."""

    def outcome(self, last: dict[str, Any]) -> dict[str, Any]:
        """The saved model's scores, and the whole run's costs. Choosing the best round has used all rounds' ε."""
        costs = {key: value for key, value in last.items() if key.startswith(COSTS)}
        scores = {key: value for key, value in self.best.items() if not key.startswith(COSTS)}
        return costs | scores | {"best": self.best | {key: v for key, v in costs.items() if key.endswith("epsilon")}}


@dataclass(frozen=True)
class EarlyStop:
    metric: str | None
    target: float | None
    """With one, no round is chosen: the run ends when it gets there, with its last model."""
    patience: Count
    mode: Literal["auto", "min", "max"]
    min_delta: NotNegative

    def __post_init__(self) -> None:
        sound = self.metric is None or self.target is not None or self.metric.startswith(ALLOWED)
        require(sound, "early_stop.metric", self.metric, "one such as val/loss, and never a score on test data")

    def judged(self, standing: EarlyStopState | None, metrics: dict[str, Any]) -> EarlyStopState | None:
        """The standing after a scored round."""
        if self.metric is None:
            return None
        self.check_among(metrics)
        if (value := metrics[self.metric]) is None or self.target is not None:
            return standing
        if standing is None or self._sign * (value - standing.best[self.metric]) > self.min_delta:
            return EarlyStopState(metrics, 0)
        return EarlyStopState(standing.best, standing.waited + 1)

    def check_among(self, metrics: dict[str, Any]) -> None:
        if self.metric is not None and self.metric not in metrics:
            hint = nearest(
                self.metric, [name for name in metrics if self.target is not None or name.startswith(ALLOWED)]
            )
            raise ConfigError(f"early_stop.metric={self.metric}: this run has no such metric. {hint}").by_all()

    @property
    def _sign(self) -> int:
        return -1 if self.mode == "min" or (self.mode == "auto" and lower_is_better(str(self.metric))) else 1

    def without_effect(self, run: Any) -> Reasons:
        return {"early_stop.patience early_stop.min_delta": self.target is not None and "early_stop.target is set"}

    def has_stopped(self, standing: EarlyStopState | None, latest: dict[str, Any]) -> bool:
        if self.target is not None and (value := latest.get(str(self.metric))) is not None:
            return bool(self._sign * (value - self.target) >= 0)
        return standing is not None and standing.waited >= self.patience
