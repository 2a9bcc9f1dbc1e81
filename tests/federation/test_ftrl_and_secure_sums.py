"""Correlated noise, canaries and secure sums."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import SLOPE, after, clients_of, config_of, path_of, position, rounds_of, slopes
from hypothesis import given, strategies as st

from simulator.components import ftrl
from simulator.components.canaries import lower_bound
from simulator.components.privacy import Gaussian
from simulator.errors import ConfigError

FTRL = "privacy=ftrl privacy.noise_multiplier=1 data.public=true"


def noise_for(draws):
    privacy, context = config_of(FTRL).privacy, SimpleNamespace(state={})
    return np.array([privacy.correlated(np.float32(row), context) for row in draws])


def test_the_blt_has_googles_figures():
    assert ftrl.sensitivity(100, 50, 2) ** 2 / 2 == pytest.approx(3.17226586)
    assert noise_for(np.eye(4)[:, :1])[:, 0] == pytest.approx([1, -0.499645, -0.130101, -0.057971], abs=1e-6)
    privacy = config_of(f"{FTRL} privacy.delta=1e-10 privacy.noise_multiplier={0.3**-0.5}").privacy.fitted(1, 1, 1)
    assert privacy.spent(1) == pytest.approx(3.4157, abs=1e-3)  # That is rho = 0.15.


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 4))
def test_the_sensitivity_is_the_largest_of_any_allowed_rounds_for_the_noise_that_is_added(rounds, separation, most):
    matrix = np.linalg.inv(noise_for(np.eye(rounds)))
    patterns = (own for count in range(1, most + 1) for own in itertools.combinations(range(rounds), count))
    largest = max(np.linalg.norm(matrix[:, own].sum(1)) for own in patterns if (np.diff(own) >= separation).all())
    assert ftrl.sensitivity(rounds, separation, most) == pytest.approx(largest, rel=1e-5)


def test_a_runs_noise_is_the_blt_of_independent_draws_also_in_empty_rounds(npz):
    common = (
        f"{slopes(npz, [[0, 0]] * 4, range(4))} {SLOPE} clients_per_round=2 system.client_dropout=0.7 privacy.clip=3"
    )
    independent, found = (
        np.diff(path_of(f"{FTRL.replace('ftrl', name)} {common}", 8), axis=0, prepend=0)
        for name in ("gaussian", "ftrl")
    )
    assert found == pytest.approx(noise_for(independent), abs=1e-5)


def test_the_selection_keeps_the_separation_and_the_most_participations(npz):
    overrides = f"{npz(**clients_of([2] * 12))} {FTRL} clients_per_round=3 rounds=12"
    overrides += " privacy.min_separation=3 privacy.max_participations=3"
    cohorts = [fed.stats.askings[0].cohort.clients for fed, _, _ in itertools.islice(rounds_of(overrides), 1, 13)]
    assert [len(own) for own in cohorts] == [3] * 12
    for client in range(12):
        joined = np.flatnonzero([client in own for own in cohorts])
        assert len(joined) == 3 and np.diff(joined).min() >= 3


def test_a_budget_is_met_and_not_passed(run):
    result = run("+experiment=ftrl rounds=20 privacy.epsilon=2 eval.every=0")
    assert 1.99 < result.summary["privacy/epsilon"] <= 2
    with pytest.raises(ConfigError, match="will have joined 2 times"):
        run("resume=true rounds=21", folder=result.path)


def test_the_lower_bound_by_hand():
    assert [lower_bound(right, 100, 100, 0) for right in (50, 75, 100)] == pytest.approx([0, 0.702, 3.493], abs=1e-3)
    assert 0 < lower_bound(75, 100, 100, 1e-4) < 0.7


@pytest.mark.parametrize("name", ["gaussian", "ftrl"])
def test_canaries_exceed_epsilon_only_if_the_noise_is_secretly_removed(run, monkeypatch, name):
    common = f"privacy={name} privacy.epsilon=1 privacy.canaries=200 model=linear"
    common += " clients_per_round=50 rounds=10 eval.every=0"
    for seed in range(3):
        summary = run(common, f"seed={seed}").summary
        assert summary["privacy/epsilon_lower_bound"] <= summary["privacy/epsilon"] <= 1
    monkeypatch.setattr(Gaussian if name == "gaussian" else ftrl.Ftrl, "correlated", lambda _, noise, __: 0 * noise)
    summary = run(common).summary
    assert summary["privacy/epsilon_lower_bound"] > 1.5 > summary["privacy/epsilon"]


def secure(**settings):
    return replace(config_of("aggregator=secure_sum").aggregator, **settings)


def test_a_secure_sum_by_hand():
    rule, rng = secure(clip=1, levels=4), np.random.default_rng(0)
    sent = np.array([rule.encoded(np.array([x]), 1, rng) for x in (0.5, -7, 0)])
    assert sent.tolist() == [[3, 4], [0, 4], [2, 4]]
    total = np.array([sent[:, 0].sum(), 1])  # With a weight of a quarter, the mean is four times the sum.
    assert [replace(rule, bits=bits).decoded(total, 3, 3)[0] / 4 for bits in (4, 2)] == [-0.5, -2.5]
    assert rule.encoded(np.full(100_000, 0.1), 1, rng)[:-1].mean() == pytest.approx(2.2, abs=0.005)
    assert sum(secure(bits=26).bytes_of(2**20, 1024)) / 2**21 == pytest.approx(1.73, abs=0.005)
    assert [secure().modulus_bits(clients) for clients in (1023, 1024)] == [32, 33]


def test_a_round_fails_if_too_few_of_anyones_neighbours_report():
    in_order, reports = SimpleNamespace(permutation=np.array), np.array([0, 1, 1, 1, 1, 1, 1, 0], bool)
    assert [secure(neighbours=count).succeeds(reports, in_order) for count in (3, 4, None)] == [False, True, True]
    assert not secure(threshold=0.8).succeeds(reports, in_order)


def test_a_run_gets_the_weighted_mean_to_a_step_with_its_bytes_and_fails_without_enough_clients(npz):
    common = f"{slopes(npz, [[0.1, 2], [0.3, 1], [1.7, -30]], [0, 0, 1])} {SLOPE} aggregator=secure_sum"
    fed, state = after(1, common)
    # The second client has half the largest weight, which leaves 15 to be clipped to 8.
    assert position(state) == pytest.approx([(-0.4 - 0.85) / 1.5, (-3 + 8) / 1.5], abs=2**-17)
    assert (fed.metrics["bytes/up"], fed.metrics["bytes/down"]) == (2 * (3 * 4 + 6 * 32), 2 * (8 + 4 * 32))
    fed, state = after(1, f"{common} system.speed=1 system.deadline=1.5 system.partial_work=drop")
    assert (position(state), fed.metrics["train/clients"], fed.metrics["train/failed_rounds"]) == ([0, 0], 1, 1)


@pytest.mark.parametrize(
    "more", [f"{FTRL} privacy.canaries=8", "aggregator=secure_sum aggregator.levels=999 system.client_dropout=0.4"]
)
def test_the_bits_are_the_same_on_two_ranks_and_after_a_resume(run, few_digits, more):
    common = few_digits, more, "schedule.rounds=6 pack_size=2 clients_per_round=4"
    part = run(*common, "rounds=4", nprocs=2)
    assert run("resume=true rounds=6", folder=part.path, nprocs=3).outcome == run(*common, "rounds=6").outcome


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{FTRL} clients_per_round=30 privacy.min_separation=4", "at most 3, for 100 clients"),
        (f"{FTRL} clients_per_round=30 privacy.max_participations=29", "at least 30"),
        (f"{FTRL} selection=power_of_choice clients_per_round=5", "can't be combined with privacy=ftrl"),
        (f"{FTRL} algorithm=scaffold", "bypass it"),
        ("aggregator=secure_sum algorithm=fedpac", "bypass it"),
        ("aggregator=secure_sum algorithm=splitfed", "each sample's activations"),
        ("aggregator=secure_sum compression=topk", "only whole vectors"),
        (f"aggregator=secure_sum {FTRL}", "exact sum"),
        (
            "aggregator=secure_sum algorithm=custom algorithm._target_=methods.Defending +algorithm.source=updates",
            "which it hides",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        after(1, overrides)
