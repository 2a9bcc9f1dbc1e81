"""LEAF's JSON files, user by user: `users`, `num_samples` and `user_data`."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from simulator.data.files.decoding import read_text
from simulator.data.files.folders import files_under
from simulator.data.reader import SPLITS, split_named_in
from simulator.errors import ConfigError
from simulator.notes import Notes, counted

MOST_BYTES, MOST_AXES = 2**32, 5


class User(NamedTuple):
    name: str
    split: str
    file: Path
    x: list[Any]
    y: list[Any]

    def fault(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.file}, user {self.name}: {cause}")


def users_under(root: Path, notes: Notes) -> Iterator[User]:
    """Those with samples, once for each split. One file is in memory at a time."""
    seen, empty, miscounted = set(), [], []
    for split, file in _files(root):
        for user, count in _users(file, split):
            if (split, user.name) in seen:
                raise user.fault(f"is in another file of the {split} split too")
            if count != len(user.x):
                miscounted.append(f"{user.name} in {file} has {len(user.x)}, not {json.dumps(count)[:20]}")
            if user.x:
                seen.add((split, user.name))
                yield user
            else:
                empty.append(f"{user.name} in {file}")
    if empty:
        notes.warn(f"{len(empty)} users have no samples, such as {empty[0]}")
    if miscounted:
        notes.warn(
            f"num_samples disagrees with the rows of {counted(len(miscounted), 'user')}, and the rows are used: "
            f"{miscounted[0]}. LEAF's own script counts 79 too many in Shakespeare's test files"
        )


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


def _users(file: Path, split: str) -> Iterator[tuple[User, Any]]:
    """Each user, and what `num_samples` says of it."""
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
        raise ConfigError(f"{file}, user {Counter(users).most_common(1)[0][0]}: stands twice in 'users'")
    if counts is not None and (not isinstance(counts, list) or len(counts) != len(users)):
        raise ConfigError(f"{file}: 'num_samples' must list a count for each of the {len(users)} users")
    for number, user in enumerate(users):
        record = records.pop(user)
        if not isinstance(record, dict) or not all(isinstance(record.get(key), list) for key in "xy"):
            raise ConfigError(f"{file}, user {user}: must have a list under 'x' and one under 'y'")
        x, y = record["x"], record["y"]
        if len(x) != len(y):
            raise ConfigError(f"{file}, user {user}: has {len(x)} of x and {len(y)} of y")
        yield User(user, split, file, x, y), len(x) if counts is None else counts[number]
