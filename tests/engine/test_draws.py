"""A record's random operators have the distributions of torch's own."""

import pytest
import torch
import torch.nn.functional as F

from simulator.record.draws import Drawing

COUNT = 40_000
DRAWS = {
    "rand": lambda: torch.rand(COUNT),
    "uniform": lambda: torch.empty(COUNT).uniform_(-2, 5),
    "randn": lambda: torch.randn_like(torch.empty(COUNT)),
    "normal": lambda: torch.normal(torch.full((COUNT,), 3.0), 0.5),
    "bernoulli": lambda: torch.bernoulli(torch.full((COUNT,), 0.3)),
    "dropout": lambda: F.dropout(torch.ones(COUNT), 0.2),
    "native_dropout": lambda: torch.native_dropout(torch.ones(COUNT), 0.2, True)[0],
    "exponential": lambda: torch.empty(COUNT).exponential_(4.0),
    "randint": lambda: torch.randint(2, 9, (COUNT,)),
    "randperm": lambda: torch.randperm(COUNT),
}


class Fresh(Drawing):
    def uniform(self, shape, device):
        return torch.rand(shape)


@pytest.mark.parametrize("name", DRAWS)
def test_the_distribution_is_torchs(name):
    torch.manual_seed(0)
    expected = DRAWS[name]().sort().values
    with Fresh():
        found = DRAWS[name]().sort().values
    assert found.dtype == expected.dtype
    # Kolmogorov and Smirnov's distance, which chance takes past 0.015 once in 4,000 times.
    below = [torch.searchsorted(each, expected, right=True) / COUNT for each in (found, expected)]
    assert (below[0] - below[1]).abs().max() < 0.015


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("edge", [0.0, 1 - 2.0**-24])
def test_the_smallest_and_largest_uniform_numbers_give_finite_draws(name, edge):
    with Drawing(edge):
        found = DRAWS[name]()
    assert found.isfinite().all()
