"""The user's own map-style `Dataset`, such as torchvision's, or arrays. Each sample is read once."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from simulator import randomness
from simulator.choices import Custom
from simulator.data.files.cache import joined
from simulator.data.files.pictures import converted
from simulator.data.samples import Samples, Source
from simulator.data.sources import arrays
from simulator.data.sources.reader import SPLITS, Reader
from simulator.errors import ConfigError, one_line
from simulator.notes import Notes

CHUNK_BYTES = 2**25
FIELDS = (("x", "image", "img", "input", "features"), ("y", "label", "target", "labels"), ("client",))


@dataclass(frozen=True)
class CustomData(Custom, Reader):
    test: dict[str, Any]
    """Arguments that differ for the test split."""
    positive: str | None
    test_fraction: float

    def read(self) -> Source:
        randomness.seed_globals(randomness.key(self.seed, "dataset"), torch.device("cpu"))
        given = self.instantiate("data")
        if self.test:
            given = {"train": given, "test": replace(self, arguments=self.arguments | self.test).instantiate("data")}
        notes = Notes()
        with _naming(f"data._target_={self._target_}"):
            parts = given if isinstance(given, Mapping) and set(given) <= set(SPLITS) else {"train": given}
            if all(map(_is_arrays, parts.values())):
                given = {
                    stem + arrays.SUFFIXES[SPLITS[name]]: array
                    for name, part in parts.items()
                    for stem, array in zip(("x", "y", "client"), part, strict=False)
                }
            if isinstance(given, Mapping) and "x" in given:
                splits = arrays.splits_of({key: _array(value) for key, value in given.items()})
            else:
                splits = {SPLITS[name]: _samples(dataset, SPLITS[name], notes) for name, dataset in parts.items()}
                arrays.check_alike(splits)
        return Source(splits, None, self.test_fraction, notes=tuple(notes), positive=self.positive)


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    except Exception as error:
        raise ConfigError(f"{source}: {one_line(error)}") from error


def _is_arrays(given: Any) -> bool:
    """Whether it is (x, y) or (x, y, client), rather than a list of samples."""
    if isinstance(given, list):
        return len(given) in (2, 3) and hasattr(given[0], "shape")
    return isinstance(given, tuple) and len(given) in (2, 3) and np.ndim(_array(given[0])) > 0


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    if hasattr(value, "getbands"):  # A Pillow picture.
        pixels = np.asarray(converted(value, "L" if value.getbands()[0] in "1LI" else "RGB"))
        return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object and all(isinstance(each, str) for each in array.flat) else array


def _item(dataset: Any, number: int) -> list[np.ndarray]:
    item = dataset[number]
    if isinstance(item, Mapping):
        item = [item[key] for names in FIELDS for key in [name for name in names if name in item][:1]]
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise ConfigError("must be (x, y) or (x, y, client), or a dictionary with those keys")
    return list(map(_array, item))


def _samples(dataset: Any, split: str, notes: Notes) -> Samples:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise ConfigError(f"the {split} data is a {type(dataset).__name__}, not a Dataset with a length and samples")
    rest: list[list[np.ndarray]] = []

    def chunks() -> Iterator[np.ndarray]:
        held, first = [], None
        for number in range(len(dataset)):
            with _naming(f"sample {number} of the {split} data"):
                x, *others = _item(dataset, number)
                if not number and not np.array_equal(x, _item(dataset, 0)[0]):
                    notes.warn(f"the {split} data has random transforms, which are drawn once; use data.augment")
                x = arrays.features(x[None], "x")
                form = arrays.describe(x), [(each.shape, each.dtype.kind == "U") for each in others]
                if form != (first := first or form):
                    raise ConfigError(
                        f"differs from the first in shape or type: {form[0]} and {others}, not {first[0]} and {rest[0]}"
                    )
            held.append(x.copy())
            rest.append([each.copy() for each in others])
            if len(held) * x.nbytes > CHUNK_BYTES or number == len(dataset) - 1:
                yield np.concatenate(held)
                held = []

    x = joined(chunks())
    y, *client = (np.stack(column) for column in zip(*rest, strict=True))
    return Samples(x, arrays.labels(y, "y", len(x)), arrays.names(client[0], "client", len(x)) if client else None)
