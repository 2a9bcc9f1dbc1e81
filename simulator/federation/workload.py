"""What a client is to do in a round, from which the server foresees when it will report."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from simulator.aggregation.compression import Compression
from simulator.engine.weights import Layout
from simulator.federation.ledger import Ledger, Length


@dataclass(frozen=True)
class Workload:
    """What a client will do in a round, to foresee who misses a deadline. The default is FedAvg's."""

    shared: Collection[str] | None = None
    """The weights that it receives and updates."""
    more_bytes: int = 0
    """Whatever else it sends and receives."""
    fits: tuple[int | None, ...] = (None,)
    """The `epochs` of each of its calls to `pack.fit`."""
    received: int | None = None
    """The bytes that it receives before it trains, if those are not the `shared` weights. Even a dropout costs them."""

    def download(self, layout: Layout, constant: Collection[str]) -> int:
        """The `constant` buffers don't travel."""
        if self.received is not None:
            return self.received
        return sum(size for name, size in layout.sizes.items() if self.shares(name) and name not in constant)

    def ledger(
        self, clients: np.ndarray, layout: Layout, constant: Collection[str], compression: Compression, poisson: bool
    ) -> Ledger:
        parameters, buffers = (
            sum(layout.shapes[name].numel() for name in names if self.shares(name) and name not in constant)
            for names in (layout.parameters, layout.buffers)
        )
        ledger = Ledger(clients)
        ledger.down += self.download(layout, constant)
        ledger.up += compression.size(parameters) + 4 * buffers + self.more_bytes
        for epochs in self.fits:
            ledger.add_fit(Length(epochs, None, poisson), 1.0)
        return ledger

    def shares(self, name: str) -> bool:
        return self.shared is None or name in self.shared
