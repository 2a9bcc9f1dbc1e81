"""Robust rules, attacks, compression and privacy: what happens to an update on its way to the server."""

import csv
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from conftest import (
    SLOPE,
    STATEFUL,
    clients_of,
    config_of,
    contents,
    custom,
    path_of,
    rounds_of,
    sampler_of,
    slopes,
    updates_of,
)
from hypothesis import given, strategies as st

import simulator
from simulator.components.rules.krum import Krum
from simulator.components.rules.median import Median, TrimmedMean
from simulator.errors import ConfigError
from simulator.federation import update_store

GAUSSIAN = "privacy=gaussian privacy.noise_multiplier"


def merged(npz, updates, overrides, rounds=1):
    """The model after each round, if each client sends a fixed update."""
    return path_of(f"{slopes(npz, -np.array(updates), range(len(updates)))} {SLOPE} {overrides}", rounds)


@pytest.mark.parametrize(
    ("aggregator", "expected"),
    [
        ("median", [2, 1]),
        ("trimmed_mean", [7 / 3, 4 / 3]),
        # With f = 1, the two nearest give the scores 15, 7, 18, 23 and over 10,000.
        ("krum", [1, 1]),
        ("multi_krum aggregator.keep=2", [0.5, 0.5]),
        ("multi_krum", [7 / 4, 1]),
    ],
)
def test_each_rule_on_five_updates(npz, aggregator, expected):
    updates = [[0, 0], [1, 1], [2, 3], [4, 0], [100, 50]]
    assert merged(npz, updates, f"aggregator={aggregator}")[0] == pytest.approx(expected)


def test_krum_breaks_a_tie_by_client_id_and_an_even_median_takes_the_middle(npz):
    square = [[1, 1], [-1, 1], [-1, -1], [1, -1]]
    for turn in range(4):
        assert merged(npz, np.roll(square, turn, 0), "aggregator=krum pack_size=3")[0].tolist() == square[-turn]
    assert merged(npz, [[1, 0], [2, 0], [4, 1], [9, 1]], "aggregator=median")[0].tolist() == [3, 0.5]


@given(st.integers(1, 12), st.integers(1, 40), st.integers(0, 999))
def test_the_rules_equal_plain_ones_in_blocks_and_any_order_of_packs(clients, width, seed):
    rng = np.random.default_rng(seed)
    updates = (rng.normal(size=(clients, width)) * 10.0 ** rng.integers(-2, 3, (clients, 1))).astype(np.float32)
    faulty = max((clients - 3) // 2, 0)
    distances = ((updates[:, None].astype(float) - updates) ** 2).sum(2)
    scores = [sum(sorted(row)[1 : clients - faulty - 1]) for row in distances]
    expected = {
        Median(): np.median(updates, 0),
        TrimmedMean(0.25): scipy.stats.trim_mean(updates.astype(float), 0.25),
        Krum(None, 1): updates[np.argmin(scores)],
        Krum(None, None): updates[np.argsort(scores, kind="stable")[: clients - faulty]].mean(0, float),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(update_store, "BLOCK", 7)
        for rule, wanted in expected.items():
            found = rule.combine(updates_of(updates, rng), None)
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_under_attack_the_mean_collapses_and_the_robust_rules_hold(run):
    def accuracy(overrides):
        return run("+experiment=robust eval.every=0", overrides).summary["test/accuracy"]

    clean = accuracy("aggregator=mean attack=none")
    assert accuracy("aggregator=mean rounds=5") < 0.2 < 0.9 < clean
    for rule in ("median", "trimmed_mean", "multi_krum"):
        assert accuracy(f"aggregator={rule}") > clean - 0.05


@pytest.mark.parametrize(("attack", "factor"), [("sign_flip", -1), ("sign_flip attack.scale=3", -3), ("scale", 10)])
def test_the_same_attackers_scale_their_updates_in_every_round(run, npz, attack, factor):
    updates = np.array([[1, 0], [2, 0], [4, 0], [8, 1], [16, 1]])
    result = run(slopes(npz, -updates, range(5)), SLOPE, f"rounds=2 attack={attack} attack.fraction=0.4")
    with (result.path / "clients.csv").open() as file:
        false = np.array([row["attacker"] == "1" for row in csv.DictReader(file)])
    assert false.sum() == 2
    assert result.weights["a"].item() == pytest.approx(2 * (updates[:, 0] * np.where(false, factor, 1)).mean())


def test_flipping_labels_is_training_on_flipped_labels(run, npz):
    arrays = clients_of([6, 5, 7, 4])
    tests = {"x_test": -arrays["x"], "y_test": arrays["y"]}
    attacked = run(npz(**arrays, **tests), "rounds=2 attack=label_flip attack.fraction=0.5")
    false = next(rounds_of(f"{npz(**arrays)} attack=label_flip attack.fraction=0.5"))[0].pipeline.attackers
    flipped = arrays | {"y": np.where(np.isin(arrays["client"], false), 2 - arrays["y"], arrays["y"])}
    honest = run(npz(**flipped, **tests), "rounds=2")
    assert (attacked.model_bytes, attacked.summary["test/loss"]) == (honest.model_bytes, honest.summary["test/loss"])
    assert attacked.summary["split_hash"] == run(npz(**arrays, **tests), "rounds=0").summary["split_hash"]


def test_top_k_sends_later_what_it_could_not_send_before(npz):
    # What the client wants to send is (5, 2), (5, 4), (5, 6) and (10, 2).
    topk = "compression=topk compression.fraction=0.5"
    assert merged(npz, [[5, 2]], topk, 4).tolist() == [[5, 0], [10, 0], [10, 6], [20, 6]]
    assert merged(npz, [[5, 2]], f"{topk} compression.error_feedback=false", 3)[-1].tolist() == [15, 0]


def test_qsgd_rounds_to_a_neighbouring_level_without_bias():
    qsgd = config_of("compression=qsgd compression.levels=2 compression.bucket=2").compression
    updates = torch.tensor([3.0, -4, 0, 0, 7]).expand(4000, 5)
    sent = qsgd.compress(updates, SimpleNamespace(generators=map(np.random.default_rng, range(4000))))
    assert [column.unique().tolist() for column in sent.T] == [[2.5, 5], [-5, -2.5], [0], [0], [7]]
    assert sent.mean(0).tolist() == pytest.approx([3, -4, 0, 0, 7], abs=0.06)


@pytest.mark.parametrize(
    ("compression", "size"),
    [("none", 4 * 650), ("topk compression.fraction=0.1", math.ceil(65 * (32 + 10) / 8)), ("qsgd", 2 * 4 + 650 // 2)],
)
def test_the_bytes_sent_are_the_compressed_ones(run, compression, size):
    summary = run(f"model=linear rounds=2 clients_per_round=7 compression={compression}").summary
    assert (summary["bytes/up"], summary["bytes/down"]) == (14 * size, 14 * 4 * 650)


@pytest.mark.parametrize(
    "part",
    ["server=adam", "server=yogi", "compression=topk", "compression=qsgd", "aggregator=krum", "attack=sign_flip"],
)
def test_buffers_are_only_averaged(run, npz, part):
    common = npz(**clients_of([6] * 5)), custom("Normed"), "rounds=1"
    plain, changed = run(*common).weights, run(*common, part).weights
    for name, w in plain.items():
        assert torch.equal(w, changed[name]) or "running" not in name and "tracked" not in name  # noqa: RUF021
    assert not torch.equal(plain["b.weight"], changed["b.weight"])


def test_updates_are_clipped_as_one_vector_and_weigh_equally(npz):
    data = slopes(npz, [[-3, -4], [-0.5, 0], [-0.5, 0], [0, 0]], [0, 1, 1, 2])
    path = path_of(f"{data} {SLOPE} local.steps=1 {GAUSSIAN}=0 privacy.clip=2", 1)
    assert path[0] == pytest.approx([(1.2 + 0.5) / 3, 1.6 / 3])


def test_the_divisor_is_the_expected_cohort_whoever_comes(run, npz):
    result = run(slopes(npz, [[-1, 0]] * 20, range(20)), SLOPE, f"rounds=12 clients_per_round=4 {GAUSSIAN}=0")
    counts = [row["train/clients"] for row in result.metrics]
    assert len(set(counts)) > 2
    assert result.weights["a"].item() == pytest.approx(sum(counts) / 4)
    assert result.summary["privacy/epsilon"] is None


def test_under_privacy_each_client_is_drawn_and_straggles_independently():
    sampler = sampler_of(40, 10, poisson=True, stragglers=0.2, partial_work="drop")
    drawn = np.zeros((3000, 40))
    for number, row in enumerate(drawn):
        row[sampler.draw(number, 0, None).cohort.clients] = 1
    assert drawn.mean(0) == pytest.approx(np.full(40, 0.2), abs=0.03)
    assert drawn.sum(1).var() == pytest.approx(40 * 0.2 * 0.8, rel=0.1)


def test_the_noise_has_its_deviation_in_every_round_even_an_empty_one():
    overrides = f"model.hidden=[512] local.lr=0 clients_per_round=2 {GAUSSIAN}=1.5 privacy.clip=0.4"
    models, counts = [], []
    for fed, _, state in itertools.islice(rounds_of(overrides), 16):
        models.append(torch.cat([w.flatten() for w in state["model"].values()]).double())
        counts.append(fed.metrics.get("train/clients"))
    noise = torch.stack(models).diff(dim=0)
    assert {0, 1, 3} <= set(counts)
    assert noise.std(1).tolist() == pytest.approx([1.5 * 0.4 / 2] * 15, rel=0.015)
    assert scipy.stats.kstest(noise[0] / 0.3, "norm").pvalue > 0.01
    assert (noise.corrcoef() - torch.eye(15)).abs().max() < 0.03


def independent_epsilon(rate, multiplier, rounds, delta):
    import dp_accounting as dp

    event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
    return dp.rdp.RdpAccountant().compose(event, rounds).get_epsilon(delta)


def test_epsilon_is_the_accountants(run):
    metrics = run(f"rounds=3 partition.unseen=0.2 clients_per_round=8 {GAUSSIAN}=1.5 privacy.delta=1e-3").metrics
    assert [row["privacy/epsilon"] for row in metrics] == [independent_epsilon(0.1, 1.5, t, 1e-3) for t in (1, 2, 3)]


def test_a_target_epsilon_is_just_met_and_is_never_passed(run):
    result = run("+experiment=privacy privacy.epsilon=2 rounds=5 clients_per_round=null partition.clients=10")
    multiplier = result.summary["noise_multiplier"]
    assert 1.998 < result.summary["privacy/epsilon"] == independent_epsilon(1, multiplier, 5, 1e-5) <= 2
    before = contents(result.path)
    with pytest.raises(ConfigError, match=r"rounds=6: would spend more than privacy\.epsilon=2"):
        run("resume=true rounds=6", folder=result.path)
    assert contents(result.path) == before
    part = run(
        "+experiment=privacy privacy.epsilon=2 rounds=2 schedule.rounds=5 clients_per_round=null partition.clients=10"
    )
    assert run("resume=true rounds=5", folder=part.path).outcome == result.outcome


class Averaging(simulator.Algorithm):
    def round(self, fed, state):
        out = fed.exchange(fed.sample(), lambda pack: {"update": simulator.Mean(pack.update(state["model"]))})
        return fed.step(state, out["update"])


class Unmarked(simulator.Algorithm):
    def round(self, fed, state):
        fed.exchange(fed.sample(), lambda pack: {"update": pack.update(state["model"])})


class Measuring(Averaging):
    def round(self, fed, state):
        fed.metrics["my/norm"] = torch.tensor([3.0, 4.0]).norm()
        return super().round(fed, state)


def test_a_users_metric_may_be_a_tensor(run):
    assert run("rounds=1 algorithm=custom algorithm._target_=test_updates.Measuring").summary["my/norm"] == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{STATEFUL} {GAUSSIAN}=1.5", "a second exchange"),
        (f"algorithm=custom algorithm._target_=test_updates.Averaging {GAUSSIAN}=1.5", "would get no noise"),
        ("algorithm=custom algorithm._target_=test_updates.Averaging aggregator=median", "sends no Update"),
        ("algorithm=custom algorithm._target_=test_updates.Unmarked", "returns 'update' unmarked"),
    ],
)
def test_a_users_algorithm_cannot_bypass_a_part(overrides, message):
    with pytest.raises(ConfigError, match=message):
        list(itertools.islice(rounds_of(overrides), 2))
