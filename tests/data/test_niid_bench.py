"""NIID-Bench's two splits."""

import numpy as np
import pytest
from conftest import config_of

from simulator.errors import ConfigError

LABELS = np.random.default_rng(0).permutation(np.arange(10).repeat(600))


def counts(overrides, seed=0, labels=LABELS):
    """[clients, classes]"""
    partition = config_of(overrides).partition if isinstance(overrides, str) else overrides
    table = np.zeros((partition.clients, labels.max() + 1), int)
    np.add.at(table, (partition.assign(labels, np.random.default_rng(seed)), labels), 1)
    return table


@pytest.mark.parametrize("alpha", [0.5, 0.01])
def test_a_capped_client_gets_no_more_once_it_has_the_mean_size(alpha):
    partition = config_of(
        f"partition=dirichlet partition.capped=true partition.clients=10 partition.alpha={alpha}"
    ).partition
    for seed in range(10):
        table = counts(partition, seed)
        assert not table[table.cumsum(1) - table >= 600].any()
        assert table.sum(1).min() >= 10


def test_the_cap_evens_the_sizes_and_empties_cells_as_in_niid_bench():
    partition = config_of("partition=dirichlet partition.capped=true partition.clients=10").partition
    tables = np.stack([counts(partition, seed, np.arange(10).repeat(5000)) for seed in range(60)])
    assert tables.sum(2).std() / 5000 == pytest.approx(0.25, abs=0.03)
    assert (tables == 0).mean() == pytest.approx(0.14, abs=0.02)


def test_a_capped_split_is_redrawn_until_each_has_min_size():
    assert (
        counts("partition=dirichlet partition.capped=true partition.clients=10 partition.min_size=430").sum(1).min()
        >= 430
    )


@pytest.mark.parametrize(("clients", "each"), [(10, 1), (10, 2), (25, 3), (4, 10), (6, 3)])
def test_a_client_has_its_own_label_and_random_others_in_equal_shares(clients, each):
    table = counts(f"partition=labels partition.clients={clients} partition.per_client={each}")
    assert ((table > 0).sum(1) == each).all()
    assert table[np.arange(clients), np.arange(clients) % 10].all()
    assert max(np.ptp(shares[shares > 0]) for shares in table.T) <= 1


def test_the_other_labels_are_uniform():
    table = counts("partition=labels partition.clients=9000 partition.per_client=4", 0, np.arange(10).repeat(5000))
    shares = (table > 0).reshape(900, 10, 10).mean(0)
    np.testing.assert_allclose(shares[~np.eye(10, dtype=bool)], 3 / 9, atol=0.06)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("labels partition.per_client=11", "at most the 10 classes"),
        ("labels partition.clients=4", "leave some of the 10 classes to nobody"),
        ("labels partition.clients=2999", "a class has 600 samples for its"),
        ("dirichlet partition.capped=true partition.clients=601", "6010 samples are needed"),
        ("dirichlet partition.capped=true partition.alpha=0.001 partition.clients=50", "none of 1,000 draws"),
    ],
)
def test_an_impossible_split_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        counts(f"partition={overrides}")
