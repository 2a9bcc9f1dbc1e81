"""Stages before a robust rule, which make honest updates more alike.

Nearest-neighbour mixing: Allouah et al., arXiv 2302.01772. Bucketing: Karimireddy et al., arXiv 2006.09365.
"""

import numpy as np
import torch

from simulator.aggregation.updates import Updates


def nearest_mixed(updates: Updates, faulty: int) -> Updates:
    """Each becomes the mean of the K - f that are nearest to it, itself included. Ties go to the lower id."""
    distances, kept = updates.squared_distances().fill_diagonal_(-1), max(len(updates) - faulty, 1)
    nearest = distances.argsort(dim=1, stable=True)[:, :kept]
    return updates.mixed(torch.zeros_like(distances).scatter_(1, nearest, 1 / kept))


def bucketed(updates: Updates, size: int, rng: np.random.Generator) -> Updates:
    """The means of random groups of `size`. The last may be smaller."""
    buckets = np.arange(len(updates)) // size
    members = np.unique(buckets)[:, None] == buckets
    return updates[rng.permutation(len(updates))].mixed(members / members.sum(1, keepdims=True))
