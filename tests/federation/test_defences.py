"""The rules that need the whole of each update, the stages before a rule, and adaptive clipping."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SLOPE, clients_of, config_of, path_of, position, rounds_of, slopes, updates_of
from hypothesis import given, settings, strategies as st

from simulator.components.rules.aggregator import bucketed, nearest_mixed
from simulator.components.rules.bulyan import Bulyan
from simulator.components.rules.centered_clipping import CenteredClipping
from simulator.components.rules.fltrust import FlTrust
from simulator.components.rules.geometric_median import GeometricMedian
from simulator.components.rules.median import Median
from simulator.errors import ConfigError
from simulator.federation import update_store
from simulator.job.prepare import prepare

ROWS = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32)


def merged(rule, rows, state=None, **how):
    context = SimpleNamespace(state={} if state is None else state, metrics={}, rng=np.random.default_rng(0))
    return rule.merge(updates_of(rows, **how), context).tolist()


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """So that a norm taken block by block would show."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(update_store, "BLOCK", 3)
        yield


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(1, 10), st.integers(0, 999))
def test_each_call_on_updates_equals_that_on_their_matrix(clients, width, seed):
    rng = np.random.default_rng(seed)
    rows, vector = rng.normal(size=(clients, width)).astype(np.float32), rng.normal(size=width)
    updates, weights, exact = updates_of(rows, rng), rng.normal(size=(2, clients)), rows.astype(float)
    pairs = [
        (updates.matrix(), rows),
        (updates.mean(), exact.mean(0)),
        (updates.std(), exact.std(0, ddof=1) if clients > 1 else np.zeros(width)),
        (updates.weighted_sum(weights[0]), weights[0] @ exact),
        (updates.dot(vector), exact @ vector),
        (updates.norms(), np.linalg.norm(exact, axis=1)),
        (updates.norms(vector), np.linalg.norm(exact - vector, axis=1)),
        (updates.squared_distances(), ((exact[:, None] - exact) ** 2).sum(2)),
        (updates.by_coordinate(lambda block: block.mul_(2).cumsum(0)), 2 * exact.cumsum(0)),
        (updates[::-2].matrix(), rows[::-2]),
        (updates[::-2].steps, np.arange(1, clients + 1)[::-2]),
        (updates.mixed(weights)[torch.tensor([False, True])].matrix(), weights[1:] @ exact),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([0, 1, 5], [1]),
        ([[2, 3], [2, 3], [9, 0]], [2, 3]),
        # Fermat's point, from which each side subtends 120 degrees. The iterations start on the corner at 0.
        ([[0, 0], [1, 0], [0, 1]], [(3 - 3**0.5) / 6] * 2),
    ],
)
def test_the_geometric_median_of_three_points(rows, expected):
    assert merged(config_of("aggregator=geometric_median").aggregator, rows) == pytest.approx(expected, abs=3e-5)


@pytest.mark.parametrize(("unit", "scale"), [(1, 10), (1, 1e3), (1, 1e30), (1e-12, 1e12), (1e12, 1e3)])
def test_the_geometric_median_converges_at_any_scale(unit, scale):
    """At (t, 0), two far attackers pull with 2, and three honest clients with 1 + 2 t / sqrt(t^2 + 1)."""
    rows = unit * np.array([[0, 1], [0, -1], [0, 0], [scale, 0], [scale, 0]])
    found = merged(config_of("aggregator=geometric_median").aggregator, rows)
    assert np.array(found) / unit == pytest.approx([3**-0.5, 0], abs=1e-4)


@pytest.mark.parametrize("scale", [1e3, 1e30])
@pytest.mark.parametrize("unit", [1e-6, 1e3])
@pytest.mark.parametrize("more", ["", "aggregator.mixing=4"])
@pytest.mark.parametrize(
    "rule", ["median", "trimmed_mean", "krum", "multi_krum", "bulyan", "geometric_median", "centered_clipping"]
)
def test_by_its_defaults_a_rule_stays_among_the_honest_updates_at_any_scale(rule, more, unit, scale):
    rows = 1 + 0.1 * np.random.default_rng(0).normal(size=(20, 6))
    rows[:4] *= -scale
    state, rule = {}, config_of(f"aggregator={rule} {more}").aggregator
    *_, found = (merged(rule, unit * rows, state) for _ in range(2))
    assert np.array(found) / unit == pytest.approx(np.ones(6), abs=0.25)


def test_at_the_geometric_median_the_directions_to_the_updates_cancel():
    directions = ROWS - merged(GeometricMedian(200, 1e-9), ROWS)
    assert (directions / np.linalg.norm(directions, axis=1, keepdims=True)).sum(0) == pytest.approx(0, abs=1e-5)


def test_centered_clipping_goes_on_from_its_last_result(npz):
    # From 5/6, the differences are cut to -1/3, 1/6 and 1.
    data = slopes(npz, [[-0.5, 0], [-1, 0], [-10, 0]], range(3))
    path = path_of(f"{data} {SLOPE} aggregator=centered_clipping aggregator.radius=1 aggregator.iterations=1", 2)
    assert np.diff(path[:, 0], prepend=0) == pytest.approx([5 / 6, 5 / 6 + 5 / 18])
    assert merged(CenteredClipping(1, 3), [[3, 4]] * 2, {"w": torch.tensor([3.0, 4])}) == [3, 4]
    assert merged(CenteredClipping(1, 2), [[3, 0, 0, 4]]) == pytest.approx([1.2, 0, 0, 1.6])


def test_bulyan_on_seven_numbers():
    assert merged(Bulyan(1), [0, 1, 3, 7, 12, 20, 100]) == pytest.approx([4 / 3])


@settings(max_examples=25)
@given(st.integers(1, 16), st.integers(0, 999))
def test_bulyan_equals_a_plain_loop_also_with_ties(clients, seed):
    rows, faulty = np.random.default_rng(seed).integers(-3, 4, (clients, 4)), max((clients - 3) // 4, 0)
    left = list(range(clients))
    while len(left) > 2 * faulty:
        distances = [sorted(((rows[i] - rows[j]) ** 2).sum() for j in left if j != i) for i in left]
        del left[np.argmin([sum(own[: max(1, len(left) - faulty - 2)]) for own in distances])]
    expected = [
        np.mean(sorted(values, key=lambda value: abs(value - np.median(values)))[: clients - 4 * faulty])
        for values in np.delete(rows, left, 0).T
    ]
    assert merged(Bulyan(None), rows) == pytest.approx(expected)


@pytest.mark.parametrize("factors", [[1, 1, 1, 1], [1e-20, 7, 1e20, 1]])
def test_fltrust_weighs_by_cosine_at_the_servers_length_whatever_the_clients(factors):
    rows, asked = np.array([[5, 0], [3, 4], [-1, 0], [0, 0]]) * np.array(factors)[:, None], []

    def on_server(steps):
        asked.append(steps)
        return {"w": torch.tensor([2.0, 0])}

    assert merged(FlTrust(None), rows, on_server=on_server) == pytest.approx([1.7, 0.6])
    assert merged(FlTrust(None), rows[:3], on_server=on_server) == pytest.approx([1.7, 0.6])
    assert merged(FlTrust(9), rows[2:], on_server=on_server) == [0, 0]
    assert asked[1:] == [2, 9]


@pytest.mark.parametrize(("overrides", "steps"), [("", 3), ("local.epochs=2", 6), ("aggregator.steps=1", 1)])
def test_fltrusts_server_trains_on_its_own_samples_and_outvotes_most_clients(run, npz, overrides, steps):
    """Every sample moves the model by (3, 4), and each client gives one of its four to the server."""
    data = slopes(npz, [[-3, -4]] * 20, np.arange(20) % 5)
    common = data, SLOPE, "rounds=2 data.server_fraction=0.25 attack=sign_flip attack.fraction=0.8", overrides
    result = run(*common, "aggregator=fltrust")
    assert position(result) == pytest.approx([2 * 3 * steps, 2 * 4 * steps])
    assert (result.summary["train/trusted"], result.summary["bytes/up"]) == (1, 2 * 5 * 8)
    assert "no effect" not in result.log


@pytest.mark.parametrize("attack", ["label_flip", "backdoor attack.poisoned_share=1"])
def test_the_servers_samples_are_never_poisoned_and_its_work_is_no_clients(npz, attack):
    data = f"{npz(**clients_of([8] * 4, (1, 4, 4)))} data.server_fraction=0.25"

    def first(overrides):
        fed, _, state = next(rounds_of(f"{data} {overrides}"))
        fed.begin(1)
        return fed.server_update(state["model"], 2)

    torch.testing.assert_close(first(f"attack={attack} attack.fraction=1"), first(""), atol=0, rtol=0)
    trusting, plain = (
        next(itertools.islice(rounds_of(f"{data} aggregator={rule}"), 1, None))[0].metrics
        for rule in ("fltrust", "median")
    )
    assert {key: trusting[key] for key in plain if "time/" not in key}.items() <= plain.items()


@pytest.mark.parametrize(
    "rule", [GeometricMedian(3, 1e9), CenteredClipping(1e30, 3), Bulyan(0), Median(mixing=0), Median(bucketing=7)]
)
def test_a_rule_that_distrusts_nobody_is_the_mean(rule):
    assert merged(rule, ROWS) == pytest.approx(ROWS.mean(0), abs=1e-6)


def test_mixing_takes_each_update_with_its_nearest():
    assert nearest_mixed(updates_of([0, 1, 5]), 1).matrix().flatten().tolist() == [0.5, 0.5, 3]
    assert nearest_mixed(updates_of([0, 1, 5]), 4).matrix().flatten().tolist() == [0, 1, 5]


def test_buckets_are_means_of_a_shuffle():
    in_order, updates = SimpleNamespace(permutation=np.arange), updates_of([0, 2, 4, 6, 10])
    assert bucketed(updates, 2, in_order).matrix().flatten().tolist() == [1, 5, 10]
    alone = bucketed(updates, 1, np.random.default_rng(0))
    assert alone.matrix().flatten().tolist() == [[0, 2, 4, 6, 10][k] for k in alone.clients] != [0, 2, 4, 6, 10]


def test_buckets_are_drawn_anew_in_each_round(npz):
    data = slopes(npz, [[-(2**-k), 0] for k in range(6)], range(6))
    steps = np.diff(path_of(f"{data} {SLOPE} aggregator=median aggregator.bucketing=2", 5)[:, 0], prepend=0)
    assert len(set(steps)) > 1
    assert set(steps) <= {(2**-i + 2**-j) / 2 for i, j in itertools.combinations(range(6), 2)}


ADAPTIVE = "privacy=gaussian privacy.quantile=0.5 privacy.noise_multiplier"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("aggregator=bulyan aggregator.byzantine=2", "at most 1 for 10 updates"),
        ("aggregator=bulyan clients_per_round=6", "at least 7 updates"),
        ("aggregator=krum aggregator.byzantine=2 aggregator.bucketing=2", "at most 1 for 5 updates"),
        ("aggregator=median aggregator.bucketing=5", "leave aggregator=median 3 buckets"),
        ("aggregator=median aggregator.mixing=9", "at most 8"),
        ("aggregator.mixing=2", "not a setting of aggregator=mean"),
        ("aggregator=fltrust", "given with data.server_fraction"),
        ("aggregator=fltrust data.server_fraction=0.5 algorithm=fedper", "has no whole global model"),
        ("aggregator=fltrust data.server_fraction=0.5 algorithm=fednova", "divides each update by its steps"),
        (f"{ADAPTIVE}=1", "privacy.count_noise must be above 0.5, and it is 0.5"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(npz, overrides, message):
    with pytest.raises(ConfigError, match=message):
        prepare(config_of(f"{slopes(npz, [[0, 0]] * 20, np.arange(20) % 10)} {SLOPE} {overrides}"))


def test_an_adaptive_clip_moves_by_the_share_within_it(run, npz):
    data = slopes(npz, [[-0.5, 0], [-0.5, 0], [-1, 0], [0, -3]], range(4))
    result = run(data, SLOPE, f"rounds=3 {ADAPTIVE}=0 privacy.count_noise=0")
    assert [row["privacy/clip"] for row in result.metrics] == pytest.approx([1, 0.951229, 0.951229])
    assert result.weights["b"].item() == pytest.approx((1 + 2 * 0.951229) / 4)
    assert result.summary["bytes/up"] == 3 * 4 * (8 + 1)


def test_the_count_takes_its_share_of_the_noise_and_epsilon_is_that_of_both(run, npz):
    common = slopes(npz, [[-2, 1]] * 100, range(100)), SLOPE, "rounds=2 data.public=true"
    adaptive = run(*common, f"{ADAPTIVE}=1 privacy.clip_lr=0")
    assert "the updates get noise multiplier 1.00504" in adaptive.log
    fixed, plain = (run(*common, f"privacy=gaussian privacy.noise_multiplier={z}") for z in (0.99**-0.5, 1))
    assert adaptive.model_bytes == fixed.model_bytes
    assert adaptive.summary["privacy/epsilon"] == plain.summary["privacy/epsilon"]


def test_the_count_gets_its_noise_in_every_round_even_an_empty_one(npz):
    data = slopes(npz, [[0, 0]] * 8, range(8))
    rounds = rounds_of(f"{data} {SLOPE} clients_per_round=2 {ADAPTIVE}=0 privacy.count_noise=0.1 privacy.clip_lr=0.01")
    rows = [dict(fed.metrics) for fed, _, _ in itertools.islice(rounds, 1, 121)]
    counts = np.array([row["train/clients"] for row in rows[:-1]])
    noise = -2 * np.diff([math.log(row["privacy/clip"]) for row in rows]) / 0.01 - counts / 2
    assert noise[counts == 0].all()
    assert noise[counts < 2].std() == pytest.approx(0.1, rel=0.3)
