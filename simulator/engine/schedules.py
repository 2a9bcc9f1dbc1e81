"""The clients' learning rate, round by round."""

import math
from dataclasses import dataclass
from typing import Any

from simulator.choices import Choice, Reasons
from simulator.errors import require


@dataclass(frozen=True)
class Schedule(Choice):
    """A constant learning rate, after a linear warm-up."""

    warmup: int
    rounds: int | None

    shared = ("warmup", "rounds")

    def __post_init__(self) -> None:
        require(self.warmup >= 0, "schedule.warmup", self.warmup, "at least 0")
        require(self.rounds is None or self.rounds >= 1, "schedule.rounds", self.rounds, "null or at least 1")

    def lr_at(self, lr: float, round_number: int) -> float:
        """Rounds count from 1."""
        if round_number <= self.warmup:
            return lr * round_number / (self.warmup + 1)
        return self._decayed(lr, round_number - 1)

    def _decayed(self, lr: float, rounds_done: int) -> float:
        return lr

    def without_effect(self, run: Any) -> Reasons:
        is_used = self.name == "cosine" or self.rounds == run.config.rounds or getattr(run.config.privacy, "epsilon", 0)
        return {"schedule.rounds": not is_used and "it is for schedule=cosine and privacy.epsilon"}


@dataclass(frozen=True)
class Cosine(Schedule):
    floor: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.floor >= 0, "schedule.floor", self.floor, "at least 0")

    def _decayed(self, lr: float, rounds_done: int) -> float:
        assert self.rounds is not None
        progress = 1 if rounds_done >= self.rounds else (rounds_done - self.warmup) / (self.rounds - self.warmup)
        return self.floor + (lr - self.floor) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Step(Schedule):
    every: int
    gamma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.every >= 1, "schedule.every", self.every, "at least 1")
        require(0 < self.gamma <= 1, "schedule.gamma", self.gamma, "above 0 and at most 1")

    def _decayed(self, lr: float, rounds_done: int) -> float:
        return lr * self.gamma ** (rounds_done // self.every)

    def without_effect(self, run: Any) -> Reasons:
        reason = self.every >= run.config.rounds and "the run ends before the learning rate first drops"
        return super().without_effect(run) | {"schedule=step schedule.every schedule.gamma": reason}


SCHEDULES = {"constant": Schedule, "cosine": Cosine, "step": Step}
