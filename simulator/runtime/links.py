"""A socket between every two ranks of one Linux machine, for a round's small collectives.

gloo passes each message through threads of its own. While the ranks keep all cores busy, waking those takes
milliseconds, which is as long as a small model's round. Here the calling thread does it all.
"""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

from simulator.runtime import signals

MOST_RANKS = 8
_LENGTH, _PASSWORD_BYTES = struct.Struct("q"), 16


class Links:
    def __init__(self, peers: dict[int, socket.socket]) -> None:
        self._peers = peers
        for peer in peers.values():
            peer.setblocking(False)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**21)

    @classmethod
    def connect(cls, rank: int, gather: Callable[[Any], list[Any]]) -> "Links | None":
        """Every rank calls it, with a slower way to the others. All get None if the system denies one its sockets."""
        peers, name = dict[int, socket.socket](), None
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind("")  # Linux picks a name, which is no file and so can't be left behind.
                listener.listen(MOST_RANKS)
                name = listener.getsockname()
            # A rank proves who it is by a password that only the ranks know.
            names, passwords = zip(*gather((name, os.urandom(_PASSWORD_BYTES))), strict=True)
            with contextlib.suppress(OSError):
                for other in range(rank if all(names) else 0):
                    peers[other] = socket.socket(socket.AF_UNIX)
                    peers[other].connect(names[other])
                    peers[other].sendall(passwords[rank])
            gather(None)  # All have connected now, so nothing below has to wait.
            with contextlib.suppress(OSError):
                while all(names) and len(peers) < len(names) - 1:
                    listener.settimeout(1)
                    peer = listener.accept()[0]
                    peer.settimeout(1)
                    if (password := peer.recv(_PASSWORD_BYTES)) in passwords:
                        peers[passwords.index(password)] = peer
        links = cls(peers)
        if all(gather(len(peers) == len(names) - 1)):
            return links
        links.close()
        return None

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
        return [transfers[rank].received if rank in transfers else payload for rank, payload in enumerate(payloads)]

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
