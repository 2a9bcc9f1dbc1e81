"""The collectives between real ranks, over links and over gloo."""

import socket

import pytest
import torch


def deny(*_):
    raise PermissionError


def collectives(job, group):
    denied, size = job
    with pytest.MonkeyPatch.context() as patch:
        if group.rank == 1 and denied:
            patch.setattr(socket.socket, denied, deny)
        group.connect(torch.device("cpu"), 60)
    assert (group._links is None) == bool(denied)
    numbers = torch.arange(size) * (group.rank + 1)
    if size:
        group.add(numbers)
    own = bytes([group.rank]) * size * group.rank
    swapped = group.swap([(group.rank, to, own) for to in range(group.size)])
    return numbers.tolist(), group.gather(own), swapped


@pytest.mark.parametrize("denied", [None, "bind", "connect"])
@pytest.mark.parametrize("size", [0, 5, 200_000, 300_000])
def test_sums_gathers_and_swaps_of_any_size_arrive_whole(ranks, denied, size):
    own = [bytes([rank]) * size * rank for rank in range(3)]
    for to, (sums, gathered, swapped) in enumerate(ranks[3].submit(3, collectives, (denied, size))()):
        assert sums == list(range(0, 6 * size, 6))
        assert gathered == own
        assert swapped == [(rank, to, own[rank]) for rank in range(3)]
