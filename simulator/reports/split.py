"""`fedstack data`: a split's sizes and class counts, as a table, a picture and files."""

from pathlib import Path

import numpy as np

import simulator.data.partitions.file as partition_file
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError
from simulator.reports.counts import Counts, class_counts
from simulator.reports.figures import drawn
from simulator.reports.text import aligned
from simulator.runs.files import as_csv, replace_file, writing
from simulator.runs.progress import say

SHOWN_CLIENTS, SHOWN_CLASSES = 20, 12
FILES = ("partition.json", "counts.csv", "partition.png")


def show_split(data: FederatedData, source_sizes: dict[str, int], out: Path) -> None:
    if taken := next((out / name for name in FILES if (out / name).exists()), None):
        raise ConfigError(f"{taken}: exists, and is never overwritten. Name another folder with --out")
    sizes, classes = np.diff(data.offsets), data.class_names
    held_out = {name: np.bincount(s.owner[s.owner >= 0], minlength=data.clients) for name, s in data.held_out.items()}
    others = "".join(f", {len(split.y):,} {name}" for name, split in data.held_out.items())
    total = len(data.rows) + sum(len(split.y) for split in data.held_out.values())
    say(f"{data.clients:,} clients; {total:,} samples of shape {data.x.shape[1:]}: {len(data.rows):,} training{others}")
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
