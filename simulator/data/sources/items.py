"""Reading a map-style `Dataset`: which part of an item is the model's input, the label and the client."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from simulator.data.columns import TreePath, name_of
from simulator.data.files.cache import joined
from simulator.data.files.pictures import converted
from simulator.data.inputs import INPUT_IDS
from simulator.data.reader import Purpose
from simulator.data.sources import arrays
from simulator.data.sources.trees import Leaves, leaves_of
from simulator.errors import ConfigError, naming
from simulator.notes import Notes

CHUNK_BYTES = 2**25
# So many samples are read twice, since a random transform may leave any one of them alone.
READ_TWICE = 64
INPUTS, LABELS = ("x", "image", "img", "input", "features"), ("y", "label", "target", "labels")


class Item(NamedTuple):
    x: dict[TreePath, np.ndarray]
    y: dict[TreePath, np.ndarray]
    client: list[np.ndarray]
    """If there is one."""


@dataclass
class Keys:
    """What the keys of samples that are dictionaries stand for. The splits have that in common."""

    ignored: set[str]
    seen: set[str] = field(default_factory=set)
    main: str | None = None
    """The usual one, such as `image`, if there are others."""


class _Uneven(Exception):
    """The samples are not one tensor each, of one shape."""


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    if hasattr(value, "getbands"):  # A Pillow picture.
        pixels = np.asarray(converted(value, "L" if value.getbands()[0] in "1LI" else "RGB"))
        return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object and all(isinstance(each, str) for each in array.flat) else array


class DatasetReader:
    def __init__(self, dataset: Any, split: str, purpose: Purpose, keys: Keys, notes: Notes) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            kind = type(dataset).__name__
            raise ConfigError(f"the {split} data is a {kind}, not a Dataset with a length and samples")
        self._dataset, self._split, self._purpose, self._notes = dataset, split, purpose, notes
        self._rest: list[Item] = []
        """Without their `x`."""
        self._keys, self._said, self._has_masks = keys, set[str](), False

    def read(self) -> tuple[Leaves, Leaves, list[np.ndarray]]:
        """The inputs, the labels, and any clients."""
        if self._purpose.mends_data:
            self._look_at_first_samples()
        try:
            paths: list[TreePath] = []
            features = joined(self._chunks(paths))
            columns: Leaves = {paths[0]: features}
        except _Uneven:
            samples = [{path: each.copy() for path, each in x.items()} for x in self._inputs()]
            columns = {path: [x[path] for x in samples] for path in samples[0]}
        labels: Leaves = {path: [item.y[path] for item in self._rest] for path in self._rest[0].y}
        return columns, labels, [np.stack(own) for own in zip(*(item.client for item in self._rest), strict=True)]

    def _look_at_first_samples(self) -> None:
        """Find the keys that merely number the samples, and samples of three that are token ids with their mask."""
        firsts = []
        for number in range(min(len(self._dataset), 8)):
            with self._naming(number):
                firsts.append(self._dataset[number])
        if all(isinstance(item, Mapping) for item in firsts) and len(firsts) > 4 and self._split == "train":
            for key in (key for key in firsts[0] if key not in (*INPUTS, *LABELS, "client")):
                values = [item.get(key) for item in firsts]
                if all(map(_is_whole_number, values)) and (np.diff(list(map(int, values))) == 1).all():
                    self._keys.ignored.add(key)
        self._has_masks = all(map(_is_masked_text, firsts)) and self._purpose.count_inputs() < 2

    def _chunks(self, paths: list[TreePath]) -> Iterator[np.ndarray]:
        """Plain samples need not fit in memory."""
        held, first = [], None
        for number, tensors in enumerate(self._inputs()):
            paths[:], (own, *others) = tensors, tensors.values()
            if others or not own.size or (first is not None and own.shape != first[0]):
                raise _Uneven
            with self._naming(number):
                x = arrays.features(own[None], name_of(paths[0]))
                if (own.shape, x.dtype) != (first := first or (own.shape, x.dtype)):
                    raise ConfigError(f"differs from the first in shape or type: {arrays.describe(x)}, not {first[1]}")
            held.append(x.copy())
            if len(held) * x.nbytes > CHUNK_BYTES or number == len(self._dataset) - 1:
                yield np.concatenate(held)
                held = []

    def _inputs(self) -> Iterator[dict[TreePath, np.ndarray]]:
        self._rest, first = [], None
        for number in range(len(self._dataset)):
            with self._naming(number):
                x, y, client = self._item(number)
                if number < (READ_TWICE if self._purpose.mends_data else 1):
                    self._check_steady(number, x)
                named = {name_of(path, "y"): own for path, own in y.items()} | dict(
                    zip(["client"], client, strict=False)
                )
                form = ", ".join(
                    sorted([*map(name_of, x), *(f"{name} as {_kind(own)}" for name, own in named.items())])
                )
                if form != (first := first or form):
                    raise ConfigError(f"differs from the first in shape or type: it has {form}, not {first}")
            self._rest.append(Item({}, {path: own.copy() for path, own in y.items()}, [own.copy() for own in client]))
            yield x

    def _check_steady(self, number: int, x: dict[TreePath, np.ndarray]) -> None:
        if [each.tobytes() for each in x.values()] == [each.tobytes() for each in self._item(number).x.values()]:
            return
        if self._purpose.mends_data:
            raise ConfigError(
                "differs each time that it is read, as with a random transform. A Dataset is read once, which would "
                "freeze one draw. Take such transforms out, and say data.augment, as in 'data.augment=[crop,flip]'"
            )
        if self._split == "train":
            self._notes.trained_wrongly("its Dataset's random transforms were drawn only once")

    def _item(self, number: int) -> Item:
        item = self._dataset[number]
        if isinstance(item, Mapping):
            x, *rest = self._of_dictionary(item)
        elif not isinstance(item, tuple | list) or len(item) < 2:
            raise ConfigError("must be (x, y) or (x, y, client), or a dictionary with inputs and a `label`")
        elif self._has_masks:
            self._say("samples of three are read as token ids, their attention mask and a label")
            return Item({(INPUT_IDS,): as_array(item[0]), ("attention_mask",): as_array(item[1])}, _labels(item[2]), [])
        elif len(item) > 3 or (len(item) == 3 and self._has_two_inputs(item)):
            tensors = {at: leaf for place, own in enumerate(item[:-1]) for at, leaf in leaves_of(own, (place,)).items()}
            return Item({path: as_array(leaf) for path, leaf in tensors.items()}, _labels(item[-1]), [])
        else:
            x, *rest = item
        return Item(self._tensors(x), _labels(rest[0]), list(map(as_array, rest[1:])))

    def _has_two_inputs(self, item: Any) -> bool:
        if self._purpose.count_inputs() == 2 and len(leaves_of(item[0])) == 1:
            self._say("samples of three are read as two inputs and a label, as the model takes two")
            return True
        if not self._purpose.task.endswith(("tagging", "token")) and sum(map(np.size, _labels(item[1]).values())) > 1:
            self._say(
                "samples of three are read as (x, y, client), so the model predicts the second part. "
                "For two inputs and a label, give ((first, second), y)"
            )
        return False

    def _of_dictionary(self, item: Mapping[str, Any]) -> list[Any]:
        label = next((key for key in LABELS if key in item), None)
        if label is None:
            raise ConfigError(f"has the keys {', '.join(map(str, item))}, and needs one of {', '.join(LABELS)}")
        others = [key for key in item if key not in (*LABELS, "client")]
        self._keys.seen.update(others)
        numeric = [
            key for key in others if not isinstance(item[key], str | bytes | None) and key not in self._keys.ignored
        ]
        usual = next((key for key in INPUTS if key in item and key not in self._keys.ignored), None)
        is_old = not self._purpose.mends_data
        is_alone = usual is not None and (len(numeric) < 2 or (is_old and self._purpose.count_inputs() < 2))
        self._keys.main = None if is_alone or is_old else usual
        if unused := [str(key) for key in others if (key != usual if is_alone else key not in numeric)]:
            self._say(f"the model doesn't get the samples' {', '.join(unused)}")
        x = item[usual] if usual and is_alone else {key: item[key] for key in numeric}
        return [x, item[label], *([item["client"]] if "client" in item else [])]

    def _tensors(self, x: Any) -> dict[TreePath, np.ndarray]:
        given = leaves_of(x).items()
        self._keys.seen.update(x if isinstance(x, Mapping) else ())
        tensors = {path: as_array(leaf) for path, leaf in given if self._keys.ignored.isdisjoint(path[:1])}
        if not tensors:
            raise ConfigError("holds no tensor for the model")
        is_tuple = () not in tensors and all(isinstance(key, int) for path in tensors for key in path)
        if is_tuple and len({each.shape for each in tensors.values()}) == 1 and self._purpose.count_inputs() < 2:
            with contextlib.suppress(ValueError):  # Rows of one tensor, for a model that takes one.
                return {(): as_array(x)}
        return tensors

    def _naming(self, number: int) -> contextlib.AbstractContextManager[None]:
        return naming(f"sample {number} of the {self._split} data", Exception)

    def _say(self, text: str) -> None:
        if text not in self._said and text not in self._notes:
            self._notes.info(text)
        self._said.add(text)


def _labels(y: Any) -> dict[TreePath, np.ndarray]:
    """A tuple or a list of tensors of one shape is one tensor."""
    leaves = {path: as_array(leaf) for path, leaf in leaves_of(y).items()}
    is_one = isinstance(y, tuple | list) and len({(len(path), own.shape) for path, own in leaves.items()}) == 1
    return {(): np.stack(list(leaves.values()))} if is_one and len(leaves) == len(y) and () not in leaves else leaves


def _kind(value: np.ndarray) -> str:
    return "text" if value.dtype.kind == "U" else f"numbers on {value.ndim} axes" if value.ndim else "a number"


def _is_whole_number(value: Any) -> bool:
    return (
        isinstance(value, int | np.integer | torch.Tensor) and as_array(value).dtype.kind in "iu" and not np.ndim(value)
    )


def _is_masked_text(item: Any) -> bool:
    """Whether it is (ids, mask, label), where the mask is ones and then zeros, at which the ids are all the same."""
    if not isinstance(item, tuple | list) or [getattr(each, "ndim", 0) for each in item] != [1, 1, 0]:
        return False
    ids, mask = map(as_array, item[:2])
    if ids.dtype.kind != "i" or ids.shape != mask.shape or len(ids) < 2 or not mask[0]:
        return False
    return np.array_equal(mask, np.arange(len(mask)) < mask.sum()) and len(np.unique(ids[mask == 0])) < 2
