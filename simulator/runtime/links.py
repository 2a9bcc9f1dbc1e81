"""A socket between every two ranks of one Linux machine, for a round's small collectives.

gloo passes each message through threads of its own. While the ranks keep all cores busy, waking those takes
milliseconds, which is as long as a small model's round. Here the calling thread does it all.
"""

import contextlib
import os
import select
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from simulator.runtime import signals

MOST_RANKS = 8
_LENGTH = struct.Struct("q")


class Links:
    @staticmethod
    def suit(size: int, local_size: int) -> bool:
        return sys.platform == "linux" and 1 < size == local_size <= MOST_RANKS

    def __init__(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        """Every rank makes one at the same time. `gather` is a slower way to the others."""
        self._rank, self._peers = rank, dict[int, socket.socket]()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # Linux picks a name, which is no file and so can't be left behind.
            listener.listen()
            names, processes = zip(*gather((listener.getsockname(), os.getpid())), strict=True)
            for other, name in enumerate(names[:rank]):
                self._peers[other] = socket.socket(socket.AF_UNIX)
                self._peers[other].connect(name)
            gather(None)  # All have connected, so nobody waits below for a rank that has died.
            while len(self._peers) < len(names) - 1:
                peer = listener.accept()[0]
                process, _, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if process in processes:
                    self._peers[processes.index(process)] = peer
                else:
                    peer.close()
        for peer in self._peers.values():
            peer.setblocking(False)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**21)

    def swap(self, payloads: Sequence[bytes | memoryview], timeout: float) -> list[Any]:
        """Send the i-th bytes to rank i, and return what each has sent here. Raises TimeoutError or ConnectionError."""
        transfers = {rank: _Transfer(peer, payloads[rank]) for rank, peer in self._peers.items()}
        pause, waited = min(timeout / 32, 1), 0.0
        while unfinished := [each for each in transfers.values() if not each.advance()]:
            signals.beat()  # Waiting for another rank is no hang of this one.
            poll = select.poll()
            for each in unfinished:
                poll.register(each.peer, select.POLLOUT * bool(each.unsent) | select.POLLIN * bool(each.room))
            # Pauses are counted rather than timed, so that Ctrl-Z is no timeout.
            if not poll.poll(1000 * pause) and (waited := waited + pause) >= timeout:
                raise TimeoutError("timed out")
        return [payload if rank == self._rank else transfers[rank].received for rank, payload in enumerate(payloads)]

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()


class _Transfer:
    """One message each way, after its length. Neither way waits for the other, or two large ones would deadlock."""

    def __init__(self, peer: socket.socket, payload: bytes | memoryview) -> None:
        self.peer, self.unsent = peer, memoryview(_LENGTH.pack(len(payload)) + payload)
        self.received, self._has_length = bytearray(_LENGTH.size), False
        self.room = memoryview(self.received)

    def advance(self) -> bool:
        """As far as it can without waiting. Returns whether it is complete."""
        with contextlib.suppress(BlockingIOError):
            while self.unsent:
                self.unsent = self.unsent[self.peer.send(self.unsent) :]
        with contextlib.suppress(BlockingIOError):
            while self.room:
                if not (count := self.peer.recv_into(self.room)):
                    raise ConnectionError("its process has ended")
                self.room = self.room[count:]
                if not (self.room or self._has_length):
                    self.received, self._has_length = bytearray(*_LENGTH.unpack(self.received)), True
                    self.room = memoryview(self.received)
        return not (self.unsent or self.room)
