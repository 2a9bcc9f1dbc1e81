"""The user's own map-style `Dataset`, such as torchvision's, or arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from simulator import randomness
from simulator.choices import Custom, Fraction, option
from simulator.data.inputs import name_of
from simulator.data.reader import NEW_RUN, SPLITS, Names, OwnData, Purpose
from simulator.data.samples import Source
from simulator.data.sources import arrays
from simulator.data.sources.items import DatasetReader, Keys, as_array
from simulator.data.sources.trees import Column, Tree, leaves_of, packed, with_trees_packed
from simulator.errors import ConfigError, naming, nearest
from simulator.notes import Notes


@option("data=custom")
class CustomData(Custom, OwnData):
    test: dict[str, Any]
    """Arguments that differ for the test split."""
    ignore: Names
    """Keys of a Dataset's samples."""
    positive: str | None
    test_fraction: Fraction

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        randomness.seed_globals(randomness.key(self.seed, "dataset"), torch.device("cpu"))
        given = self.instantiate("data")
        if self.test:
            given = {"train": given, "test": replace(self, arguments=self.arguments | self.test).instantiate("data")}
        notes, keys = Notes(), Keys(set(self.named("ignore")))
        with naming(f"data._target_={self._target_}", Exception):
            parts = given if isinstance(given, Mapping) and set(given) <= set(SPLITS) else {"train": given}
            if all(map(_is_arrays, parts.values())):
                given = {key: each for name, part in parts.items() for key, each in _named(part, SPLITS[name]).items()}
            if isinstance(given, Mapping) and any(str(key).partition(".")[0] == "x" for key in given):
                found, inputs = with_trees_packed(_columns(given))
            else:
                found, trees = {}, dict[str, Tree]()
                for name, dataset in parts.items():
                    columns, rest = DatasetReader(dataset, SPLITS[name], purpose, keys, notes).read()
                    trees["x" + arrays.SUFFIXES[SPLITS[name]]] = columns
                    found |= _named([None, *rest], SPLITS[name])
                features, inputs = packed(trees)
                found, inputs = found | features, inputs and replace(inputs, main=keys.main)
            splits = arrays.splits_of(found, inputs)
        if unknown := sorted(set(self.named("ignore")) - keys.seen):
            raise ConfigError(
                f"data.ignore={unknown[0]}: is no key of a Dataset's samples. {nearest(unknown[0], keys.seen)}"
            )
        return Source(splits, None, self.test_fraction, notes=tuple(notes), positive=self.positive, inputs=inputs)


def _named(part: Any, split: str) -> dict[str, Any]:
    return {stem + arrays.SUFFIXES[split]: each for stem, each in zip(("x", "y", "client"), part, strict=False)}


def _is_arrays(given: Any) -> bool:
    """Whether it is (x, y) or (x, y, client), rather than a list of samples."""
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        return False
    if isinstance(given, list):
        return hasattr(given[0], "shape")
    return isinstance(given[0], tuple | list | Mapping) or np.ndim(as_array(given[0])) > 0


def _columns(given: Mapping[str, Any]) -> dict[str, Column]:
    """With a key for each array in a tuple or a dictionary `x`, as in an npz file."""
    columns: dict[str, Column] = {}
    for key, value in given.items():
        labels = given.get("y" + key.partition(".")[0][1:], ())
        for path, column in (_tree_of(value, len(labels)) if key[0] == "x" else {(): as_array(value)}).items():
            columns[key + name_of(path)[1:]] = column
    return columns


def _tree_of(x: Any, samples: int) -> Tree:
    """A list, and a tuple that is as long as the labels, hold samples. Other tuples, and dictionaries, hold arrays."""
    if isinstance(x, Mapping) or (isinstance(x, tuple) and len(x) != samples and () not in leaves_of(x)):
        branches = x.items() if isinstance(x, Mapping) else enumerate(x)
        return {(key, *path): own for key, branch in branches for path, own in _tree_of(branch, samples).items()}
    try:
        return {(): as_array(x)}
    except ValueError:
        return {(): list(map(as_array, x))}
