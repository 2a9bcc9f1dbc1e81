"""The choice `aggregator=custom`, which merges updates by the user's own rule."""

from torch import Tensor

from simulator.choices import option
from simulator.components.rules.aggregator import Aggregator, Robust
from simulator.components.updates import Updates
from simulator.custom import Context, CustomComponent, on_every_rank, seed_from


@option("aggregator=custom")
class CustomAggregator(CustomComponent, Robust):
    group, base, required = "aggregator", Aggregator, ("combine",)
    fewest = 1

    @property
    def needs_server_data(self) -> bool:  # type: ignore[override]
        return bool(self.own.needs_server_data)

    def check(self, clients: int) -> None:
        self.own.check(clients)

    def combine(self, updates: Updates, context: Context) -> Tensor:
        found = self.call("combine", seed_from(context.rng), updates, context)
        with on_every_rank():
            return self.finite("combine", self.tensor("combine", found, (updates.width,)))
