"""Giving a rank's federation the data that exists in each round, and scoring a stream's stages."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simulator.config.config import Config
from simulator.data.federated import FederatedData
from simulator.data.stages import Stages
from simulator.evaluation.continual import continual_scores
from simulator.federation.federation import Federation
from simulator.tasks.task import lower_is_better


def stages_of(config: Config, data: FederatedData) -> Stages | None:
    rounds = config.schedule.rounds
    return Stages(config.stream, data, rounds, config.seed) if config.stream.changes and rounds else None


class Staging:
    def __init__(self, config: Config, fed: Federation) -> None:
        self._config, self._fed, self._data = config, fed, fed.data
        self._stages, self._stage = stages_of(config, fed.data), -1

    def enter(self, round_number: int) -> None:
        fed, config = self._fed, self._config
        if (stage := self._stages.at(round_number) if self._stages else 0) == self._stage:
            return
        self._stage, data = stage, self._stages.data_of(stage) if self._stages else self._data
        # Clients without samples are not drawn, unless nothing about the draws may depend on the data.
        idle = np.union1d(data.unseen, np.flatnonzero(np.diff(data.offsets) == 0))
        idle = idle if self._stages and not fed.sampler.poisson else data.unseen
        # A forgotten client is still drawn, so that the others' cohorts stay.
        if (data := config.forget.without_leavers(data)) is not self._data:
            if data.y is not fed.data.y:
                fed.trainer.loader.relabel(
                    config.attack.poisoned(replace(self._data, y=data.y), fed.pipeline.attackers).y
                )
            fed.sampler = replace(fed.sampler, data=replace(data, unseen=idle))
            fed.hold(data)

    def is_due(self, round_number: int) -> bool:
        """Whether a stage ends with it."""
        stages = self._stages
        return stages is not None and (
            stages.ends_with(round_number) or stages.rounds < round_number == self._config.rounds
        )

    def scores(self, score: Callable[[], dict[str, float]], is_personal: bool) -> dict[str, float]:
        """At the end of a stage: the score on each stage's own test samples, and what follows from all so far."""
        assert self._stages is not None
        fed, now, name, row = self._fed, self._fed.data, self._fed.task.headline, list[float | None]()
        try:
            for test in map(self._stages.test_of, range(len(self._stages.starts))):
                fed.hold(now if test is None else replace(now, held_out={"test": test}))
                row.append(None if test is None else score().get(f"{'personal' if is_personal else 'test'}/{name}"))
        finally:
            fed.hold(now)
        kept = fed.components["stream"].state
        kept["scores"] = [*kept.get("scores", [])[: self._stage], row]
        found = {f"stage{stage}/{name}": value for stage, value in enumerate(row, 1) if value is not None}
        return found | continual_scores(kept["scores"], name, -1 if lower_is_better(name) else 1)
