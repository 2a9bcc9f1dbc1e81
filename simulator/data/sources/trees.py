"""The tensors of the user's samples, checked and stored as columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simulator.data.columns import Column, Ragged, Stored, Tree, TreePath, name_of
from simulator.data.files.cache import joined
from simulator.data.inputs import Inputs, Leaf
from simulator.data.lazy import Features, Lazy
from simulator.data.sources import arrays
from simulator.errors import ConfigError

Given = Features | list[np.ndarray]
"""One tensor of every sample. Those in a list may differ in size."""
Leaves = dict[TreePath, Given]

CHUNK_VALUES, DEEPEST = 2**23, 8
DTYPES = {"f": np.float32, "i": np.int64, "b": np.bool_, "pixels": np.uint8}


def leaves_of(tree: Any, path: TreePath = ()) -> dict[TreePath, Any]:
    """A tuple or a list of nothing but numbers, however nested, is one tensor."""
    if not _is_branch(tree):
        return {path: tree}
    if len(path) == DEEPEST:
        raise ConfigError(f"'{name_of(path)}' is nested more than {DEEPEST} deep")
    branches = [(str(key), value) for key, value in tree.items()] if isinstance(tree, Mapping) else enumerate(tree)
    return {at: leaf for key, branch in branches for at, leaf in leaves_of(branch, (*path, key)).items()}


def _is_branch(tree: Any) -> bool:
    if isinstance(tree, tuple | list):
        return any(getattr(each, "ndim", 0) or hasattr(each, "getbands") or _is_branch(each) for each in tree)
    return isinstance(tree, Mapping)


def with_trees(given: Mapping[str, Any]) -> tuple[dict[str, Stored], Inputs | None]:
    """Arrays by an npz file's names, where `x.0` and `x.1` stand for a tuple, and `x.NAME` for a dictionary."""
    trees: dict[str, dict[str, Leaves]] = {"x": {}, "y": {}, "c": {}}
    for key, column in given.items():
        arrays.check_key(key)
        stem, *steps = key.split(".")
        trees[stem[0]].setdefault(stem, {})[tuple(int(step) if step.isdecimal() else step for step in steps)] = column
    features, inputs = as_features(trees["x"]) if trees["x"] else ({}, None)
    return {key: given[key] for key in trees["c"]} | features | (as_labels(trees["y"]) if trees["y"] else {}), inputs


def as_features(splits: Mapping[str, Leaves]) -> tuple[dict[str, Stored], Inputs | None]:
    """Each split's. Without `Inputs`, a sample is one tensor, which is the model's only argument."""
    found, path = _stored(splits, "x"), next(iter(next(iter(splits.values()))))
    if isinstance(first := next(iter(found.values())), Tree):
        return found, Inputs.of(first)
    return found, Inputs((Leaf(path, (), "float"),)) if path else None


def as_labels(splits: Mapping[str, Leaves]) -> dict[str, Stored]:
    return _stored(splits, "y")


def _stored(splits: Mapping[str, Leaves], stem: str) -> dict[str, Stored]:
    """One tensor of one shape stays an array, and is checked later."""
    first, paths = next(iter(splits)), list(next(iter(splits.values())))
    for name, leaves in splits.items():
        if set(leaves) != set(paths):
            ours, theirs = _names(paths, stem), _names(list(leaves), stem)
            raise ConfigError(f"'{first}' has the tensors {ours}, but '{name}' has {theirs}")
    _check_tree(paths, stem)
    alone = {name: leaves[paths[0]] for name, leaves in splits.items()}
    if len(paths) == 1 and len({each.shape for own in alone.values() if isinstance(own, list) for each in own}) < 2:
        return {name: np.stack(own) if isinstance(own, list) else own for name, own in alone.items()}
    for name, leaves in splits.items():
        counts = {len(each) if getattr(each, "ndim", 1) else 0 for each in leaves.values()}
        if len(counts) > 1 or 0 in counts:
            raise ConfigError(f"the tensors of '{name}' must have one number of samples, not {sorted(counts)}")
    columns = {path: _columns(name_of(path, stem), [leaves[path] for leaves in splits.values()]) for path in paths}
    return {name: Tree({path: own[place] for path, own in columns.items()}) for place, name in enumerate(splits)}


def _names(paths: list[TreePath], stem: str) -> str:
    return ", ".join(name_of(path, stem) for path in paths)


def _check_tree(paths: list[TreePath], stem: str) -> None:
    if not paths:
        raise ConfigError(f"a sample holds no tensor for {'the model' if stem == 'x' else 'its label'}")
    for node in {path[:depth] for path in paths for depth in range(len(path))}:
        keys = {path[len(node)] for path in paths if path[: len(node)] == node and path != node}
        if node in paths or not (keys == set(range(len(keys))) or all(isinstance(key, str) for key in keys)):
            raise ConfigError(
                f"'{name_of(node, stem)}' must be one tensor, or a tuple numbered from 0, or a dictionary; "
                f"there are {_names(paths, stem)}"
            )


def _columns(name: str, splits: list[Given]) -> list[Column]:
    """One tensor's column in each split."""
    forms = set()
    for given in splits:
        each = given if isinstance(given, list) else [np.asarray(given[:1])[0]]
        forms |= {(own.shape, own.dtype if own.size else None) for own in each}
    shapes, dtypes = {shape for shape, _ in forms}, {dtype for _, dtype in forms if dtype is not None}
    if wrong := [dtype for dtype in dtypes if dtype.kind not in "fiub"]:
        raise ConfigError(f"'{name}' must hold numbers, not {wrong[0]}")
    if not dtypes:
        raise ConfigError(f"'{name}' is empty in every sample")
    if len(axes := set(map(len, shapes))) > 1:
        raise ConfigError(f"'{name}' differs in its number of axes: {min(shapes, key=len)} and {max(shapes, key=len)}")
    are_pictures = name[0] == "x" and max(axes) > 1
    kinds = {"pixels" if dtype == np.uint8 and are_pictures else dtype.kind.replace("u", "i") for dtype in dtypes}
    if "pixels" in kinds and len(kinds) > 1:
        raise ConfigError(f"'{name}' holds pixels as uint8 in some samples, and other numbers in others")
    dtype = next(dtype for kind, dtype in DTYPES.items() if kind in kinds)
    if len(shapes) == 1:
        return [given if isinstance(given, Lazy) else joined(_chunks(given, name, dtype)) for given in splits]
    if not any(isinstance(given, list) for given in splits):
        raise ConfigError(f"'{name}' has shape {min(shapes)} in one split, and {max(shapes)} in another")
    samples = [given if isinstance(given, list) else list(np.asarray(given)) for given in splits]
    for row, own in (each for split in samples for each in enumerate(split)):
        if own.size and (own.dtype.kind == "f" or own.dtype == np.uint64):
            arrays.features(own[None], name, row)
    return [*Ragged.of(samples, dtype)]


def _chunks(given: Given, name: str, dtype: type) -> Iterator[np.ndarray]:
    size = CHUNK_VALUES // np.asarray(given[:1]).size + 1
    for start in range(0, len(given), size):
        chunk = np.asarray(given[start : start + size])
        yield arrays.features(chunk, name, start).reshape(chunk.shape).astype(dtype, copy=False)
