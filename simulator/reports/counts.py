"""How many training samples of each class the clients hold."""

from dataclasses import dataclass

import numpy as np

from simulator.data.federated import FederatedData
from simulator.reports.charts import Chart, Series

DRAWN_CLIENTS, DRAWN_CLASSES = 200, 20


def class_counts(data: FederatedData, clients: int | None = None) -> np.ndarray:
    """The training samples of the first clients, by class [clients, classes]. Without classes there is one column."""
    sizes = np.diff(data.offsets)[:clients]
    if not data.class_names:
        return sizes[:, None]
    y = data.y[data.rows[: sizes.sum()]]
    cells = (np.arange(len(sizes)).repeat(sizes) * len(data.labels) + y)[y >= 0]  # The others have no label.
    return np.bincount(cells, minlength=len(sizes) * len(data.labels)).reshape(len(sizes), -1)


@dataclass(frozen=True)
class Counts:
    """As many clients and classes as a picture can show."""

    clients: list[str]
    classes: list[str]
    samples: np.ndarray
    population: int

    @classmethod
    def of(cls, data: FederatedData) -> "Counts":
        counts, names = class_counts(data, DRAWN_CLIENTS), list(map(str, data.class_names)) or [""]
        if len(names) > DRAWN_CLASSES:
            kept = DRAWN_CLASSES - 1
            names = [*names[:kept], f"{len(names) - kept} others"]
            counts = np.column_stack([counts[:, :kept], counts[:, kept:].sum(1)])
        return cls(list(map(str, data.names[:DRAWN_CLIENTS])), names, counts, data.clients)

    def chart(self) -> Chart:
        places, shown = np.arange(len(self.clients)), len(self.clients)
        bars = [Series(name[:40], places, self.samples[:, k], style=k) for k, name in enumerate(self.classes)]
        cut = f" (the first {shown} of {self.population:,})" if shown < self.population else ""
        names = [name[:16] for name in self.clients]
        fits = shown * (1 + max(map(len, names))) <= 64
        return Chart("The split, by class", f"client{cut}", "training samples", bars, 1, names * fits)
