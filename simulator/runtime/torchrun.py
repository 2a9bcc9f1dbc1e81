"""Ranks that torchrun has started, on one node or several."""

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from simulator.runtime.group import START_TIMEOUT, Group
from simulator.runtime.sharing import attach, share


def attempt_name(store: dist.Store, rank: int, size: int) -> str:
    """A name that the living ranks agree on, and that no earlier attempt had.

    torchrun's count of restarts won't do: an agent doesn't count one that another node's failure has caused. So each
    process draws a token, and the name is a hash of all ranks' latest. A dead rank's token may still be among them,
    but that rank never confirms a name that holds a newer one.
    """
    tokens = [f"fedstack/token/{each}" for each in range(size)]
    store.set(tokens[rank], uuid.uuid4().hex)
    deadline = time.monotonic() + START_TIMEOUT.total_seconds()
    while time.monotonic() < deadline:
        if store.check(tokens):
            name = "fedstack/" + hashlib.sha256(b"".join(store.multi_get(tokens))).hexdigest()
            confirmations = [f"{name}/confirmed/{each}" for each in range(size)]
            store.set(confirmations[rank], "yes")
            if store.check(confirmations):
                return name
        time.sleep(0.02 + size / 1000)
    raise TimeoutError(f"rank {rank} has waited {START_TIMEOUT} for the other ranks to start")


class Torchrun:
    def __init__(self) -> None:
        store, rank, size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
        # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
        self._store = dist.PrefixStore(attempt_name(store, rank, size), store)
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
            value = attach(mine)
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
