"""FedPAC against hand-worked numbers, an independent solver and a plain loop."""

import copy

import nets
import numpy as np
import pytest
import safetensors.torch
import scipy.optimize
import torch
import torch.nn.functional as F
from conftest import clients_of, config_of, custom, rounds_of
from hypothesis import given, strategies as st

from simulator.algorithms.fedpac import combination, minimise_on_simplex
from simulator.federation.messages import Gather
from simulator.federation.surveys import survey

ENGINES = ["stacked", "serial"]


def mix(h, v):
    return combination(*(torch.tensor(np.array(each), dtype=torch.float64) for each in (h, v))).numpy()


def programme(h, v, i):
    return np.diag(v) + (h[i] - h) @ (h[i] - h).T


def by_slsqp(p):
    size, p = len(p), p / np.trace(p)
    options = {"bounds": [(0, 1)] * size, "constraints": scipy.optimize.LinearConstraint(np.ones(size), 1, 1)}
    start = np.ones(size) / size
    return scipy.optimize.minimize(lambda a: a @ p @ a, start, jac=lambda a: 2 * p @ a, tol=1e-15, **options).x


def statistics(overrides):
    fed, algorithm, state = next(rounds_of(f"algorithm=fedpac {overrides}"))
    fed.begin(1)
    work = lambda pack: {"all": Gather(algorithm.statistics(pack, state["model"]))}  # noqa: E731
    return lambda: survey(fed, fed.sample(), work)["all"], state


def test_the_statistics_of_a_worked_example(npz):
    data = npz(x=[[1.0, 0], [3, 0], [0, 2], [0, 2]], y=[0, 0, 1, 1], client=[0] * 4)
    found = statistics(f"{data} {custom('Transparent')}")[0]()
    assert found["H"].tolist() == [[[1, 0], [0, 1]]]
    assert found["V"].tolist() == [0.625]
    assert (found["sum"] / found["count"].unsqueeze(2))[0, 0].tolist() == [2, 0]


def test_gathering_statistics_is_repeatable_and_changes_nothing(npz):
    gather, state = statistics(f"{npz(**clients_of([9, 7]))} {custom('NormedWithDropout')}")
    before = copy.deepcopy(state)
    torch.testing.assert_close(gather(), first := gather(), atol=0, rtol=0)
    torch.testing.assert_close(state["model"], before["model"], atol=0, rtol=0)
    state["model"]["norm.running_mean"] += 1
    assert not torch.equal(gather()["H"], first["H"]), "the body's buffers must be loaded too"


def test_the_weights_of_worked_examples():
    assert mix([[1, 0], [0, 1]], [0.625, 0.625])[0] == pytest.approx([0.807692, 0.192308], abs=1e-6)
    assert mix([[1, 2]] * 3, [1, 2, 4]) == pytest.approx(np.array([[4, 2, 1]] * 3) / 7)
    assert mix([[5, 5]], [0]).tolist() == [[1]]


def test_weights_below_the_cut_off_go_and_the_rest_add_up_to_one():
    assert mix([[0], [0], [0]], [1, 1, 600])[0] == pytest.approx([0.5, 0.5, 0], abs=1e-12)


@given(st.integers(0, 999), st.integers(2, 12), st.integers(1, 20), st.sampled_from([1e-3, 0.1, 10]))
def test_the_solver_agrees_with_scipy(seed, clients, size, variance):
    rng = np.random.default_rng(seed)
    h, v = rng.normal(size=(clients, size)), variance * rng.uniform(0.1, 1, clients)
    problems = np.stack([programme(h, v, i) for i in range(clients)])
    found, solved = minimise_on_simplex(torch.from_numpy(problems))
    assert solved.all()
    assert found[0].numpy() == pytest.approx(by_slsqp(problems[0]), abs=2e-3)
    # The conditions for a minimum: no entry of the gradient is below the value.
    gradients = np.einsum("nij,nj->ni", problems, found.numpy())
    assert (gradients.min(1) >= (gradients * found.numpy()).sum(1) * (1 - 1e-5)).all()


@given(
    st.integers(0, 999), st.integers(1, 4), st.sampled_from([0, 1e-30, 1e-12, 1e-6]), st.sampled_from([1e-6, 1, 1e6])
)
def test_duplicate_clients_and_tiny_variances_still_mix(seed, size, variance, scale):
    h = np.random.default_rng(seed).normal(size=(5, size)).repeat(2, 0) * scale
    weights = mix(h, [variance * scale**2] * 10)
    assert (weights >= 0).all()
    assert weights.sum(1) == pytest.approx(np.ones(10))
    assert weights[:, 0::2] == pytest.approx(weights[:, 1::2], abs=2e-3)
    assert weights @ h == pytest.approx(h, abs=0.02 * scale)


def test_permuting_a_hundred_clients_only_permutes_the_weights():
    rng = np.random.default_rng(0)
    h, v, order = (
        rng.normal(size=(5, 200)).repeat(20, 0) + rng.normal(0, 0.1, (100, 200)),
        rng.uniform(1, 2, 100),
        rng.permutation(100),
    )
    weights = mix(h, v)
    assert mix(h[order], v[order]) == pytest.approx(weights[order][:, order], abs=1e-9)
    assert weights[0, :20].sum() > 0.99
    assert (weights[0, :20] > 0).all()


def plain_fedpac(model, arrays, rounds):
    """All clients take part, with batches of 4 in the file's order. The head is `b`."""
    data = [
        [torch.from_numpy(arrays[key][arrays["client"] == k]) for key in "xy"]
        for k in range(arrays["client"].max() + 1)
    ]
    clients, centroids = [copy.deepcopy(model) for _ in data], {}

    def features(client, x):
        return client.between(client.a(x))

    def means(client, x, y):
        return {c: features(client, x)[y == c].mean(0).detach() for c in y.unique().tolist()}

    def train(layer, lr, epochs, loss, x, y):
        optimizer = torch.optim.SGD(layer.parameters(), lr, momentum=0.5, weight_decay=0.01)
        for batch in list(zip(x.split(4), y.split(4), strict=True)) * epochs:
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()

    for _ in range(rounds):
        h, v, after = np.zeros((len(data), 3, 8)), np.zeros(len(data)), []
        for k, (client, (x, y)) in enumerate(zip(clients, data, strict=True)):
            client.a.load_state_dict(model.a.state_dict())
            for c, mean in (own := means(client, x, y)).items():
                share, square = (y == c).float().mean(), features(client, x)[y == c].square().sum(1).mean().detach()
                h[k, c] = share * mean
                v[k] += (share * square - share**2 * mean.square().sum()).item() / len(y)

            def aligned(x, y, client=client, targets=own | centroids, weight=2 * bool(centroids)):
                wanted = torch.stack([targets[c] for c in y.tolist()])
                return F.cross_entropy(client(x), y) + weight * F.mse_loss(features(client, x), wanted)

            train(client.b, 0.1, 1, lambda x, y, client=client: F.cross_entropy(client(x), y), x, y)
            train(client.a, 0.05, 2, aligned, x, y)
            after.append({c: (mean, (y == c).sum()) for c, mean in means(client, x, y).items()})
        for c in range(3):
            centroids[c] = sum(each[c][0] * each[c][1] for each in after if c in each) / (arrays["y"] == c).sum()
        shares, trained = np.bincount(arrays["client"]) / len(arrays["y"]), copy.deepcopy(clients)

        def blend(layer, weights, trained=trained):
            states = [getattr(each, layer).state_dict() for each in trained]
            return {
                key: sum(w * state[key] for w, state in zip(weights.tolist(), states, strict=True)) for key in states[0]
            }

        model.a.load_state_dict(blend("a", shares))
        for k, client in enumerate(clients):
            weights = by_slsqp(programme(h.reshape(len(data), -1), v, k))
            client.b.load_state_dict(blend("b", (kept := weights * (weights > 1e-3)) / kept.sum()))
    return clients


@pytest.mark.parametrize("engine", ENGINES)
def test_three_rounds_match_a_plain_loop(run, npz, tmp_path, engine):
    """The last client has one class only."""
    arrays = clients_of([9, 14, 11, 5])
    arrays["y"][arrays["client"] == 3] = 1
    torch.manual_seed(0)
    safetensors.torch.save_file((model := nets.Plain()).state_dict(), tmp_path / "first")
    result = run(
        f"{npz(**arrays)} {custom('Plain')} algorithm=fedpac algorithm.alignment=2 rounds=3 engine={engine}",
        "local.shuffle=false local.batch_size=4 local.epochs=2 local.momentum=0.5 local.weight_decay=0.01",
        f"init_weights={tmp_path / 'first'} pack_size=3",
    )
    for k, client in enumerate(plain_fedpac(model, arrays, 3)):
        expected = model.state_dict() | client.b.state_dict(prefix="b.")
        torch.testing.assert_close(result.weights | result.personal[str(k)], dict(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_phase_leaves_the_other_part_bit_identical(npz, engine):
    overrides = (
        f"{npz(**clients_of([9, 6]))} {custom('Normed')} algorithm=fedpac engine={engine} local.weight_decay=0.1"
    )
    fed, algorithm, state = next(rounds_of(overrides))
    fed.begin(1)
    for names in (algorithm.personal_names, algorithm.body_names):
        work = lambda pack, names=names: {"all": Gather(pack.fit(state["model"], only=names))}  # noqa: E731
        found = fed.exchange(fed.sample(), work)["all"]
        assert {name for name, w in state["model"].items() if not torch.equal(found[name][0], w)} == set(names)


def test_identical_heads_come_back_unchanged(run, npz):
    common = npz(**clients_of([9, 14, 11])), custom("Plain"), "algorithm=fedpac algorithm.head_lr=0"
    first = run(*common, "rounds=0").weights
    for head in run(*common, "rounds=2").personal.values():
        torch.testing.assert_close(head, {name: first[name] for name in ("b.weight", "b.bias")}, atol=0, rtol=0)


def test_a_centroid_survives_a_round_without_its_class(npz):
    arrays = clients_of([6, 6, 6])
    steps = rounds_of(
        f"{npz(**arrays | {'y': arrays['client']})} {custom('Plain')} algorithm=fedpac clients_per_round=1"
    )
    next(steps)
    before, seen = torch.zeros(3, 8), set()
    for _ in range(8):
        fed, _, state = next(steps)
        seen.add(present := int(fed.sample().clients[0]))
        assert (state["centroids"] != before).any(1).tolist() == [label == present for label in range(3)]
        assert state["known"].flatten().tolist() == [label in seen for label in range(3)]
        before = state["centroids"]
    assert len(seen) == 3


def test_a_test_set_that_lacks_a_class_changes_no_weight(run, npz):
    arrays, common = clients_of([9, 14, 11]), f"{custom('Plain')} algorithm=fedpac rounds=2"
    whole, lacking = (
        run(npz(**arrays, x_test=-arrays["x"][rows], y_test=arrays["y"][rows]), common)
        for rows in (arrays["y"] < 3, arrays["y"] < 2)
    )
    assert whole.model_bytes == lacking.model_bytes


def test_the_defaults_are_the_papers():
    algorithm = config_of("algorithm=fedpac").algorithm
    assert (algorithm.alignment, algorithm.head_lr) == (1, 0.1)
