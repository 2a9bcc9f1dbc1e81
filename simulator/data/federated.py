"""A data set as training sees it: arrays and a client index, with no object for any one client."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from simulator.data import channels, packed_rows
from simulator.data.augment.augmentation import Augmentation
from simulator.data.columns import Ragged, Stored, Tree, columns_of, name_of
from simulator.data.files.cache import IN_MEMORY
from simulator.data.inputs import Inputs
from simulator.data.lazy import Lazy
from simulator.data.samples import Samples, numbers_among
from simulator.data.scaling import Scaling
from simulator.errors import ConfigError

PadsTo = Literal["largest", "bucket", "longest"]
BY_CLIENT = "clients"
"""In a saved scaling."""


@dataclass(frozen=True)
class Split:
    """Features [N, ...], class numbers [N], and each sample's client [N], which is -1 where it has none."""

    x: Stored
    y: np.ndarray
    owner: np.ndarray
    target: np.ndarray | Tree | None = None
    index: np.ndarray | None = None
    time: np.ndarray | None = None

    @classmethod
    def of(cls, samples: Samples, owner: np.ndarray) -> "Split":
        return cls(samples.x, samples.y, owner, samples.target, samples.index, samples.time)

    def __getitem__(self, rows: np.ndarray) -> "Split":
        return replace(self, **{name: own[rows] for name, own in vars(self).items() if own is not None})


@dataclass(frozen=True)
class FederatedData:
    x: Stored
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
    """Whether integer features reach the model as integers."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    unseen: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The clients that never train, in ascending order."""
    set_aside: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Those of them that `partition.unseen` chose. The others have held-out samples only."""
    server_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The rows that the server holds, and no client."""
    target: np.ndarray | Tree | None = None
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
    tree_scaling: dict[str, Scaling] = field(default_factory=dict)
    """If `x` is a tree, it takes the place of `scaling`, by each tensor's name."""
    client_scaling: Scaling | None = None
    """If each client has its own, it takes the place of `scaling`, with a leading axis of clients."""
    scaled_as: np.ndarray | None = None
    """Then each training sample's client [N]."""
    pads_to: PadsTo = "largest"
    """How far a batch is padded: to the data's largest sample, to a bucket of its own longest, or to just that."""
    is_joined: bool = False
    """Whether a model gets a sample's tensors as one, flattened and side by side."""
    weights: np.ndarray | None = None
    """How much each training sample counts in the loss of its step [N], if they don't count alike."""
    time: np.ndarray | None = None
    """For a stream, numbers in the order of the samples' times [N]."""
    whole: "FederatedData | None" = None
    """If the clients hold only some of their rows for now, the data with all."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank gets its arrays as `np.memmap`, which is several times slower to index."""
        vars(self).update({key: np.asarray(own) if isinstance(own, np.memmap) else own for key, own in state.items()})

    @property
    def clients(self) -> int:
        return len(self.offsets) - 1

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """What a built-in model is built for."""
        if not isinstance(self.x, Tree):
            return tuple(self.x.shape[1:])
        leaves = Inputs.of(self.x).leaves
        return (sum(leaf.size for leaf in leaves),) if len(leaves) > 1 else leaves[0].shape

    @property
    def has_ragged_targets(self) -> bool:
        return isinstance(self.target, Tree) and self.target.is_ragged

    @property
    def is_ragged(self) -> bool:
        """Whether the shapes of its batches differ."""
        has_ragged_features = self.padding is not None or (isinstance(self.x, Tree) and self.x.is_ragged)
        return self.pads_to != "largest" and (has_ragged_features or self.has_ragged_targets)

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
            time=None,
            whole=None,
            weights=None if self.weights is None else self.weights[rows],
            rows=np.arange(len(rows)),
            offsets=np.array([0, len(rows)]),
            held_out={},
            names=np.array(["(the server)"]),
            unseen=rows[:0],
            set_aside=rows[:0],
            server_rows=rows[:0],
        )

    @cached_property
    def owners(self) -> np.ndarray:
        """The client of each of `rows`."""
        return np.arange(self.clients).repeat(np.diff(self.offsets))

    def keeping(self, kept: np.ndarray) -> "FederatedData":
        """With only some of `rows`, by a mask."""
        return replace(self, rows=self.rows[kept], offsets=np.append(0, np.cumsum(kept))[self.offsets])

    def with_more_clients(self, rows: list[np.ndarray]) -> "FederatedData":
        """Each of them gets copies of some training rows, and no held-out data."""
        if not rows:
            return self
        order, own = np.concatenate([np.arange(len(self.y)), *rows]), vars(self)
        by_row = ("x", "y", "target", "index", "time", "weights", "scaled_as")
        numbers = np.arange(len(rows))
        names = self.names.max() + 1 + numbers if self.names.dtype.kind in "iuf" else [f"outsider {k}" for k in numbers]
        return replace(
            self,
            **{name: own[name][order] for name in by_row if own[name] is not None},
            rows=np.append(self.rows, np.arange(len(self.y), len(order))),
            offsets=np.append(self.offsets, self.offsets[-1] + np.cumsum(list(map(len, rows)))),
            names=np.append(self.names, names),
        )

    def numbers_of(self, ids: Sequence[object], key: str) -> np.ndarray:
        """Of the clients that a setting names."""
        return numbers_among(self.names, ids, key)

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
        """The shift and the divisor of a tree are dictionaries, by each tensor's name."""
        parts, tree = {"": self.scaling, "target_": self.target_scaling}, self.tree_scaling
        saved = {start + key: a.tolist() for start, part in parts.items() if part for key, a in part._asdict().items()}
        for key in Scaling._fields if tree else ():
            saved[key] = {name: getattr(own, key).tolist() for name, own in tree.items()}
        if self.client_scaling:
            both = zip(self.names.tolist(), *(each.tolist() for each in self.client_scaling), strict=False)
            saved[BY_CLIENT] = {str(name): {"shift": shift, "divisor": divisor} for name, shift, divisor in both}
        return saved or None

    def with_scaling(self, saved: dict[str, Any] | None, source: str) -> "FederatedData":
        """The same data as a trained model expects it, given that run's `plain_scaling`."""
        saved = saved or {}
        of_target = [np.array(saved[key], np.float32) for key in ("target_shift", "target_divisor") if key in saved]
        data = replace(self, scaling=None, tree_scaling={}, target_scaling=Scaling(*of_target) if of_target else None)
        if "shift" not in saved:
            return data
        if isinstance(self.x, Tree) and isinstance(saved["shift"], list):
            saved = packed_rows.scaling_by_tensor(saved, self.x, source)
        if not isinstance(saved["shift"], dict):
            shape = self.x.shape[1:]
            return replace(data, scaling=_fitting(saved["shift"], saved["divisor"], shape, source))
        shapes = {name_of(leaf.path): leaf.shape for leaf in self.inputs.leaves} if self.inputs else {}
        if lacking := sorted(saved["shift"].keys() - shapes.keys()):
            raise ConfigError(f"{source}: its scaling is for {lacking[0]}, which the samples don't have")
        found = {
            name: _fitting(own, saved["divisor"][name], shapes[name], source) for name, own in saved["shift"].items()
        }
        return replace(data, tree_scaling=found)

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

    def fingerprint_as_packed_rows(self) -> dict[str, Any]:
        """The entries that differ in the fingerprint of a run which kept each of these trees as one row."""
        trees = [split.x for split in (self, *self.held_out.values()) if isinstance(split.x, Tree)]  # type: ignore[attr-defined]
        encoding, width = self.encoding | {"inputs": packed_rows.layout_of(trees[0])}, packed_rows.width_of(trees[0])
        # Larger rows were a file, and its name stood for them.
        was_in_memory = 4 * width * sum(map(len, trees)) <= IN_MEMORY
        return {
            "sample shape": [width],
            "hash of the encoding": hash_of(np.array(json.dumps(encoding).encode())),
            "hash of the features": packed_rows.hash_of_rows(*trees) if was_in_memory else None,
        }


def _fitting(shifts: Any, divisors: Any, shape: tuple[int, ...], source: str) -> Scaling:
    """A saved scaling, for samples of this shape."""
    shift, divisor = np.array(shifts, np.float32), np.array(divisors, np.float32)
    if channels.come_last(shape) and shift.shape == (shape[2], 1, 1):  # The model will get its channels first.
        shift, divisor = shift.reshape(1, 1, -1), divisor.reshape(1, 1, -1)
    if shift.ndim and (
        shift.ndim != len(shape) or any(n not in (1, m) for n, m in zip(shift.shape, shape, strict=True))
    ):
        raise ConfigError(f"{source}: its scaling, of shape {shift.shape}, doesn't fit samples of shape {shape}")
    return Scaling(shift, divisor)


def hash_of(*arrays: Stored | None) -> str:
    digest = hashlib.sha256()
    for array in (column for each in arrays if each is not None for column in columns_of(each).values()):
        if isinstance(array, Ragged):
            for part in array.chunks():
                digest.update(part.flat().data)
            array = array.sizes
        if isinstance(array, Lazy):
            digest.update(array.store.digest.encode())
            array = array.numbers
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
