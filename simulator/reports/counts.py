"""How many samples of each class the clients hold: as a chart, and as the table and the files of `fedstack data`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import simulator.data.partitions.file as partition_file
from simulator.data.columns import Tree, name_of
from simulator.data.federated import FederatedData
from simulator.data.inputs import Inputs
from simulator.errors import ConfigError
from simulator.reports.charts import Chart, Series
from simulator.reports.figures import drawn
from simulator.reports.text import aligned
from simulator.runs.files import as_csv, replace_file, writing
from simulator.runs.progress import say

DRAWN_CLIENTS, DRAWN_CLASSES = 200, 20
SHOWN_CLIENTS, SHOWN_CLASSES = 20, 12
FILES = ("partition.json", "counts.csv", "partition.png")


def _classes(data: FederatedData) -> list[Any]:
    """Or the values of the column by which texts are skewed."""
    return data.labels.tolist() if "template" in data.encoding and len(data.labels) > 1 else data.class_names


def class_counts(data: FederatedData, clients: int | None = None) -> np.ndarray:
    """The training samples of the first clients, by class [clients, classes]. Without classes there is one column."""
    sizes = np.diff(data.offsets)[:clients]
    if not _classes(data):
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
        counts, names = class_counts(data, DRAWN_CLIENTS), list(map(str, _classes(data))) or [""]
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


def show_split(data: FederatedData, source_sizes: dict[str, int], out: Path) -> None:
    if taken := next((out / name for name in FILES if (out / name).exists()), None):
        raise ConfigError(f"{taken}: exists, and is never overwritten. Name another folder with --out")
    sizes, classes = np.diff(data.offsets), _classes(data)
    held_out = {name: np.bincount(s.owner[s.owner >= 0], minlength=data.clients) for name, s in data.held_out.items()}
    others = "".join(f", {len(split.y):,} {name}" for name, split in data.held_out.items())
    total = len(data.rows) + sum(len(split.y) for split in data.held_out.values())
    form = f"shape {data.sample_shape}"
    if isinstance(data.x, Tree):
        leaves = Inputs.of(data.x).leaves
        form = " and ".join(f"{name_of(leaf.path)} {'up to ' * bool(leaf.ragged)}{leaf.shape}" for leaf in leaves)
    say(f"{data.clients:,} clients; {total:,} samples of {form}: {len(data.rows):,} training{others}")
    say(f"training samples a client: {sizes.min():,} to {sizes.max():,}, median {np.median(sizes):g}")
    header = ["client", "train", *held_out, *(f"class {name}" for name in classes)]
    numbers = np.column_stack([sizes, *held_out.values(), class_counts(data)[:, : len(classes)]])
    rows = [[str(name), *own] for name, own in zip(data.names, numbers.tolist(), strict=True)]
    width = 2 + len(held_out) + SHOWN_CLASSES
    shown = [[*header[: 2 + len(held_out)], *classes], *rows[:SHOWN_CLIENTS], ["all", *numbers.sum(0)]]
    say(aligned([list(map(str, row[:width])) for row in shown]))
    if len(rows) > SHOWN_CLIENTS or len(header) > width:
        say("counts.csv has every client and class")

    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    contents: list[str | bytes] = [
        partition_file.saved(data, source_sizes),
        as_csv([header, *rows]),
        drawn(Counts.of(data).chart(), "png"),
    ]
    for name, content in zip(FILES, contents, strict=True):
        replace_file(out / name, content)
    say(f"{', '.join(FILES)} are in {out}")
