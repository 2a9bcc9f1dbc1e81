"""The collectives between real ranks, over links and over gloo."""

import pytest
import torch


def collectives(job, group):
    is_linked, size = job
    group.connect(torch.device("cpu"), 60)
    assert group._links
    if not is_linked:
        group._links = None
    numbers = torch.arange(size) * (group.rank + 1)
    if size:
        group.add(numbers)
    own = bytes([group.rank]) * size * group.rank
    swapped = group.swap([(group.rank, to, own) for to in range(group.size)])
    return numbers.tolist(), group.gather(own), swapped


@pytest.mark.parametrize("is_linked", [True, False])
@pytest.mark.parametrize("size", [0, 5, 200_000, 1_500_000])
def test_sums_gathers_and_swaps_of_any_size_arrive_whole(ranks, is_linked, size):
    own = [bytes([rank]) * size * rank for rank in range(3)]
    for to, (sums, gathered, swapped) in enumerate(ranks[3].submit(3, collectives, (is_linked, size))()):
        assert sums == list(range(0, 6 * size, 6))
        assert gathered == own
        assert swapped == [(rank, to, own[rank]) for rank in range(3)]
