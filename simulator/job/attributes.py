"""Noticing state that a user's algorithm, task or component keeps in its own attributes.

No checkpoint has such state, and each rank has its own. So a result that read it would vary on resume, and with the
number of ranks unless it is the same on all.
"""

import zlib
from collections import Counter

import numpy as np
from torch import Tensor

from simulator.errors import ConfigError
from simulator.notes import Notes
from simulator.runtime.group import Group
from simulator.torch_internals import tree_flatten

SAMPLED_VALUES = 4096


class AttributeWatch:
    """An attribute that changes in one round is a cache. One that goes on changing is state."""

    def __init__(self, objects: dict[str, object], may_differ: bool) -> None:
        """`objects` are by config group. `may_differ` is the user's word that no result depends on such state."""
        self._objects = {
            group: each
            for group, each in objects.items()
            if each is not None and not type(each).__module__.startswith("simulator.")
        }
        self._may_differ = may_differ
        self._marks = self._now()
        self._changes: Counter[str] = Counter()
        self.unsaved: list[str] = []
        """The attributes that are state, on any rank."""

    def check(self, group: Group, notes: Notes) -> None:
        """After each round."""
        if not self._objects:
            return
        before, self._marks = self._marks, self._now()
        self._changes.update(name for name, mark in self._marks.items() if before.get(name) != mark)
        ranks = group.gather((self._marks, [name for name, count in self._changes.items() if count > 1]))
        for name in sorted({name for _, changing in ranks for name in changing}):
            if len({marks.get(name) for marks, _ in ranks}) > 1 and not self._may_differ:
                raise ConfigError(
                    f"the {name} changes from round to round, and differs between ranks, so the result would vary "
                    "with nprocs. Keep it in the state that checkpoints have, such as pack.state for a client's. "
                    "If no result depends on it, add accept_changes=true"
                ).by_all()
            if name not in self.unsaved:
                self.unsaved.append(name)
                notes.warn(f"the {name} changes from round to round. No checkpoint has it, so the run can't be resumed")

    def _now(self) -> dict[str, int]:
        return {
            f"{group}'s attribute {name}": _checksum(value)
            for group, each in self._objects.items()
            for name, value in getattr(each, "__dict__", {}).items()
        }


def _checksum(value: object) -> int:
    leaves, keys = tree_flatten(value)
    return zlib.crc32(repr((keys, [_mark(leaf) for leaf in leaves])).encode())


def _mark(value: object) -> object:
    """Enough to tell that a value has changed."""
    if isinstance(value, Tensor):
        return value.detach().flatten()[:: value.numel() // SAMPLED_VALUES + 1].tolist()
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, set):
        return len(value)
    return value if isinstance(value, int | float | str | np.generic) else None
