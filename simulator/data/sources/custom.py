"""The user's own map-style `Dataset`, such as torchvision's, or arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from simulator import randomness
from simulator.choices import Custom, Fraction, option
from simulator.data.columns import Stored, name_of
from simulator.data.inputs import Inputs, Leaf
from simulator.data.reader import NEW_RUN, SPLITS, Names, OwnData, Purpose
from simulator.data.samples import Source
from simulator.data.sources import arrays, graphs
from simulator.data.sources.items import DatasetReader, Keys, as_array
from simulator.data.sources.trees import Given, Leaves, as_features, as_labels, leaves_of, with_trees
from simulator.errors import ConfigError, naming, nearest
from simulator.notes import Notes


@option("data=custom")
class CustomData(Custom, OwnData):
    test: dict[str, Any]
    """Arguments that differ for the test split."""
    ignore: Names
    """Keys of a Dataset's samples."""
    collate: str | None
    """The name of a function that makes the model's input of a list of samples."""
    positive: str | None
    test_fraction: Fraction

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        randomness.seed_globals(randomness.key(self.seed, "dataset"), torch.device("cpu"))
        given = self.instantiate("data")
        if self.test:
            given = {"train": given, "test": replace(self, arguments=self.arguments | self.test).instantiate("data")}
        notes, keys, collate = Notes(), Keys(set(self.named("ignore"))), self.collate
        if collate:  # How many arguments the model takes then says nothing of a sample.
            purpose = replace(purpose, count_inputs=NEW_RUN.count_inputs)
        with naming(f"data._target_={self._target_}", Exception):
            parts = given if isinstance(given, Mapping) and set(given) <= set(SPLITS) else {"train": given}
            if all(map(_is_arrays, parts.values())):
                given = {key: each for name, part in parts.items() for key, each in _named(part, SPLITS[name]).items()}
            if isinstance(given, Mapping) and any(str(key).partition(".")[0] == "x" for key in given):
                found, inputs = with_trees(_columns(given))
            else:
                if all(map(graphs.holds_graphs, parts.values())):
                    parts, collate = (
                        {name: graphs.Graphs(own) for name, own in parts.items()},
                        collate or graphs.COLLATE,
                    )
                    parts = parts["train"].splits() if list(parts) == ["train"] else parts
                found, inputs = _of_datasets(parts, purpose, keys, notes)
            splits = arrays.splits_of(found)
        if unknown := sorted(set(self.named("ignore")) - keys.seen):
            raise ConfigError(
                f"data.ignore={unknown[0]}: is no key of a Dataset's samples. {nearest(unknown[0], keys.seen)}"
            )
        if collate:
            inputs = replace(inputs or Inputs((Leaf((), (), "float"),)), collate=collate)
        return Source(splits, None, self.test_fraction, notes=tuple(notes), positive=self.positive, inputs=inputs)


def _of_datasets(
    parts: Mapping[str, Any], purpose: Purpose, keys: Keys, notes: Notes
) -> tuple[dict[str, Stored], Inputs | None]:
    """Their arrays, by an npz file's names."""
    x, y, clients = dict[str, Leaves](), dict[str, Leaves](), dict[str, Stored]()
    for name, dataset in parts.items():
        end = arrays.SUFFIXES[SPLITS[name]]
        x["x" + end], y["y" + end], client = DatasetReader(dataset, SPLITS[name], purpose, keys, notes).read()
        clients |= dict(zip(["client" + end], client, strict=False))
    features, inputs = as_features(x)
    return features | as_labels(y) | clients, inputs and replace(inputs, main=keys.main)


def _named(part: Any, split: str) -> dict[str, Any]:
    return {stem + arrays.SUFFIXES[split]: each for stem, each in zip(("x", "y", "client"), part, strict=False)}


def _is_arrays(given: Any) -> bool:
    """Whether it is (x, y) or (x, y, client), rather than a list of samples."""
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        return False
    if isinstance(given, list):
        return hasattr(type(given[0]), "shape")
    return isinstance(given[0], tuple | list | Mapping) or np.ndim(as_array(given[0])) > 0


def _columns(given: Mapping[str, Any]) -> dict[str, Given]:
    """With a key for each array in a tuple or a dictionary `x` or `y`, as in an npz file."""
    columns: dict[str, Given] = {}
    for key, value in sorted(given.items(), key=lambda each: each[0][0] != "y"):
        stem = "y" + key.partition(".")[0][1:]
        samples = next((len(own) for name, own in columns.items() if name.partition(".")[0] == stem), 0)
        is_tree = key[0] == "x" or (key[0] == "y" and isinstance(value, Mapping | list))
        for path, column in (_tree_of(value, samples) if is_tree else {(): as_array(value)}).items():
            columns[name_of(path, key)] = column
    return columns


def _tree_of(x: Any, samples: int) -> Leaves:
    """A list, and a tuple that is as long as the labels, hold samples. Other tuples, and dictionaries, hold arrays."""
    if isinstance(x, Mapping) or (isinstance(x, tuple) and len(x) != samples and () not in leaves_of(x)):
        branches = x.items() if isinstance(x, Mapping) else enumerate(x)
        return {(key, *path): own for key, branch in branches for path, own in _tree_of(branch, samples).items()}
    try:
        return {(): as_array(x)}
    except ValueError:
        return {(): list(map(as_array, x))}
