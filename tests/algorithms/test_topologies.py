"""Gossip and its graphs, hierarchical FedAvg and SplitFed, against numbers worked by hand, and their identities."""

import numpy as np
import pytest
import torch
from conftest import BOWL, after, clients_of, custom, data_of, engines, kept, position, slopes

from simulator.algorithms.gossip import metropolis
from simulator.errors import ConfigError
from simulator.population.graphs import make_graph


@pytest.fixture
def data(npz):
    return f"{npz(**clients_of([3, 8, 13, 6]))} local.batch_size=4 {custom('Normed')}"


@pytest.fixture(scope="module")
def sixteen():
    return data_of("partition.clients=16")[0]


@pytest.fixture
def edges(tmp_path):
    def edges(content):
        (path := tmp_path / "edges.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return edges


def links(topology, data, chance=None):
    return make_graph(topology, chance, data, 0, lambda _: None).among(data.trainers)


@engines
def test_gossip_on_a_path(run, npz, edges, engine):
    data, path = slopes(npz, [[3, 0], [0, 0], [0, 0], [6, 0]], [0, 1, 1, 2]), edges("0 1\n1 2\n")
    result = run(data, BOWL, engine, f"algorithm=gossip algorithm.topology={path} rounds=1")
    assert [own["a"].item() for own in result.personal.values()] == pytest.approx([2, 3, 4])
    assert position(result) == pytest.approx([3, 0])
    assert result.summary["train/disagreement"] == pytest.approx(2 / 3)
    assert result.summary["bytes/up"] == result.summary["bytes/down"] == 2 * 2 * 8


def test_an_absent_client_keeps_its_model_and_loses_its_edges(npz):
    data = slopes(npz, [[2**k, 0] for k in range(4)], range(4))
    fed, state = after(1, f"{data} {BOWL} algorithm=gossip algorithm.topology=complete clients_per_round=2")
    own = kept(fed, "offset")
    total = sum(2**k for k in own)
    assert [a for a, _ in own.values()] == [total / 2] * 2
    assert position(state) == [total / 4, 0]


@pytest.mark.parametrize(
    ("topology", "second"), [("ring", 0.949253), ("torus", 0.6), ("exponential", 0.5), ("complete", 0)]
)
def test_the_second_eigenvalue_of_each_graph(sixteen, topology, second):
    values = np.sort(abs(np.linalg.eigvalsh(metropolis(links(topology, sixteen)).toarray())))
    assert values[-2:] == pytest.approx([second, 1], abs=1e-6)


@pytest.mark.parametrize("chance", [None, 0.2, 0.9])
def test_a_random_graph_is_connected_and_its_mixing_keeps_the_mean(sixteen, chance):
    matrix = metropolis(links("random", sixteen, chance)).toarray()
    assert (matrix == matrix.T).all()
    assert matrix.min() >= 0
    assert np.linalg.matrix_power(matrix, 2000) == pytest.approx(np.full((16, 16), 1 / 16))


@pytest.mark.parametrize(
    "content",
    [
        "0 1\n2 1\n1 0\n3 3",
        "\ufeffsource,target\r\n0,1\r\n1, 2\r\n\r\n",
        '# from NetworkX\n0 1 {}\n"1"\t"2"\n',
        "a;b\n0;1\n1;2\n".encode("utf-16"),
    ],
)
def test_a_file_of_edges_as_people_save_it(sixteen, edges, content):
    assert np.transpose(links(edges(content), sixteen).nonzero()).tolist() == [[0, 1], [1, 0], [1, 2], [2, 1]]


@pytest.mark.parametrize(
    ("content", "message"), [("0 1\n1 16\n", "line 2: there is no client '16'"), ("0 1 0.5\n", "line 1: has 3 values")]
)
def test_a_bad_file_of_edges_is_refused(sixteen, edges, content, message):
    with pytest.raises(ConfigError, match=message):
        links(edges(content), sixteen)


def test_gossip_without_edges_is_local_training_and_says_so(run, data, edges):
    alone = run(data, f"rounds=2 algorithm=gossip algorithm.topology={edges('0 0')}")
    assert "4 parts without an edge between them" in alone.log
    torch.testing.assert_close(alone.personal, run(data, "rounds=2 algorithm=local").personal, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("method", "fedavg"),
    [
        ("algorithm=gossip algorithm.topology=complete", "aggregator.weighting=uniform"),
        ("algorithm=hierarchical algorithm.edges=2 algorithm.turns=1 clients_per_round=3", "clients_per_round=3"),
        ("algorithm=splitfed algorithm.cut=a", ""),
    ],
)
def test_a_method_is_fedavg_in_its_limit(data, method, fedavg):
    found, expected = (after(2, f"{data} {each}")[1]["model"] for each in (method, fedavg))
    del found["norm.num_batches_tracked"], expected["norm.num_batches_tracked"]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@engines
def test_the_cloud_weighs_edges_by_their_samples(npz, engine):
    # The edges have clients of sizes (1, 1) and (6), whose samples are at (0, 2) and (5).
    data = slopes(npz, [[0, 0], [2, 0]] + [[5, 0]] * 6, [0, 1] + [2] * 6)
    common = f"{data} {BOWL} {engine} algorithm=hierarchical algorithm.edges=2 algorithm.turns=2"
    fed, state = after(1, f"{common} local.lr=0.5")
    assert position(state) == pytest.approx([0.75 * 4, 0])
    assert [fed.metrics[f"bytes/{way}"] for way in ("up", "down", "cloud_up", "cloud_down")] == [48, 48, 16, 16]


def test_one_edge_with_two_turns_is_two_rounds_of_fedavg(data):
    common = f"{data} local.shuffle=false"
    found, expected = after(1, f"{common} algorithm=hierarchical algorithm.edges=1")[1], after(2, common)[1]
    torch.testing.assert_close(found["model"], expected["model"], atol=1e-6, rtol=0)


def test_splitfed_sends_activations_labels_and_the_lower_weights(npz):
    overrides = f"{npz(**clients_of([100]))} {custom('Plain')} +model.width=16 algorithm=splitfed algorithm.cut=a"
    fed, lower = after(1, overrides)[0], 4 * (6 * 16 + 16)
    assert (fed.metrics["bytes/down"], fed.metrics["bytes/up"]) == (6400 + lower, 6400 + 800 + lower)


@pytest.mark.parametrize(("text", "said"), [("a,b\n0.0,1.0\n", "no client '0.0'"), ("north,south\n", "has no line")])
def test_a_file_whose_edges_name_no_clients_is_refused(run, tmp_path, text, said):
    (tmp_path / "edges.csv").write_text(text)
    with pytest.raises(ConfigError, match=said):
        run(f"algorithm=gossip algorithm.topology={tmp_path / 'edges.csv'} partition.clients=4")
