"""Reading a map-style `Dataset`: which part of an item is the model's input, the label and the client."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from simulator.data.files.cache import joined
from simulator.data.files.pictures import converted
from simulator.data.inputs import TreePath, name_of
from simulator.data.sources import arrays
from simulator.data.sources.reader import Purpose
from simulator.data.sources.trees import Tree, leaves_of
from simulator.errors import ConfigError, one_line
from simulator.notes import Notes

CHUNK_BYTES = 2**25
INPUTS, LABELS = ("x", "image", "img", "input", "features"), ("y", "label", "target", "labels")


class Item(NamedTuple):
    x: dict[TreePath, np.ndarray]
    rest: list[np.ndarray]
    """The label, and the client if there is one."""


class _Uneven(Exception):
    """The samples are not one tensor each, of one shape."""


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    except Exception as error:
        raise ConfigError(f"{source}: {one_line(error)}") from error


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    if hasattr(value, "getbands"):  # A Pillow picture.
        pixels = np.asarray(converted(value, "L" if value.getbands()[0] in "1LI" else "RGB"))
        return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object and all(isinstance(each, str) for each in array.flat) else array


class DatasetReader:
    def __init__(self, dataset: Any, split: str, purpose: Purpose, notes: Notes) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            kind = type(dataset).__name__
            raise ConfigError(f"the {split} data is a {kind}, not a Dataset with a length and samples")
        self._dataset, self._split, self._purpose, self._notes = dataset, split, purpose, notes
        self._rest: list[list[np.ndarray]] = []
        self._said: set[str] = set()

    def read(self) -> tuple[Tree, list[np.ndarray]]:
        """The inputs, and then the labels and any clients."""
        try:
            paths: list[TreePath] = []
            features = joined(self._chunks(paths))
            columns: Tree = {paths[0]: features}
        except _Uneven:
            samples = [{path: each.copy() for path, each in x.items()} for x in self._inputs()]
            columns = {path: [x[path] for x in samples] for path in samples[0]}
        return columns, [np.stack(column) for column in zip(*self._rest, strict=True)]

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
                x, rest = self._item(number)
                if not number and not all(map(np.array_equal, x.values(), self._item(0).x.values())):
                    self._say(f"the {self._split} data has random transforms, which are drawn once; use data.augment")
                form = sorted(map(name_of, x)), [(each.shape, each.dtype.kind == "U") for each in rest]
                if form != (first := first or form):
                    raise ConfigError(
                        f"differs from the first in shape or type: {', '.join(form[0])} and {rest}, "
                        f"not {', '.join(first[0])} and {self._rest[0]}"
                    )
            self._rest.append([each.copy() for each in rest])
            yield x

    def _item(self, number: int) -> Item:
        item = self._dataset[number]
        if isinstance(item, Mapping):
            x, *rest = self._of_dictionary(item)
        elif not isinstance(item, tuple | list) or len(item) < 2:
            raise ConfigError("must be (x, y) or (x, y, client), or a dictionary with inputs and a `label`")
        elif len(item) > 3 or (len(item) == 3 and self._has_two_inputs(item)):
            tensors = {at: leaf for place, own in enumerate(item[:-1]) for at, leaf in leaves_of(own, (place,)).items()}
            return Item({path: as_array(leaf) for path, leaf in tensors.items()}, [as_array(item[-1])])
        else:
            x, *rest = item
        return Item(self._tensors(x), list(map(as_array, rest)))

    def _has_two_inputs(self, item: Any) -> bool:
        if self._purpose.count_inputs() == 2 and len(leaves_of(item[0])) == 1:
            self._say("samples of three are read as two inputs and a label, as the model takes two", warn=False)
            return True
        if np.size(as_array(item[1])) > 1:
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
        numeric = [key for key in others if not isinstance(item[key], str | bytes | None)]
        usual = next((key for key in INPUTS if key in item), None)
        is_alone = usual is not None and (len(numeric) < 2 or self._purpose.count_inputs() < 2)
        if unused := [str(key) for key in others if (key != usual if is_alone else key not in numeric)]:
            self._say(f"the model doesn't get the samples' {', '.join(unused)}", warn=False)
        x = item[usual] if usual and is_alone else {key: item[key] for key in numeric}
        return [x, item[label], *([item["client"]] if "client" in item else [])]

    def _tensors(self, x: Any) -> dict[TreePath, np.ndarray]:
        tensors = {path: as_array(leaf) for path, leaf in leaves_of(x).items()}
        if not tensors:
            raise ConfigError("holds no tensor for the model")
        is_tuple = () not in tensors and all(isinstance(key, int) for path in tensors for key in path)
        if is_tuple and len({each.shape for each in tensors.values()}) == 1 and self._purpose.count_inputs() < 2:
            with contextlib.suppress(ValueError):  # Rows of one tensor, for a model that takes one.
                return {(): as_array(x)}
        return tensors

    def _naming(self, number: int) -> contextlib.AbstractContextManager[None]:
        return naming(f"sample {number} of the {self._split} data")

    def _say(self, text: str, warn: bool = True) -> None:
        if text not in self._said and not any(text in note for note in self._notes):
            (self._notes.warn if warn else self._notes.info)(text)
        self._said.add(text)
