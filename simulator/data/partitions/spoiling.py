"""Wrong and missing labels among the clients' training samples. All other samples keep the true ones."""

from dataclasses import replace

import numpy as np

from simulator.data.federated import FederatedData
from simulator.data.labels import NO_LABEL
from simulator.data.partitions.partition import PartitionChoice, shuffled_by
from simulator.errors import ConfigError, require
from simulator.notes import Notes
from simulator.randomness import generator


def with_spoilt_labels(data: FederatedData, partition: PartitionChoice, seed: int, notes: Notes) -> FederatedData:
    if not (partition.label_noise or partition.unlabelled):
        return data
    key = "partition.label_noise" if partition.label_noise else "partition.unlabelled"
    if data.target is not None or len(data.labels) < 2:
        raise ConfigError(f"{key}: needs data with classes")
    if len(np.unique(data.rows)) < len(data.rows):
        raise ConfigError(f"{key}: can't change samples that the partition gives to several clients")
    y, classes = data.y.copy(), len(data.labels)
    if partition.label_noise:
        rng = generator(seed, "label noise")
        rows = _share_of_each(data, np.resize(partition.label_noise, data.clients), rng)
        rows = rows[y[rows] >= 0]
        shifts = rng.integers(1, classes, len(y))[rows] if partition.noise_kind == "symmetric" else 1
        y[rows] = (y[rows] + shifts) % classes
        notes.info(f"{len(rows):,} of the {len(data.rows):,} training samples have a wrong label")
    if share := partition.unlabelled:
        rng, shares = generator(seed, "unlabelled"), np.full(data.clients, share)
        if partition.unlabelled_by == "clients":
            shares = np.isin(
                np.arange(data.clients), rng.permutation(data.trainers)[: round(share * len(data.trainers))]
            )
        y[rows := _share_of_each(data, shares, rng)] = NO_LABEL
        fits = len(rows) and (y[data.seen_rows] >= 0).any()
        require(fits, "partition.unlabelled", share, f"a share that takes some {partition.unlabelled_by}, and not all")
        notes.info(f"{len(rows):,} of the {len(data.rows):,} training samples have no label")
    return replace(data, y=y)


def _share_of_each(data: FederatedData, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each client's share of its rows, rounded up or down at random. A larger share adds to those of a smaller one."""
    sizes = np.diff(data.offsets)
    order, counts = shuffled_by(data.owners, rng), np.floor(shares * sizes + rng.random(len(sizes)))
    return np.asarray(data.rows[order[np.arange(len(order)) - data.offsets[data.owners] < counts[data.owners]]])
