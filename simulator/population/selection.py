"""Who is asked to train in a round: clients drawn alike, or those that a rule selects."""

from typing import Any, ClassVar

import numpy as np

from simulator.choices import Choice, option
from simulator.custom import Context, CustomComponent, seed_from


class Selection:
    """A rule that chooses each round's clients. Every rank makes the same calls."""

    evenly: ClassVar[bool] = False
    """Whether the chosen clients weigh alike in a mean, as they should if larger ones are chosen more often."""
    needs_global_model: ClassVar[bool] = False
    """Whether it has clients score `fed.model`, so that methods without a whole one are refused."""

    def select(self, fed: Any, count: int, context: Context) -> Any:
        """The numbers of up to `count` clients, all among `fed.online()`."""
        raise NotImplementedError

    def observe(self, clients: np.ndarray, losses: np.ndarray, context: Context) -> None:
        """After a round: the clients that trained, and the mean training loss of each."""


@option("selection=uniform")
class Uniform(Choice):
    """Every client that is online is as likely as any other. The sampler does that by itself."""


@option("selection=custom")
class CustomSelection(CustomComponent, Selection):
    group, base, required = "selection", Selection, ("select",)

    @property
    def evenly(self) -> bool:  # type: ignore[override]
        return bool(self.own.evenly)

    @property
    def needs_global_model(self) -> bool:  # type: ignore[override]
        return bool(self.own.needs_global_model)

    def select(self, fed: Any, count: int, context: Context) -> Any:
        return self.call("select", seed_from(context.rng), fed, count, context)

    def observe(self, clients: np.ndarray, losses: np.ndarray, context: Context) -> None:
        self.call("observe", seed_from(context.rng), clients, losses, context)
