"""The order-independent all-reduce."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from simulator.federation.messages import Gather, Mean, MessageReducer, Sum
from simulator.federation.packing import deal
from simulator.runtime.group import Group
from simulator.runtime.sums import NotFinite, OrderlessSum
from simulator.runtime.transfers import Readback

CPU = torch.device("cpu")
exponents = st.lists(st.floats(-10, 12), min_size=1, max_size=12)


def terms_of(seed, exponents, size):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=size) * 10**exponent).astype(np.float32) for exponent in exponents]


def reduce(job, group):
    """Each rank adds the terms that were dealt to it."""
    terms, owners = job
    total = OrderlessSum(CPU)
    for term, owner in zip(terms, owners, strict=True):
        if owner % group.size == group.rank:
            total.add({"t": torch.tensor(term), "zero": torch.zeros(2), "empty": torch.zeros(0)})
    sums = total.total(group, group.gather(total.extents))
    assert sums["zero"].tolist() == [0, 0]
    assert sums["empty"].shape == (0,)
    return sums["t"].numpy()


@given(st.integers(0, 999), exponents, st.sampled_from([1, 5, 5000]), st.randoms())
def test_the_sum_is_accurate_in_any_order(seed, exponents, size, random):
    terms = terms_of(seed, exponents, size)
    found = reduce((terms, [0] * len(terms)), Group())
    exact = np.array([math.fsum(column) for column in np.array(terms, float).T])
    assert (np.abs(found - exact) <= 2**-23 * np.abs(exact) + len(terms) * 2**-28 * np.abs(terms).max()).all()
    random.shuffle(terms)
    assert reduce((terms, [0] * len(terms)), Group()).tobytes() == found.tobytes()


@given(st.integers(0, 999), exponents, st.sampled_from([3, 5000]))
def test_real_ranks_give_the_bits_of_one(ranks, seed, exponents, size):
    job = terms_of(seed, exponents, size), np.random.default_rng(seed).integers(6, size=len(exponents))
    results = [found.tobytes() for nprocs in (1, 2, 3) for found in ranks[nprocs].submit(nprocs, reduce, job)()]
    assert len(results) == 6
    assert len(set(results)) == 1


@pytest.mark.parametrize("value", [1e-30, 1e-10, 0.5, 1.0, 2.0**41, 1e12, 1e38])
def test_one_term_comes_back_exactly(value):
    term = np.array([value, -value], np.float32)
    assert reduce(([term], [0]), Group()).tolist() == term.tolist()


def test_large_terms_that_cancel_leave_the_small_one():
    terms = [np.array([value], np.float32) for value in (1e12, 1e-3, -1e12)]
    assert reduce((terms, [0] * 3), Group()).tolist() == terms[1].tolist()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_term_that_is_not_finite_is_refused(value):
    with pytest.raises(NotFinite):
        OrderlessSum(CPU).add({"t": torch.tensor([1.0, value])})


def test_messages_are_averaged_added_and_gathered():
    reducer = MessageReducer(CPU, Readback(CPU))
    for places, values in (([2, 0], [[4.0], [8.0]]), ([1], [[16.0]])):
        value = torch.tensor(values)
        messages = {"mean": Mean({"w": value}), "sum": Sum(value), "all": Gather(value.long())}
        reducer.add(np.array(places), torch.tensor([0.25, 0.25, 0.5])[places], messages, pytest.fail)
    out = reducer.total(Group(), [reducer.header])
    assert (out["mean"]["w"].tolist(), out["sum"].tolist(), out["all"].tolist()) == ([8], [28], [[8], [16], [4]])


@given(st.lists(st.floats(0.001, 10), max_size=30), st.integers(1, 5))
def test_packs_are_dealt_evenly(seconds, size):
    loads = np.bincount(deal(seconds, size), seconds, size) if seconds else np.zeros(size)
    assert loads.max() - loads.min() <= max(seconds, default=0) + 1e-9
