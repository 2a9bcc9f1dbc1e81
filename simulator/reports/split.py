"""`fedstack data`: a split's sizes and class counts, as a table, a picture and files."""

import csv
import io
from pathlib import Path

import numpy as np

from simulator.data import partition_file
from simulator.data.federated import FederatedData
from simulator.errors import ConfigError
from simulator.reports.text import aligned, for_spreadsheets, literal
from simulator.runs.files import replace_file, writing
from simulator.runs.progress import say

SHOWN_CLIENTS, SHOWN_CLASSES, DRAWN_CLIENTS, DRAWN_CLASSES = 20, 12, 200, 20
FILES = ("partition.json", "counts.csv", "partition.png")


def class_counts(data: FederatedData, clients: int | None = None) -> np.ndarray:
    """The training samples of the first clients, by class [clients, classes]. Without classes there is one column."""
    sizes = np.diff(data.offsets)[:clients]
    if not data.class_names:
        return sizes[:, None]
    cells = np.arange(len(sizes)).repeat(sizes) * len(data.labels) + data.y[data.rows[: sizes.sum()]]
    return np.bincount(cells, minlength=len(sizes) * len(data.labels)).reshape(len(sizes), -1)


def drawn_counts(data: FederatedData) -> tuple[list[str], np.ndarray]:
    """As many classes and clients as a picture can show: the classes' names, and the counts."""
    counts, names = class_counts(data, DRAWN_CLIENTS), list(map(str, data.class_names)) or ["samples"]
    if len(names) <= DRAWN_CLASSES:
        return names, counts
    kept = DRAWN_CLASSES - 1
    return [*names[:kept], f"{len(names) - kept} others"], np.column_stack([counts[:, :kept], counts[:, kept:].sum(1)])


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

    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([header, *([for_spreadsheets(row[0]), *row[1:]] for row in rows)])
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    contents: list[str | bytes] = [partition_file.saved(data, source_sizes), table.getvalue(), _picture(data)]
    for name, content in zip(FILES, contents, strict=True):
        replace_file(out / name, content)
    say(f"{', '.join(FILES)} are in {out}")


def _picture(data: FederatedData) -> bytes:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    (names, counts), figure, png = drawn_counts(data), Figure((9, 4), layout="constrained"), io.BytesIO()
    axes, places = figure.subplots(), np.arange(len(counts))
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    bars = [axes.bar(places, own, 0.9, counts[:, :k].sum(1), color=colours(k)) for k, own in enumerate(counts.T)]
    cut = f" (the first {len(counts)} of {data.clients:,})" * (len(counts) < data.clients)
    axes.set(
        xlabel=f"client{cut}",
        ylabel="training samples",
        xlim=(-1, len(counts)),
        ylim=(0, 1.04 * counts.sum(1).max() + 0.1),
    )
    if len(counts) <= 40:
        labels = [literal(str(name)[:16]) for name in data.names]
        axes.set_xticks(places, labels, rotation=90 * (max(map(len, labels)) > 2))
    if data.class_names:
        figure.legend(
            [bar[0] for bar in bars],
            [literal(name[:24]) for name in names],
            loc="outside right upper",
            title="class",
            fontsize=7,
        )
    figure.savefig(png, dpi=120)
    return png.getvalue()
