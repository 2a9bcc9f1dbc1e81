"""How real ranks are started, and the collectives between them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from conftest import runner
from unsynced import UnsyncedRanks

from simulator.runtime.sharing import attach, share


def collectives(size, group):
    group.connect(torch.device("cpu"), 60)
    numbers = torch.arange(size) * (group.rank + 1)
    group.add(numbers)
    own = bytes([group.rank]) * size * group.rank
    swapped = group.swap([(group.rank, to, own) for to in range(group.size)])
    return numbers.tolist(), group.gather(own), swapped


@pytest.mark.parametrize("size", [0, 5, 300_000])
def test_sums_gathers_and_swaps_of_any_size_arrive_whole(ranks, size):
    own = [bytes([rank]) * size * rank for rank in range(3)]
    for to, (sums, gathered, swapped) in enumerate(ranks[3].submit(3, collectives, size)()):
        assert sums == list(range(0, 6 * size, 6))
        assert gathered == own
        assert swapped == [(rank, to, own[rank]) for rank in range(3)]


REDUCED = []


def note_all_reduces(*_):
    def all_reduce(tensor, real=dist.all_reduce, **how):
        REDUCED.append((tensor.dtype, tensor.numel()))
        return real(tensor, **how)

    dist.all_reduce = all_reduce


def all_reduces(*_):
    return REDUCED


def test_torch_spawns_the_ranks_and_even_the_smallest_update_takes_one_all_reduce_a_round(tmp_path, monkeypatch):
    spawned, real = [], torch.multiprocessing.spawn
    monkeypatch.setattr(torch.multiprocessing, "spawn", lambda *a, **k: spawned.append(a[2]) or real(*a, **k))
    with UnsyncedRanks() as ranks:
        ranks.submit(2, note_all_reduces, None)()
        result = runner({2: ranks}, tmp_path)("model=linear rounds=3", nprocs=2)
        first, second = ranks.submit(2, all_reduces, None)()
    assert spawned == [2]
    assert first == second
    weights = sum(map(torch.numel, result.weights.values()))
    _, *rounds = first  # The ranks greet each other with one number.
    assert [(dtype, size >= weights) for dtype, size in rounds] == [(torch.int64, True)] * 3


def test_shared_arrays_are_mapped_and_a_write_stays_private():
    with share({"x": np.arange(5), "none": np.zeros((0, 3))}) as path:
        one, other = attach(path), attach(path)
    one["x"][0] = 7
    assert (one["x"][0], other["x"].tolist(), other["none"].shape) == (7, [0, 1, 2, 3, 4], (0, 3))
    assert isinstance(other["x"], np.memmap)
