"""FedAvg and FedProx against numbers worked by hand."""

import math

import numpy as np
import pytest
import torch
from conftest import SLOPE, clients_of, config_of, custom, position, sampler_of, slopes

from simulator.config.config import GROUPS
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.population.cohort import Cohort
from simulator.runtime.group import Group

pytestmark = pytest.mark.filterwarnings("error")
engines = pytest.mark.parametrize("engine", ["engine=stacked", "engine=serial"])
ONCE = f"{SLOPE} rounds=1"


@engines
def test_the_proximal_gradient_is_mu_times_the_distance(run, npz, engine):
    # The first step goes to (3, 4), which lies in two tensors. The second has only the gradient 2 * (3, 4).
    result = run(slopes(npz, [[-3, -4], [0, 0]], [0, 0]), ONCE, engine, "algorithm=fedprox algorithm.mu=2")
    assert position(result) == pytest.approx([3 - 6, 4 - 8])
    assert result.metrics[0]["train/loss"] == 1000, "the penalty of 25 is not part of the reported loss"


@engines
def test_local_training_leaves_the_global_model_alone(engine):
    config = config_of(f"+experiment=fedprox device=cpu local.epochs=2 {engine}")
    fed = Runner(prepare(config), Group()).fed
    state = config.algorithm.init(fed, fed.trainer.layout.copy())
    before = {name: w.clone() for name, w in state["model"].items()}
    fed.begin(1)
    after = config.algorithm.round(fed, state)
    torch.testing.assert_close(state["model"], before, atol=0, rtol=0)
    assert not any(w.requires_grad or w.grad is not None for w in [*state["model"].values(), *after["model"].values()])
    assert not any(torch.equal(after["model"][name], w) for name, w in before.items())


@engines
def test_accumulated_batches_equal_one_larger_batch(run, npz, engine):
    common = npz(**clients_of([17, 6, 9])), engine, "algorithm=fedprox algorithm.mu=1 rounds=2 local.epochs=2"
    small, large = run(*common, "local.batch_size=2 local.accumulate=3"), run(*common, "local.batch_size=6")
    torch.testing.assert_close(small.weights, large.weights, atol=1e-6, rtol=0)


@engines
def test_five_batches_in_twos_give_three_steps(run, npz, engine):
    result = run(slopes(npz, [[1, 1], [1, 3], [1, 5], [1, 7], [1, 9]], [0] * 5), ONCE, engine, "local.accumulate=2")
    assert position(result) == pytest.approx([-3, -(2 + 6 + 9)])


@engines
def test_the_mean_is_weighted_by_samples_held(run, npz, engine):
    data = slopes(npz, [[0, 0], [-4, 0], [-4, 0], [-4, 0]], [0, 1, 1, 1])
    assert position(run(data, ONCE, engine, "local.steps=1")) == pytest.approx([3, 0])


@engines
def test_idle_clients_have_no_influence(run, npz, engine):
    data = slopes(npz, [[-1, 0], [0, -1]], [0, 1])
    assert sorted(position(run(data, ONCE, engine, "clients_per_round=1"))) == [0, 1]


@engines
def test_r_rounds_are_r_server_steps_with_fresh_momentum(run, npz, engine):
    result = run(slopes(npz, [[-1, 0]] * 2, [0, 0]), ONCE, engine, "rounds=4 local.momentum=0.5")
    assert position(result) == pytest.approx([4 * (1 + 1.5), 0])
    assert [row["round"] for row in result.metrics] == [1, 2, 3, 4]


def test_server_momentum(run, npz):
    result = run(slopes(npz, [[-1, 0]], [0]), ONCE, "rounds=3 server.lr=2 server.momentum=0.5")
    assert position(result) == pytest.approx([2 * (1 + 1.5 + 1.75), 0])


@engines
def test_the_loss_is_a_mean_over_samples(run, npz, engine):
    # Client 0 sees 1000, 1000 and then 1000 - 6; client 1 sees 1000.
    data = slopes(npz, [[2, 0], [2, 0], [3, 0], [1, 0]], [0, 0, 0, 1])
    assert run(data, ONCE, engine, "local.batch_size=2").metrics[0]["train/loss"] == pytest.approx(0.75 * 998 + 250)


def test_scores_do_not_depend_on_the_chunks(run, npz):
    y_test = np.array([0] * 1024 + [1] * 3)
    data = npz(x=np.zeros((1, 1)), y=[0], client=[0], x_test=np.ones((1027, 1)), y_test=y_test)
    summary = run(data, custom("Bias"), "rounds=1 local.lr=1").summary
    assert summary["test/accuracy"] == 1024 / 1027
    assert summary["test/loss"] == pytest.approx(math.log(1 + math.exp(-1)) + 3 / 1027)


@pytest.mark.parametrize(
    ("overrides", "rule", "merged"),
    [
        ("algorithm=fedavg", "keep", 10),
        ("algorithm=fedprox", "keep", 10),
        ("algorithm=fedavg system.partial_work=drop", "drop", 1),
        ("algorithm=fedprox system.partial_work=drop", "drop", 1),
    ],
)
def test_whose_work_is_merged(run, overrides, rule, merged):
    result = run("rounds=2 clients_per_round=10 system.stragglers=0.9 local.epochs=3", overrides)
    assert [row["train/clients"] for row in result.metrics] == [merged] * 2
    assert result.config["system"]["partial_work"] == rule


@pytest.mark.parametrize("stragglers", [0, 0.9])
def test_mu_zero_is_fedavg(run, stragglers):
    common = f"rounds=2 clients_per_round=10 local.epochs=3 system.stragglers={stragglers}"
    assert run(common).model_bytes == run(common, "algorithm=fedprox algorithm.mu=0").model_bytes


def test_all_methods_have_one_rule_for_stragglers():
    assert {kind.partial_work for name, kind in GROUPS["algorithm"].items() if name != "custom"} == {"keep"}


def test_a_run_keeps_the_rule_that_it_began_with(run):
    common = "clients_per_round=10 local.epochs=3 system.stragglers=0.9 schedule.rounds=2"
    begun = run(common, "rounds=1 system.partial_work=drop")
    resumed = run(common, "rounds=2 resume=auto system.partial_work=auto", folder=begun.path)
    assert [row["train/clients"] for row in resumed.metrics] == [1, 1]


def test_dropping_every_client_is_refused(run):
    with pytest.raises(ConfigError, match="all 10 clients of a round would straggle"):
        run("clients_per_round=10 system.stragglers=0.96 system.partial_work=drop")


@pytest.mark.parametrize(
    ("local", "expected"),
    [("epochs=4", {5, 10, 15}), ("epochs=1", {1, 2, 3, 4}), ("steps=3", {1, 2}), ("steps=1", {1})],
)
def test_a_straggler_finishes_a_uniform_part(npz, local, expected):
    planner = prepare(config_of(f"{npz(**clients_of([18]))} local.batch_size=4 local.{local}")).execution.planner
    steps, _ = planner.step_counts(Cohort(np.zeros(1200, int), (np.arange(1200) + 0.5) / 1200))
    values, counts = np.unique(steps, return_counts=True)
    assert set(values) == expected
    assert len(set(counts)) == 1


def test_compared_methods_face_the_same_draws():
    keep, drop = (sampler_of(250, 200, stragglers=0.7, partial_work=rule) for rule in ("keep", "drop"))
    cohorts = [keep.draw(number, 0, None).cohort for number in range(1, 6)]
    assert all(len(set(cohort.clients)) == 200 for cohort in cohorts)
    assert len({tuple(cohort.clients) for cohort in cohorts}) == 5
    for number, cohort in enumerate(cohorts, 1):
        assert drop.draw(number, 0, None).cohort.clients.tolist() == cohort.clients[cohort.effort == 1].tolist()
        assert (cohort.effort == 1).sum() == 60


def test_each_epoch_is_a_new_shuffle_that_ignores_the_pack(npz):
    planner = prepare(config_of(f"{npz(**clients_of([30, 11]))} local.batch_size=4 local.epochs=3")).execution.planner

    def order(clients, member, key=7):
        plan = planner.plan(Cohort.without_stragglers(np.array(clients)), key)
        mine = plan.member == member
        return np.concatenate([plan.rows[a : a + n] for a, n in zip(plan.first[mine], plan.count[mine], strict=True)])

    epochs = order([0, 1], 1).reshape(3, 11)
    assert (np.sort(epochs) == planner.data.rows[30:]).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert order([1], 0).tolist() == epochs.ravel().tolist() != order([1], 0, key=8).tolist()


@engines
def test_dissimilarity(run, npz, engine):
    # Gradients (0, 0) and (4, 0), of sizes 1 and 3, have the centre (3, 0).
    data = slopes(npz, [[0, 0], [2, 0], [4, 0], [6, 0]], [0, 1, 1, 1])
    result = run(data, ONCE, engine, "eval.metrics=[dissimilarity] clients_per_round=1")
    assert result.summary["train/dissimilarity"] == pytest.approx((9 + 1) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_preset_learns(run, seed):
    summary = run(f"+experiment=fedprox seed={seed} eval.every=0").summary
    assert summary["engine"] == "stacked"
    assert summary["test/accuracy"] > 0.9


@pytest.mark.slow
def test_the_papers_orderings_on_synthetic_data(run):
    """Shortened from the paper's 200 rounds, and on the mean over seeds."""

    def curves(overrides):
        common = "+experiment=fedprox_synthetic rounds=30 local.epochs=10 local.batch_size=20 local.lr=0.04"
        runs = [run(common, f"seed={seed} eval.every=3", overrides) for seed in (0, 1, 2)]
        return np.array([[row["test/loss"] for row in result.metrics[14::3]] for result in runs])

    dropping = curves("algorithm=fedavg system.partial_work=drop")
    keeping, proximal = curves("algorithm.mu=0"), curves("algorithm.mu=1")
    assert dropping.mean() > keeping.mean() > proximal.mean()
    assert np.abs(np.diff(keeping)).mean() > np.abs(np.diff(proximal)).mean()
