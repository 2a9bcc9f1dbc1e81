"""Packing the tensors of a sample into one row, as `Inputs` describes it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simulator.data.files.cache import joined
from simulator.data.inputs import Inputs, Leaf, TreePath, name_of
from simulator.data.lazy import Features
from simulator.data.sources import arrays
from simulator.errors import ConfigError

Column = Features | list[np.ndarray]
"""One tensor of every sample. Those in a list may differ in size."""
Tree = dict[TreePath, Column]

EXACT = 2**24  # The whole numbers that float32 holds.
CHUNK_VALUES, MOST_VALUES, DEEPEST = 2**23, 2**33, 8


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


def with_trees_packed(given: Mapping[str, Any]) -> tuple[dict[str, Features], Inputs | None]:
    """Arrays by an npz file's names, where `x.0` and `x.1` stand for a tuple, and `x.NAME` for a dictionary."""
    trees: dict[str, Tree] = {}
    for key, column in given.items():
        arrays.check_key(key)
        stem, *steps = key.split(".")
        if stem[0] == "x":
            trees.setdefault(stem, {})[tuple(int(step) if step.isdecimal() else step for step in steps)] = column
    features, inputs = packed(trees) if trees else ({}, None)
    return {key: column for key, column in given.items() if key[0] != "x"} | features, inputs


def packed(splits: Mapping[str, Tree]) -> tuple[dict[str, Features], Inputs | None]:
    """Each split's features. Without `Inputs`, a sample is one tensor, which is the model's only argument."""
    first, paths = next(iter(splits)), list(next(iter(splits.values())))
    for name, columns in splits.items():
        if set(columns) != set(paths):
            raise ConfigError(f"'{first}' has the tensors {_names(paths)}, but '{name}' has {_names(list(columns))}")
    _check_tree(paths)
    if len(paths) == 1 and not any(isinstance(columns[paths[0]], list) for columns in splits.values()):
        alone: dict[str, Any] = {name: columns[paths[0]] for name, columns in splits.items()}
        return alone, Inputs((Leaf(paths[0], (), "float"),)) if paths[0] else None
    for name, columns in splits.items():
        counts = {len(each) if getattr(each, "ndim", 1) else 0 for each in columns.values()}
        if len(counts) > 1 or 0 in counts:
            raise ConfigError(f"the tensors of '{name}' must have one number of samples, not {sorted(counts)}")
    inputs = Inputs(tuple(_leaf(path, [columns[path] for columns in splits.values()]) for path in paths))
    if not inputs.is_packed:
        return packed({name: {paths[0]: np.asarray(columns[paths[0]])} for name, columns in splits.items()})
    samples, width = sum(len(columns[paths[0]]) for columns in splits.values()), inputs.starts[-1]
    if samples * width > MOST_VALUES:
        raise ConfigError(
            f"{samples:,} samples, padded to the largest, come to {samples * width:,} values, and the limit is "
            f"{MOST_VALUES:,}; cut the longest ones short"
        )
    return {name: joined(_rows(columns, inputs)) for name, columns in splits.items()}, inputs


def _names(paths: list[TreePath]) -> str:
    return ", ".join(map(name_of, paths))


def _check_tree(paths: list[TreePath]) -> None:
    if not paths:
        raise ConfigError("a sample holds no tensor for the model")
    for node in {path[:depth] for path in paths for depth in range(len(path))}:
        keys = {path[len(node)] for path in paths if path[: len(node)] == node and path != node}
        if node in paths or not (keys == set(range(len(keys))) or all(isinstance(key, str) for key in keys)):
            raise ConfigError(
                f"'{name_of(node)}' must be one tensor, or a tuple numbered from 0, or a dictionary; "
                f"there are {_names(paths)}"
            )


def _leaf(path: TreePath, columns: list[Column]) -> Leaf:
    name, forms = name_of(path), set()
    for column in columns:
        each = column if isinstance(column, list) else [np.asarray(column[:1])[0]]
        forms |= {(own.shape, own.dtype if own.size else None) for own in each}
    shapes, dtypes = {shape for shape, _ in forms}, {dtype for _, dtype in forms if dtype is not None}
    if wrong := [dtype for dtype in dtypes if dtype.kind not in "fiub"]:
        raise ConfigError(f"'{name}' must hold numbers, not {wrong[0]}")
    if not dtypes:
        raise ConfigError(f"'{name}' is empty in every sample")
    if len(set(map(len, shapes))) > 1:
        raise ConfigError(f"'{name}' differs in its number of axes: {min(shapes, key=len)} and {max(shapes, key=len)}")
    sizes = list(zip(*shapes, strict=True))
    kinds = {"pixels" if dtype == np.uint8 and len(sizes) > 1 else dtype.kind.replace("u", "i") for dtype in dtypes}
    if "pixels" in kinds and len(kinds) > 1:
        raise ConfigError(f"'{name}' holds pixels as uint8 in some samples, and other numbers in others")
    kind = "float" if "f" in kinds else "integer" if "i" in kinds else "bool" if "b" in kinds else "pixels"
    ragged = tuple(axis for axis, own in enumerate(sizes) if min(own) < max(own))
    if ragged and not any(isinstance(column, list) for column in columns):
        raise ConfigError(f"'{name}' has shape {min(shapes)} in one split, and {max(shapes)} in another")
    return Leaf(path, tuple(map(max, sizes)), kind, ragged)


def _rows(columns: Tree, inputs: Inputs) -> Iterator[np.ndarray]:
    count, step = len(next(iter(columns.values()))), CHUNK_VALUES // inputs.starts[-1] + 1
    for start in range(0, count, step):
        blocks = [_block(leaf, columns[leaf.path][start : start + step], start) for leaf in inputs.leaves]
        yield np.concatenate(blocks, 1)


def _block(leaf: Leaf, samples: Column, first_row: int) -> np.ndarray:
    """Some samples' part of their rows."""
    values = np.full((len(samples), *leaf.shape), np.nan, np.float32)
    sizes = np.zeros((len(samples), len(leaf.ragged)), np.float32)
    groups = [(row, own[None]) for row, own in enumerate(samples)] if isinstance(samples, list) else [(0, samples)]
    for row, group in groups:
        rows, shape = slice(row, row + len(group)), group.shape[1:]
        sizes[rows] = [shape[axis] for axis in leaf.ragged]
        if 0 not in group.shape:
            checked = arrays.features(np.asarray(group), name_of(leaf.path), first_row + row).reshape(group.shape)
            if leaf.kind == "integer" and max(-int(checked.min()), int(checked.max())) > EXACT:
                raise ConfigError(f"'{name_of(leaf.path)}' holds whole numbers past {EXACT:,}; number them from 0")
            values[(rows, *map(slice, shape))] = checked
    return np.concatenate([values.reshape(len(samples), leaf.size), sizes], 1)
