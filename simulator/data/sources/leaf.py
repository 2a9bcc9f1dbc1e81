"""The JSON files of LEAF (Caldas et al., arXiv 1812.01097): `users`, `num_samples` and `user_data`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from unicodedata import normalize

import numpy as np

from simulator.data.files.cache import joined
from simulator.data.files.decoding import read_text
from simulator.data.files.folders import files_under
from simulator.data.samples import Samples, Source
from simulator.data.sources.reader import SPLITS, Reader, split_named_in
from simulator.data.sources.tokens import NO_TOKEN, tokenized
from simulator.errors import ConfigError, require
from simulator.notes import WARNING

MOST_BYTES, MOST_AXES = 2**32, 5
FEMNIST = (1, 28, 28)


@dataclass(frozen=True)
class Leaf(Reader):
    path: str
    shape: tuple[int, ...] | Literal["auto"]
    test_fraction: float

    has_clients = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.shape == "auto" or min(self.shape, default=0) >= 1, "data.shape", self.shape, "auto or sizes from 1"
        )

    def read(self) -> Source:
        owners: dict[tuple[str, str], np.ndarray] = {}
        empty: list[str] = []
        x = joined(self._features(owners, empty))
        counts, y = list(map(len, owners.values())), np.concatenate(list(owners.values()))
        splits, clients = (np.repeat(names, counts) for names in zip(*owners, strict=True))
        notes = tuple(f"{WARNING}{len(empty)} users have no samples, such as {name}" for name in empty[:1])
        samples, source = Samples(x, y, clients), Source({}, None, self.test_fraction, notes=notes)
        if x.dtype.kind == "U":
            tokens = tokenized(["".join(np.asarray(x)), "".join(y)], None)
            ids = tokens.ids[0].reshape(len(x), -1)
            target = np.full_like(ids, NO_TOKEN)
            target[:, -1] = tokens.ids[1]
            samples = Samples(ids, np.zeros(len(x), np.int64), clients, target)
            source = replace(source, task="next_token", outputs=tokens.vocabulary, encoding=tokens.encoding)
        return replace(source, splits={str(name): samples[splits == name] for name in np.unique(splits)})

    def _features(self, labels: dict[tuple[str, str], np.ndarray], empty: list[str]) -> Iterator[np.ndarray]:
        """Each user's features. Its labels go into `labels`, by split and user."""
        first = None
        for split, file in _files(Path(self.path).expanduser()):
            for user, record in _users(file):
                try:
                    if (split, user) in labels:
                        raise ValueError(f"is in another file of the {split} split too")
                    if not record["x"]:
                        empty.append(f"{user} in {file}")
                        continue
                    x, y = _arrays(record)
                    form = f"x of {len(x[0])} characters" if x.dtype.kind == "U" else f"x of shape {x.shape[1:]}"
                    form += " and y of text" if y.dtype.kind == "U" else f" and y of shape {y.shape[1:]}"
                    if form != (first := first or form):
                        raise ValueError(f"has {form}, where others have {first}")
                except ValueError as error:
                    raise ConfigError(f"{file}, user {user}: {error}") from None
                labels[split, user] = y
                yield x if x.dtype.kind == "U" else self._shaped(x)
        if first is None:
            raise ConfigError(f"data.path={self.path}: holds no samples")

    def _shaped(self, x: np.ndarray) -> np.ndarray:
        if self.shape == "auto":
            return x.reshape(-1, *FEMNIST) if x.shape[1:] == (np.prod(FEMNIST),) else x
        require(np.prod(self.shape) == x[0].size, "data.shape", list(self.shape), f"a shape of {x[0].size} numbers")
        return x.reshape(-1, *self.shape)


def _files(root: Path) -> list[tuple[str, Path]]:
    """Each file and its split. Other folders beside train and test hold the same samples again, and are not read."""
    if not root.is_dir():
        return [("train", root)]
    for folder in (root, root / "data"):
        below = sorted(folder.iterdir()) if folder.is_dir() else []
        named = [(SPLITS[each.name.lower()], each) for each in below if each.name.lower() in SPLITS and each.is_dir()]
        if named:
            return [
                (split, file) for split, each in named for file in files_under(each) if file.suffix.lower() == ".json"
            ]
    files = [file for file in files_under(root) if file.suffix.lower() == ".json" and file.parent == root]
    return [(split_named_in(Path(file.stem)) or "train", file) for file in files]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value:
            raise ValueError(f"the key {key!r} stands twice in one object")
    return found


def _users(file: Path) -> Iterator[tuple[str, dict[str, list[Any]]]]:
    try:
        content = json.loads(read_text(file, MOST_BYTES), object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{file}: is nested too deeply; a sample may have {MOST_AXES} axes") from None
    for key, kind in (("users", list), ("user_data", dict)):
        if not isinstance(content, dict) or not isinstance(content.get(key), kind):
            raise ConfigError(f"{file}: not a LEAF file, since it has no {kind.__name__} under the key {key!r}")
    users, counts = [normalize("NFC", str(user)) for user in content["users"]], content.get("num_samples")
    records = {normalize("NFC", user): record for user, record in content.pop("user_data").items()}
    if odd := sorted(set(users) ^ records.keys()):
        raise ConfigError(f"{file}, user {odd[0]}: is in only one of 'users' and 'user_data'")
    if len(users) != len(records):
        raise ConfigError(f"{file}, user {max(users, key=users.count)}: stands twice in 'users'")
    if counts is not None and (not isinstance(counts, list) or len(counts) != len(users)):
        raise ConfigError(f"{file}: 'num_samples' must list a count for each of the {len(users)} users")
    for number, user in enumerate(users):
        record = records.pop(user)
        if not isinstance(record, dict) or not all(isinstance(record.get(key), list) for key in "xy"):
            raise ConfigError(f"{file}, user {user}: must have a list under 'x' and one under 'y'")
        sizes = len(record["x"]), len(record["y"]), len(record["y"]) if counts is None else counts[number]
        if not sizes[0] == sizes[1] == sizes[2]:
            raise ConfigError(
                "{}, user {}: has {} of x and {} of y, and num_samples is {!r}".format(file, user, *sizes)
            )
        yield user, record


def _arrays(record: dict[str, list[Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Raises ValueError."""
    x, y = record["x"], record["y"]
    labels = np.array(y) if all(isinstance(label, str) for label in y) else _numbers(y, "y")
    if not isinstance(x[0], str):
        features = _numbers(x, "x").astype(np.float32)
        return features[:, None] if features.ndim == 1 else features, labels
    for number, (text, label) in enumerate(zip(x, y, strict=True)):
        if not (isinstance(text, str) and isinstance(label, str) and 0 < len(text) == len(x[0]) and len(label) == 1):
            raise ValueError(
                f"sample {number}: where x is text, all must have one length, and y must be the next character"
            )
    return np.array(x), labels


def _numbers(values: list[Any], key: str) -> np.ndarray:
    def converted(value: Any) -> np.ndarray | None:
        try:
            array = np.array(value)
        except ValueError:
            return None
        sound = array.dtype.kind in "fiub" and array.size and (np.abs(array) <= np.finfo(np.float32).max).all()
        return array if sound else None

    if (array := converted(values)) is None or array.ndim > 1 + MOST_AXES:
        shapes = [None if (own := converted(value)) is None else own.shape for value in values]
        number = next((k for k, shape in enumerate(shapes) if shape is None or shape != shapes[0]), 0)
        raise ValueError(
            f"{key} of sample {number} must be finite numbers of one shape, with at most {MOST_AXES} axes: "
            + json.dumps(values[number])[:60]
        )
    return array
