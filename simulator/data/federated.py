"""A data set as training sees it: arrays and a client index, with no object for any one client."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from simulator.data import channels
from simulator.data.augment.augmentation import Augmentation
from simulator.data.inputs import Inputs
from simulator.data.lazy import Features, Lazy
from simulator.data.samples import Samples
from simulator.data.scaling import Scaling
from simulator.errors import ConfigError


@dataclass(frozen=True)
class Split:
    """Features [N, ...], class numbers [N], and each sample's client [N], which is -1 where it has none."""

    x: Features
    y: np.ndarray
    owner: np.ndarray
    target: np.ndarray | None = None
    index: np.ndarray | None = None

    @classmethod
    def of(cls, samples: Samples, owner: np.ndarray) -> "Split":
        return cls(samples.x, samples.y, owner, samples.target, samples.index)


@dataclass(frozen=True)
class FederatedData:
    x: Features
    y: np.ndarray
    rows: np.ndarray
    """Client k trains on `rows[offsets[k] : offsets[k + 1]]` of `x` and `y`, in the source's order."""
    offsets: np.ndarray
    held_out: dict[str, Split]
    """`val` and `test`, where they exist."""
    labels: np.ndarray
    """The source's label for each class number."""
    names: np.ndarray
    """The id by which the user knows each client."""
    scaling: Scaling | None
    """Applying it to each batch lets images stay bytes."""
    keep_integers: bool = False
    """Whether integer features reach the model as integers, to be looked up in an embedding."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    unseen: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The clients that never train, in ascending order."""
    set_aside: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Those of them that `partition.unseen` chose. The others have held-out samples only."""
    server_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The rows that the server holds, and no client."""
    target: np.ndarray | None = None
    """What to predict [N, ...], if that is not the class."""
    target_scaling: Scaling | None = None
    outputs: int = 0
    """How many a model needs."""
    index: np.ndarray | None = None
    """Each sample's row in the source."""
    has_gaps: bool = False
    """Whether features may be NaN, which a model gets as 0."""
    encoding: dict[str, Any] = field(default_factory=dict)
    positive: str | None = None
    inputs: Inputs | None = None
    padding: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank gets its arrays as `np.memmap`, which is several times slower to index."""
        vars(self).update({key: np.asarray(own) if isinstance(own, np.memmap) else own for key, own in state.items()})

    @property
    def clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def class_names(self) -> list[Any]:
        """Empty unless there are classes to predict."""
        return self.labels.tolist() if self.target is None else []

    @property
    def population(self) -> int:
        """How many clients may train."""
        return self.clients - len(self.unseen)

    @property
    def trainers(self) -> np.ndarray:
        """The clients that may train, and have samples."""
        clients = self.among_seen(np.arange(self.population))
        return clients[self.sizes(clients) > 0]

    def among_seen(self, numbers: np.ndarray) -> np.ndarray:
        """The clients that have these numbers among those that may train."""
        if not len(self.unseen):
            return numbers
        return numbers + np.searchsorted(self._seen_before, numbers, "right")

    @cached_property
    def _seen_before(self) -> np.ndarray:
        return self.unseen - np.arange(len(self.unseen))

    @cached_property
    def seen_rows(self) -> np.ndarray:
        """The training rows of all clients that may train."""
        if not len(self.unseen):
            return self.rows
        return self.rows[~self.held_by(self.unseen)]

    @cached_property
    def server(self) -> "FederatedData":
        """The server's samples, as the data of one client."""
        if not len(rows := self.server_rows):
            raise ConfigError("data.server_fraction: must be above 0, since the server needs samples of its own")
        return replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            target=None if self.target is None else self.target[rows],
            index=None,
            rows=np.arange(len(rows)),
            offsets=np.array([0, len(rows)]),
            held_out={},
            names=np.array(["(the server)"]),
            unseen=rows[:0],
            set_aside=rows[:0],
            server_rows=rows[:0],
        )

    def held_by(self, clients: np.ndarray) -> np.ndarray:
        """For each of `rows`, whether one of these clients holds it."""
        return np.isin(np.arange(self.clients), clients).repeat(np.diff(self.offsets))

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return self.offsets[clients + 1] - self.offsets[clients]

    def with_labels_as_classes(self, classes: int) -> "FederatedData":
        """The same data for a model whose outputs are numbered by the source's own whole-number labels."""
        held_out = {name: replace(split, y=self.labels[split.y]) for name, split in self.held_out.items()}
        return replace(self, y=self.labels[self.y], held_out=held_out, labels=np.arange(classes))

    def with_channels_first(self) -> "FederatedData":
        """The same pictures, whose channels come last, for a model that takes them first."""
        x, scaling = channels.moved_first(self.x), self.scaling
        if scaling and scaling.shift.ndim:
            scaling = Scaling(*(np.ascontiguousarray(np.moveaxis(each, 2, 0)) for each in scaling))
        return replace(
            self,
            x=x,
            held_out={name: replace(split, x=channels.moved_first(split.x)) for name, split in self.held_out.items()},
            scaling=scaling,
            augmentation=replace(self.augmentation, channels_last=False),
        )

    def plain_scaling(self) -> dict[str, Any] | None:
        if self.scaling is None:
            return None
        parts = {"": self.scaling, "target_": self.target_scaling}
        return {prefix + key: a.tolist() for prefix, part in parts.items() if part for key, a in part._asdict().items()}

    def with_scaling(self, saved: dict[str, Any] | None, source: str) -> "FederatedData":
        """The same data as a trained model expects it, given that run's `plain_scaling`."""
        if saved is None:
            return replace(self, scaling=None, target_scaling=None)
        shift, divisor = (np.array(saved[key], np.float32) for key in ("shift", "divisor"))
        shape = self.x.shape[1:]
        if channels.are_last(self.x) and shift.shape == (shape[2], 1, 1):  # The model will get its channels first.
            shift, divisor = shift.reshape(1, 1, -1), divisor.reshape(1, 1, -1)
        if shift.ndim and (
            shift.ndim != len(shape) or any(n not in (1, m) for n, m in zip(shift.shape, shape, strict=True))
        ):
            raise ConfigError(f"{source}: its scaling, of shape {shift.shape}, doesn't fit samples of shape {shape}")
        of_target = [np.array(saved[key], np.float32) for key in ("target_shift", "target_divisor") if key in saved]
        return replace(self, scaling=Scaling(shift, divisor), target_scaling=Scaling(*of_target) if of_target else None)

    @cached_property
    def split_hash(self) -> str:
        """Equal for two runs if their clients hold the same rows and labels."""
        held_out = [array for split in self.held_out.values() for array in (split.y, split.owner)]
        return hash_of(
            *(array.astype("<i8", copy=False) for array in (self.y, self.rows, self.offsets, *held_out, self.set_aside))
        )

    def fingerprint(self) -> dict[str, Any]:
        """Equal for two runs only if they see the same data. The counts are there to explain a difference."""
        splits: list[FederatedData | Split] = [self, *self.held_out.values()]
        targets = [split.target for split in splits if split.target is not None]
        return {
            "clients": self.clients,
            "training samples": len(self.rows),
            **{f"{name} samples": len(split.y) for name, split in self.held_out.items()},
            "sample shape": list(self.x.shape[1:]),
            "hash of the class names": hash_of(np.array(json.dumps(self.class_names).encode())),
            **(
                {"hash of the encoding": hash_of(np.array(json.dumps(self.encoding).encode()))} if self.encoding else {}
            ),
            "hash of the labels and the split": self.split_hash,
            "hash of the features": hash_of(*(split.x for split in splits)),
            **({"hash of the targets": hash_of(*targets)} if targets else {}),
        }


def hash_of(*arrays: Features | None) -> str:
    digest = hashlib.sha256()
    for array in (each for each in arrays if each is not None):
        if isinstance(array, Lazy):
            digest.update(array.store.digest.encode())
            array = array.numbers
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
