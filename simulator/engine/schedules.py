"""The clients' learning rate, round by round."""

import math
from typing import Annotated, Any

from simulator.choices import Choice, Count, NotNegative, Range, Reasons, Whole, option


@option("schedule=constant")
class Schedule(Choice):
    """A constant learning rate, after a linear warm-up."""

    warmup: Whole
    rounds: Count | None

    shared = ("warmup", "rounds")

    def lr_at(self, lr: float, round_number: int) -> float:
        """Rounds count from 1."""
        if round_number <= self.warmup:
            return lr * round_number / (self.warmup + 1)
        return self._decayed(lr, round_number - 1)

    def _decayed(self, lr: float, rounds_done: int) -> float:
        return lr

    def without_effect(self, run: Any) -> Reasons:
        config, privacy = run.config, run.config.privacy
        is_planned = privacy.name == "ftrl" or getattr(privacy, "epsilon", 0) or getattr(privacy, "canaries", 0)
        is_used = self.name == "cosine" or self.rounds == config.rounds or is_planned or config.stream.changes
        return {"schedule.rounds": not is_used and "it is for schedule=cosine, streams and a privacy budget"}


@option("schedule=cosine")
class Cosine(Schedule):
    floor: NotNegative

    def _decayed(self, lr: float, rounds_done: int) -> float:
        assert self.rounds is not None
        progress = 1 if rounds_done >= self.rounds else (rounds_done - self.warmup) / (self.rounds - self.warmup)
        return self.floor + (lr - self.floor) * (1 + math.cos(math.pi * progress)) / 2


@option("schedule=step")
class StepDecay(Schedule):
    every: Count
    gamma: Annotated[float, Range(above=0, most=1)]

    def _decayed(self, lr: float, rounds_done: int) -> float:
        return lr * self.gamma ** (rounds_done // self.every)

    def without_effect(self, run: Any) -> Reasons:
        reason = self.every >= run.config.rounds and "the run ends before the learning rate first drops"
        return super().without_effect(run) | {"schedule=step schedule.every schedule.gamma": reason}
