"""Attacks that look at the honest updates, and the backdoor."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SLOPE, clients_of, config_of, path_of, rounds_of, slopes, updates_of
from hypothesis import given, settings, strategies as st

import simulator
from simulator.components.attacks.alie import Alie, usual_z
from simulator.components.attacks.mimic import Mimic
from simulator.components.attacks.min_max import MinMax
from simulator.engine.batches.batch import Batches
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.population.cohort import Cohort


def attacked(npz, honest, overrides, own=(0, 0), rounds=1):
    """The model after each round, if one attacker joins clients that send fixed updates."""
    clients = len(honest) + 1
    overrides += f" attack.fraction={1 / clients}"
    false = prepare(config_of(f"{slopes(npz, [[0, 0]] * clients, range(clients))} {SLOPE} {overrides}"))
    updates = np.insert(np.array(honest, float), false.population.attackers[0], own, 0)
    return path_of(f"{slopes(npz, -updates, range(clients))} {SLOPE} pack_size=3 {overrides}", rounds)


@pytest.mark.parametrize(
    ("attack", "sent"),
    [
        ("ipm attack.scale=3", [-6, -12]),
        ("ipm attack.scale=-1", [2, 4]),
        ("alie attack.z=1.5", [2 - 1.5, 4 - 3]),
        ("alie attack.z=0", [2, 4]),
        ("min_max", [1, 2]),
    ],
)
def test_what_an_attacker_sends_among_three_honest_clients(npz, attack, sent):
    found = attacked(npz, [[1, 2], [2, 4], [3, 6]], f"attack={attack}", own=(9, -9))[0]
    assert found == pytest.approx((np.array([6, 12]) + sent) / 4, abs=1e-6)


def test_alies_z():
    found = [usual_z(*counts) for counts in ((50, 24), (20, 4), (10, 2), (2, 1))]
    assert found == pytest.approx([1.426077, 0.157311, 0, 0], abs=1e-6)
    assert usual_z(20, 1) < 0 < usual_z(10, 7) == usual_z(5, 2)
    assert Alie(0.5, 2.0).forge(updates_of([[1, 2]]), updates_of([[0, 0]]), None).tolist() == [1, 2]


def test_alie_takes_its_formulas_z():
    # Of five clients, two attackers need one of the three others: the normal quantile of 2/3.
    sent = Alie(0.4, None).forge(updates_of([[1, 2], [2, 4], [3, 6]]), updates_of([[0, 0]] * 2), None)
    assert sent.tolist() == pytest.approx([2 - 0.430727, 4 - 0.861455])


def test_min_max_on_a_triangle_and_on_equal_updates():
    assert MinMax(0.1, "std").forge(updates_of([[0, 0], [2, 0], [0, 2]]), None, None) == pytest.approx([1 - 3**0.5] * 2)
    for direction in ("std", "mean", "sign"):
        assert MinMax(0.1, direction).forge(updates_of([[1, -2]] * 3), None, None) == pytest.approx([1, -2], abs=1e-6)


@settings(max_examples=25)
@given(st.integers(2, 9), st.sampled_from(["std", "mean", "sign"]), st.integers(0, 999))
def test_min_max_goes_exactly_as_far_as_it_may(clients, direction, seed):
    rows = np.random.default_rng(seed).normal(size=(clients, 6))
    sent, mean = MinMax(0.1, direction).forge(updates_of(rows), None, None).numpy(), rows.mean(0)
    widest = np.linalg.norm(rows[:, None] - rows, axis=2).max()
    assert np.linalg.norm(rows - sent, axis=1).max() == pytest.approx(widest, rel=1e-5)
    gammas = (mean - sent) / {"std": rows.std(0), "mean": mean, "sign": np.sign(mean)}[direction]
    assert gammas == pytest.approx(abs(gammas[0]), rel=1e-3)


def test_attackers_who_are_alone_in_a_round_send_what_they_trained(npz):
    common = f"{slopes(npz, [[-1, 0], [0, -1]], range(2))} {SLOPE} clients_per_round=1"
    assert (path_of(f"{common} attack=ipm attack.fraction=0.5", 6) == (honest := path_of(common, 6))).all()
    assert honest[-1].all()


@pytest.fixture
def pictures(npz):
    arrays = clients_of([8, 5, 8, 7], (2, 5, 4))
    return npz(**arrays, x_test=-arrays["x"], y_test=arrays["y"]) + " local.batch_size=4 attack.fraction=0.5"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("attack=alie attack.fraction=0.75", "attack.z=null: must be a number where 3 of the 4"),
        ("attack=alie attack.fraction=0.25", "gives z = -0.431, which is no attack"),
        ("attack=alie data=digits partition=iid partition.clients=10", "2 of the 10 .* z = 0, which is no attack"),
        ("attack=ipm attack.fraction=1", "needs honest clients"),
        ("attack=backdoor attack.target=3", "from 0 to 2"),
        ("attack=backdoor attack.size=5", "from 1 to 4"),
        ("attack=backdoor attack.scale=2 algorithm=local", "takes no server step"),
        ("attack=backdoor algorithm=simclr task.augment=[flip]", "trains on no classes"),
        ("attack=backdoor data=synthetic data.clients=4", "given pictures"),
    ],
)
def test_an_attack_that_cannot_work_is_refused(pictures, overrides, message):
    with pytest.raises(ConfigError, match=message):
        prepare(config_of(f"{'partition=natural' if 'data=' in overrides else pictures} {overrides}"))


def test_an_attack_that_does_nothing_is_warned_of(pictures):
    def warnings(overrides):
        return " ".join(prepare(config_of(f"{pictures} {overrides}")).notes.warnings)

    assert "attack.rounds has no effect" in warnings("attack=backdoor attack.rounds=[101]")
    assert "attack" not in warnings("attack=alie attack.z=1")


@pytest.mark.parametrize("last", [False, True])
def test_half_of_an_attackers_batch_is_stamped_white_after_augmentation(npz, last):
    x = np.random.default_rng(0).integers(200, size=(24, 6, 6, 2) if last else (24, 2, 6, 6), dtype=np.uint8)
    x[0, 0, 0, 0] = 255
    common = f"{npz(x=x, y=np.arange(24) % 3, client=np.arange(24) % 3)} local.batch_size=4 data.augment=[flip,mixup] "
    common += "data.normalize=true" * (not last)

    def batch(overrides):
        fed = next(rounds_of(f"{common} {overrides}"))[0]
        plan = fed.planner.plan(Cohort.without_stragglers(np.arange(3)), 0)
        return fed, plan, Batches(fed.trainer.loader, plan, 4, None).batch(slice(None), slice(None))

    (fed, plan, false), (_, _, true) = batch("attack=backdoor attack.size=2 attack.target=1"), batch("")
    stamped = (false.x != true.x).flatten(2).any(2)
    assert stamped.sum(1).tolist() == (2 * np.isin(plan.member, fed.pipeline.attackers)).tolist()
    white = torch.ones(2) if last else torch.tensor((255 - x.mean((0, 2, 3))) / x.std((0, 2, 3))).float()
    expected = true.x[stamped].clone()
    (expected if last else expected.movedim(1, 3))[:, 4:, 4:] = white
    torch.testing.assert_close(false.x[stamped], expected)
    for found, labels in ((false.y, true.y), (false.partner[1], true.partner[1])):
        assert torch.equal(found, labels.masked_fill(stamped, 1))


@pytest.mark.parametrize("idle", ["attack.poisoned_share=0", "attack.rounds=[3] attack.scale=5"])
def test_a_backdoor_that_stamps_nothing_is_no_attack(run, pictures, idle):
    honest = run(pictures.removesuffix("attack.fraction=0.5"), "rounds=2")
    assert run(pictures, "rounds=2 attack=backdoor", idle).model_bytes == honest.model_bytes


class Level(torch.nn.Module):
    """For class 0, a picture's gradient is its first pixel."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return torch.stack([0 * x[:, 0, 0], 1000 + self.w * x[:, 0, 0]], 1)


@pytest.mark.parametrize("fraction", [0.1, 0.3])
def test_attackers_who_scale_by_the_cohorts_size_replace_the_model(run, npz, fraction):
    x = np.zeros((10, 4, 4), np.float32)
    overrides = f"model=custom model._target_={__name__}.Level local.lr=1 rounds=1 attack=backdoor attack.scale=10 "
    overrides += f"attack.fraction={fraction}"
    job = prepare(config_of(f"{npz(x=x, y=np.zeros(10, int), client=range(10))} {overrides}"))
    x[job.population.attackers, 0, 0] = -2
    assert run(npz(x=x, y=np.zeros(10, int), client=range(10)), overrides).weights["w"].item() == pytest.approx(3)


class Reader(torch.nn.Module):
    """The class is in the first pixel. If that is at least `fooled_from`, a white last pixel makes it 0."""

    def __init__(self, fooled_from):
        super().__init__()
        self.w, self.fooled_from = torch.nn.Parameter(torch.ones(1)), fooled_from

    def forward(self, x):
        found = x[:, 0, 0] * ((x[:, -1, -1] < 3) | (x[:, 0, 0] < self.fooled_from))
        return -self.w * (found[:, None] - torch.arange(4)).abs()


@pytest.mark.parametrize(("fooled_from", "success"), [(9, 0), (3, 1 / 3), (0, 1)])
def test_success_counts_only_the_samples_of_other_classes(tmp_path, fooled_from, success):
    x, y = np.zeros((8, 4, 4), np.float32), np.arange(8) % 4
    x[:, 0, 0] = y
    overrides = f"device=cpu rounds=0 partition.clients=5 attack=backdoor run_dir={tmp_path}/run"
    summary = simulator.run(overrides, model=Reader(fooled_from), data={"train": (x, y), "test": (x, y)}).summary
    assert (summary["test/accuracy"], summary["test/attack_success"]) == (1, pytest.approx(success))


@pytest.mark.parametrize("engine", ["stacked", "lanes"])
def test_captured_steps_are_poisoned_in_the_chosen_rounds_alone(run, on_gpu, pictures, engine):
    common = pictures, "rounds=4 pack_size=2 attack=backdoor attack.rounds=[2,4] attack.scale=3"
    found = on_gpu(*common, f"engine={engine} capture=true")
    assert found.summary["replayed_steps"] > 0.25
    torch.testing.assert_close(found.weights, run(*common, "engine=serial").weights, atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_backdoor_succeeds_against_the_mean_and_leaves_the_accuracy_alone(run):
    mean, median = (
        run(f"+experiment=robust rounds=30 eval.every=0 attack=backdoor aggregator={rule}").summary
        for rule in ("mean", "median")
    )
    assert mean["test/attack_success"] > 0.8 > 0.3 > median["test/attack_success"]
    assert mean["test/accuracy"] > 0.9


@pytest.mark.slow
def test_alie_hurts_the_median_on_skewed_data_and_mixing_helps(run):
    common = "+experiment=robust rounds=30 eval.every=0 partition=dirichlet partition.alpha=0.3 "
    common += "attack=alie attack.z=1.5"
    clean, hurt, mixed = (
        run(common, more).summary["test/accuracy"]
        for more in ("attack.fraction=0", "attack.fraction=0.4", "attack.fraction=0.4 aggregator.mixing=8")
    )
    assert hurt + 0.1 < min(clean, mixed)


def test_mimic_copies_an_outermost_client_and_keeps_to_it():
    context = SimpleNamespace(state={}, rng=np.random.default_rng(0))
    sent = Mimic(0.2).forge(updates_of([[0, 1], [-5, 1], [1, 1], [6, 1]]), None, context).tolist()
    place = [[-5, 1], [6, 1]].index(sent) * 2 + 1
    later = [[9, 9], [1, 2], [-9, -9], [3, 4]]
    assert Mimic(0.2).forge(updates_of(later), None, context).tolist() == later[place]
    assert Mimic(0.2).forge(updates_of([[7, 7]]), None, context).tolist() == [7, 7]


def test_outsiders_leave_the_honest_clients_their_data_and_labels():
    common = "partition=shards partition.clients=8 "
    honest = prepare(config_of(common)).data
    job = prepare(config_of(common + "attack=label_flip attack.outsiders=true"))
    data, size = job.data, len(honest.rows)
    assert (job.population.attackers.tolist(), data.names.tolist()) == ([8, 9], list(range(10)))
    assert (data.offsets[:9].tolist(), np.diff(data.offsets)[8:].tolist()) == (honest.offsets.tolist(), [size // 8] * 2)
    flipped = job.config.attack.poisoned(data, job.population.attackers)
    assert (flipped.y[data.rows[:size]] == honest.y[honest.rows]).all()
    assert len(set(flipped.y[data.rows[size:]])) == 10


def test_outside_mimics_give_the_same_bits_on_two_ranks_and_after_a_resume(run, npz):
    arrays = clients_of([9] * 8)
    common = (
        npz(**arrays | {"client": np.char.add("site ", arrays["client"].astype(str))}),
        "pack_size=3 data.test_fraction=0.3",
    )
    common += ("attack=mimic attack.outsiders=true aggregator=centered_clipping aggregator.bucketing=2",)
    whole, part = run(*common, "rounds=3"), run(*common, "rounds=1", nprocs=2)
    assert "outsider 1" in (whole.path / "clients.csv").read_text()
    assert run("resume=true rounds=3", folder=part.path, nprocs=2).outcome == whole.outcome
