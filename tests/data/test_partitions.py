"""Partitioners and held-out splits."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import NO_NOTES, config_of
from hypothesis import assume, given, strategies as st

from simulator.data.partitions.dominant import Dominant
from simulator.data.partitions.partition import Dirichlet, Iid, Quantity, Shards
from simulator.data.samples import Samples, Source
from simulator.data.splitting import federate
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.notes import Notes

READER = config_of().data
clients, alphas, minimums = st.integers(1, 40), st.sampled_from([1e-3, 0.01, 0.5, 100]), st.integers(0, 5)
partitions = st.one_of(
    st.builds(Iid, st.none(), clients),
    st.builds(Shards, st.none(), clients, st.integers(1, 4)),
    st.builds(Quantity, st.none(), clients, alphas, minimums),
    st.builds(Dirichlet, st.none(), clients, alphas, minimums),
)


def rng(seed=0):
    return np.random.default_rng(seed)


def histograms(partition, labels):
    counts = np.zeros((partition.clients, labels.max() + 1), int)
    np.add.at(counts, (partition.assign(labels, rng()), labels), 1)
    return counts


@given(partitions, st.integers(250, 500), st.integers(1, 12), st.sampled_from([0, 0.25]), st.integers(0, 99))
def test_every_sample_lands_in_exactly_one_place(partition, size, classes, val_fraction, seed):
    source = Source({"train": Samples(np.arange(size)[:, None], rng(seed).integers(classes, size=size))}, None, 0.2)
    reader = replace(READER, val_fraction=val_fraction)
    data, again = (federate(source, reader, partition, seed, NO_NOTES) for _ in range(2))
    everywhere = np.concatenate([data.x[data.rows], *(split.x for split in data.held_out.values())])
    assert sorted(everywhere.ravel()) == list(range(size))
    assert len(data.held_out["test"].y) == pytest.approx(0.2 * size, abs=1)
    assert data.clients == partition.clients
    assert data.split_hash == again.split_hash

    sizes = np.diff(data.offsets)
    val = np.bincount(data.held_out["val"].owner, minlength=data.clients) if val_fraction else 0
    assert (sizes + val >= getattr(partition, "min_size", 1)).all()
    assert (np.abs(val - val_fraction * (sizes + val)) <= 1).all()
    assert ((sizes > 0) | (val == 0)).all()


@given(partitions, st.integers(0, 99))
def test_each_client_gets_test_data_like_its_own(partition, seed):
    train, test = rng(seed).integers(5, size=400), rng(seed + 1).integers(5, size=200)
    assume(len(set(train)) == 5)
    source = Source({"train": Samples(np.zeros((400, 1)), train), "test": Samples(np.zeros((200, 1)), test)})
    data = federate(source, READER, partition, seed, NO_NOTES)
    trained, tested = np.zeros((2, data.clients, 5))
    np.add.at(trained, (np.arange(data.clients).repeat(np.diff(data.offsets)), data.y[data.rows]), 1)
    np.add.at(tested, (data.held_out["test"].owner, test), 1)
    assert (np.abs(tested - trained / trained.sum(0) * tested.sum(0)) < 1 + 1e-9).all()


def test_an_extreme_dirichlet_split_ends_and_stays_skewed():
    counts = histograms(Dirichlet(None, 1000, 0.01, 10), np.arange(60000) % 10)
    assert counts.sum(0).tolist() == [6000] * 10
    assert counts.sum(1).min() == 10
    assert np.median((counts > 0).sum(1)) == 1


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    shares = histograms(Dirichlet(None, 10, alpha, 0), np.arange(400_000) % 400) / 1000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.1)


def test_shards_iid_and_quantity_have_their_shapes():
    labels = np.arange(6000) % 10
    shards = histograms(Shards(None, 100, 2), labels)
    assert set(shards.sum(1)) == {60}
    assert (shards > 0).sum(1).max() == 2
    assert set(histograms(Iid(None, 7), labels).sum(1)) == {857, 858}
    quantity = histograms(Quantity(None, 10, 0.3, 100), labels)
    assert quantity.sum(1).max() > 5 * quantity.sum(1).min()
    assert quantity.all()


def test_an_impossible_minimum_shows_the_arithmetic():
    with pytest.raises(ConfigError, match=r"clients=1000 x partition.min_size=2 = 2000 .* there are 1438"):
        prepare(config_of("partition=dirichlet partition.clients=1000 partition.min_size=2"))


def test_the_three_seeds_are_separate():
    def split(overrides):
        data = prepare(config_of(f"engine=serial {overrides}")).data
        return data.held_out["test"].x.tobytes(), data.rows.tobytes()

    test, rows = split("")
    assert split("seed=1")[0] == test
    assert split("seed=1")[1] != rows
    assert split("seed=1 partition.seed=0") == (test, rows)
    assert split("data.seed=1")[0] != test


def test_natural_clients_keep_their_names_order_and_test_data(npz):
    client = np.array(["west", "east"] * 10 + ["solo"])
    data = npz(x=np.arange(21.0), y=np.arange(21) % 3, client=client)
    data = prepare(config_of(f"{data} data.test_fraction=0.5")).data
    assert data.names.tolist() == ["east", "solo", "west"]
    assert np.diff(data.offsets).tolist() == [5, 1, 5]
    east = data.x[data.rows[:5], 0]
    assert (east % 2 == 1).all()
    assert (np.diff(east) > 0).all()
    test = data.held_out["test"]
    assert (data.names[test.owner] == client[test.x[:, 0].astype(int)]).all()


@pytest.mark.parametrize(("clients", "size", "fraction"), [(3000, 10, 0.1), (500, 60, 0.05), (6000, 5, 0.2)])
def test_held_out_labels_have_the_pooled_shares_when_clients_are_of_one_size(clients, size, fraction):
    y = np.random.default_rng(0).choice(4, clients * size, p=[0.1, 0.2, 0.3, 0.4])
    source = Source({"train": Samples(np.zeros((len(y), 1), np.float32), y, np.arange(len(y)) // size)}, None, fraction)
    data = federate(
        source, replace(READER, val_fraction=fraction), config_of("partition=natural").partition, 0, Notes()
    )
    for split in data.held_out.values():
        assert np.bincount(split.y) / len(split.y) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.035)


def test_labels_that_only_the_test_split_has_get_a_warning(run, npz):
    x, y = np.zeros((200, 2), np.float32), np.arange(200) % 2
    assert (
        "the test split has labels that training lacks: 2" in run(npz(x=x, y=y, x_test=x, y_test=y + 1), "rounds=0").log
    )


def test_the_dominant_split_is_the_fedpac_papers():
    train, test = (Samples(rows[:, None], rows % 10) for rows in np.split(np.arange(70_000), [60_000]))
    partition = config_of("+experiment=fedpac_fashion_mnist").partition
    data = federate(Source({"train": train, "test": test}), READER, partition, 0, NO_NOTES)
    assert (data.clients, len(np.unique(data.x[data.rows]))) == (20, 12_000)
    for client in range(20):
        dominant = [{0, 1, 2}, {2, 3, 4}, {4, 5, 6}, {6, 7, 8}, {8, 9, 0}][client % 5]
        rows, own = data.rows[data.offsets[client] : data.offsets[client + 1]], data.held_out["test"].owner == client
        for x, y in ((data.x[rows], data.y[rows]), (data.held_out["test"].x[own], data.held_out["test"].y[own])):
            assert np.bincount(y).tolist() == [172 if label in dominant else 12 for label in range(10)]
            assert (x.ravel() % 10 == y).all()
            assert len(np.unique(x)) == 600


@given(st.integers(1, 12), st.integers(3, 7), st.integers(1, 40), st.sampled_from([0, 0.3, 1]), st.integers(1, 6))
def test_dominant_clients_have_the_size_asked_for(clients, classes, size, uniform, groups):
    labels = np.arange(70) % classes
    rows, owners = Dominant(None, clients, groups, 3, uniform, size, None).pick(labels, classes, size, rng())
    assert np.bincount(owners).tolist() == [size] * clients
    assert all(np.ptp(np.bincount(rows, minlength=70)[labels == label]) <= 1 for label in range(classes))


def test_dominant_clients_that_share_samples_never_train_on_validation_data():
    source = Source({"train": Samples(np.arange(500)[:, None], np.arange(500) % 10)})
    partition = config_of("partition=dominant partition.clients=20 partition.samples=100").partition
    data = federate(source, replace(READER, val_fraction=0.2), partition, 0, Notes())
    assert (set(np.diff(data.offsets)), set(np.bincount(data.held_out["val"].owner))) == ({80}, {20})
    assert not len(np.intersect1d(data.x[data.rows], data.held_out["val"].x))
