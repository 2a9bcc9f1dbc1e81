"""A partition as JSON, with the source's own row numbers, so that another tool can use the same split or supply one."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from simulator.choices import option
from simulator.data.federated import FederatedData, Split
from simulator.data.files.decoding import read_text
from simulator.data.partitions.partition import PartitionChoice
from simulator.data.samples import Samples
from simulator.errors import ConfigError, nearest

FORMAT, MOST_BYTES = 1, 2**32
NAMES = ("train", "val", "test")
# The client of held-out rows that have none.
NOBODY = ""


def saved(data: FederatedData, sizes: dict[str, int]) -> str:
    """`sizes` are those of the source's splits."""
    assert data.index is not None
    names = [*map(str, data.names), NOBODY]
    content: dict[str, Any] = {"format": FORMAT, "source": sizes}
    content["train"] = dict(
        zip(names, (own.tolist() for own in np.split(data.index[data.rows], data.offsets[1:-1])), strict=False)
    )
    for name, split in data.held_out.items():
        content[name] = {}
        for owner, row in zip(split.owner.tolist(), np.asarray(split.index).tolist(), strict=True):
            content[name].setdefault(names[owner], []).append(row)
    return json.dumps(content | {"unseen": [names[client] for client in data.set_aside]}) + "\n"


@dataclass(frozen=True)
class Listed:
    train: Samples
    """Without the rows that serve as test data."""
    rows: np.ndarray
    owner: np.ndarray
    """The client of each of `rows`."""
    held_out: dict[str, Split]
    names: np.ndarray
    unseen: tuple[str, ...]


@option("partition=file")
class FromFile(PartitionChoice):
    path: str

    def read(self, splits: dict[str, Samples]) -> Listed:
        """A held-out split's rows count in the source's split of that name, or else in its training split."""
        content = self._content({name: len(samples.y) for name, samples in splits.items()})
        numbers = {name: number for number, name in enumerate(content["train"])}
        listed = {name: self._rows(content[name], name, numbers, splits) for name in NAMES if name in content}
        shared = [name for name in listed if name == "train" or name not in splits]
        for one, other in ((one, other) for one in shared for other in shared if one < other):
            if len(both := np.intersect1d(listed[one][0], listed[other][0])):
                raise self._fault(f"row {both[0]} is under both {one} and {other}")
        rows, owner = listed.pop("train")
        held_out = {}
        for name, (own, owners) in listed.items():
            order = np.argsort(own, kind="stable")
            if len(own):
                held_out[name] = Split.of(splits.get(name, splits["train"])[own[order]], owners[order])
        kept = np.union1d(rows, listed["val"][0] if "val" in shared else rows)
        names = np.array(list(numbers))
        if all(name.isascii() and name.isdigit() and name == str(int(name)) and len(name) < 19 for name in numbers):
            names = names.astype(np.int64)
        train = splits["train"] if len(kept) == len(splits["train"].y) else splits["train"][kept]
        unseen = tuple(map(str, content.get("unseen", ())))
        return Listed(replace(train, client=None), np.searchsorted(kept, rows), owner, held_out, names, unseen)

    def _fault(self, cause: str) -> ConfigError:
        return ConfigError(f"partition.path={self.path}: {cause}")

    def _content(self, sizes: dict[str, int]) -> dict[str, Any]:
        try:
            content = json.loads(read_text(Path(self.path).expanduser(), MOST_BYTES))
        except (ValueError, RecursionError) as error:
            raise self._fault(f"not valid JSON ({error})") from None
        if not isinstance(content, dict) or "train" not in content:
            content = {"train": content}
        keys = (*NAMES, "format", "source", "unseen")
        if unknown := [key for key in content if key not in keys]:
            raise self._fault(f"unknown key {unknown[0]!r}. {nearest(unknown[0], keys)}")
        if content.get("format", FORMAT) != FORMAT:
            raise self._fault(f"has format {content['format']}, and this version of fedstack reads {FORMAT}")
        if content.get("source", sizes) != sizes:
            raise self._fault(f"is for a source with the rows {content['source']}, and this one has {sizes}")
        if not isinstance(content.get("unseen", []), list):
            raise self._fault("unseen must be a list of clients")
        for name in set(NAMES) & content.keys():
            if isinstance(content[name], list):
                content[name] = {str(client): rows for client, rows in enumerate(content[name])}
            if not isinstance(content[name], dict) or not content["train"]:
                raise self._fault(f"{name} must give a list of rows for each client")
        return content

    def _rows(
        self, clients: dict[str, Any], name: str, numbers: dict[str, int], splits: dict[str, Samples]
    ) -> tuple[np.ndarray, np.ndarray]:
        size = len(splits.get(name, splits["train"]).y)
        for client, rows in clients.items():
            if client not in numbers and client != NOBODY:
                raise self._fault(f"client {client} is under {name}, but not under train")
            if not isinstance(rows, list) or not all(type(row) is int and 0 <= row < size for row in rows):
                raise self._fault(f"{name}, client {client}: must be a list of rows from 0 to {size - 1}")
        owners = np.array([numbers.get(client, -1) for client in clients], np.int64)
        return np.array([row for rows in clients.values() for row in rows], np.int64), owners.repeat(
            list(map(len, clients.values()))
        )
