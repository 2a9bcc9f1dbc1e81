"""A workload's dense arithmetic, and what the machine can do."""

import functools
import timeit

import networks
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from workloads import Assignment

SIDE = 2048


def flops_a_round(assignment: Assignment) -> float:
    """In the products and convolutions of plain forward and backward passes, for clients of the mean size."""
    arrays, module = np.load(assignment.data), getattr(networks, assignment.network)()
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        FlopCounterMode(display=False) as counter,
    ):  # It misses oneDNN's LSTM.
        module(torch.from_numpy(arrays["x"][:2])).sum().backward()
    return counter.get_total_flops() / 2 * np.bincount(arrays["client"]).mean() * assignment.cohort


@functools.cache
def peak_of_a_core() -> float:
    """FLOP/s in a large matrix product."""
    torch.set_num_threads(1)
    matrix = torch.rand(SIDE, SIDE)
    return 2 * SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))
