"""Ranks that torchrun has started, on one node or several."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from simulator.runtime.group import START_TIMEOUT, Group
from simulator.runtime.sharing import share


class Torchrun:
    def __init__(self) -> None:
        store, rank, size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
        # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
        self._store = dist.PrefixStore("try" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        self.group = Group(rank, size, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))

    @contextlib.contextmanager
    def joined(self) -> Iterator[Group]:
        with self.group.joined(self._store) as group:
            yield group

    def once_a_node(self, make: Callable[[], object]) -> Any:
        """What `make` returns on this node's first rank, with its arrays in memory that the node's ranks share."""
        group = self.group
        with contextlib.ExitStack() as stack:
            shared = group.together(lambda: None if group.local_rank else stack.enter_context(share(make())))
            mine = shared[group.rank - group.local_rank]
            assert mine is not None
            value = mine.attach()
            group.gather("attached")
        return value

    def first_failure(self, message: str) -> tuple[bool, str]:
        """Whether this rank is the first to fail, and the first one's message. It needs no other rank to be alive."""
        mine = f"{self.group.rank} {message}"
        try:
            first = self._store.compare_set("failure", "", mine).decode()
        except RuntimeError:
            first = mine
        return first == mine, first.partition(" ")[2]
