"""The calls that a user's algorithm or selection rule can make, each against numbers worked by hand or a plain loop."""

from pathlib import Path

import nets
import pytest
import torch
import torch.nn.functional as F
from conftest import BOWL, after, clients_of, custom, engines, position, slopes

import simulator
from simulator import Algorithm, ConfigError, FedAvg, Gather, Mean, Models, Selection, Update

ROOT = Path(__file__).parents[2]
LINE = [[1, 0], [2, 0], [2, 0], [4, 0], [8, 0]], [0, 1, 1, 2, 3]
"""Four clients, whose samples lie at 1, 2 (twice), 4 and 8."""


class Doing(Algorithm):
    def __init__(self, action):
        self.action = action

    def round(self, fed, state):
        return self.action(fed, state) or state


@pytest.fixture
def do(npz, tmp_path, monkeypatch):
    """Runs one round, given as a function of the federation and the state, on LINE."""
    monkeypatch.chdir(tmp_path)

    def do(action, overrides=""):
        common = f"device=cpu rounds=1 {slopes(npz, *LINE)} {BOWL} engine=stacked pack_size=3 {overrides}"
        return simulator.run(common, algorithm=Doing(action))

    return do


def test_means_by_weights_and_in_groups(do):
    def action(fed, state):
        def work(pack):
            a = pack.update(state["model"])["a"]
            return {
                "plain": Mean(a),
                "weighted": Mean(a, weights=pack.clients),
                "grouped": Mean(a, groups=7 * (pack.clients % 2)),
                "by entry": Mean(a.expand(-1, 2), weights=torch.tensor(pack.clients[:, None] == [2, 9])),
            }

        out = fed.exchange(fed.sample(), work)
        assert out["plain"].item() == pytest.approx(17 / 5)
        assert out["weighted"].item() == pytest.approx((2 + 8 + 24) / 6)
        assert {group: a.item() for group, a in out["grouped"].items()} == pytest.approx({0: 2.5, 7: 4})
        assert out["by entry"].tolist() == [4, 0]

    assert do(action).summary["bytes/up"] == 4 * 5 * 4


@engines
def test_chosen_clients_steps_and_a_bare_measure(do, engine):
    def action(fed, state):
        def work(pack):
            trained = pack.fit(state["model"], steps=3, lr=0.5)
            return {"a": Gather(trained["a"]), "sum": Gather(pack.apply(lambda _, x, y: x[:, 0].sum(), trained))}

        out = fed.exchange(fed.sample(clients=[3, 1]), work)
        assert (out["a"].ravel().tolist(), out["sum"].tolist()) == ([2 * 7 / 8, 7], [4, 8])

    summary = do(action, engine).summary
    assert (summary["train/clients"], summary["bytes/down"]) == (2, 2 * 8)


def test_neighbours_state_is_that_from_before_the_exchange(do):
    def action(fed, state):
        def read(pack):
            theirs = pack.state.get("own", torch.tensor(-1), of=(pack.clients + 1) % 4)
            pack.state.set("own", torch.tensor(pack.clients * 10))
            return {"theirs": Gather(theirs, counted=False)}

        cohort, ring = fed.sample(), [[1], [2], [3], [0]]
        found = [fed.exchange(cohort, read, neighbours=ring)["theirs"].tolist() for _ in range(2)]
        assert found == [[-1] * 4, [10, 20, 30, 0]]

    summary = do(action).summary
    assert summary["bytes/up"] == summary["bytes/down"] == 2 * 4 * 8


def fitting(**how):
    return lambda fed, state: fed.exchange(fed.sample(), lambda pack: {"": Mean(pack.fit(state["model"], **how))})


def reading(fed, state):
    return fed.exchange(fed.sample(), lambda pack: pack.state.get("", torch.ones(1), of=[3]), neighbours=[[]] * 4)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda fed, _: fed.sample(clients=[1, 9]), "fed.sample.clients=.*9"),
        (reading, "client 3 is no neighbour"),
        (fitting(steps=1, epochs=1), "given without epochs"),
        (fitting(gradient=lambda step: step.weights), "must call step.gradient"),
        (fitting(gradient=lambda step: step.gradient(batch=1)), r"needs pack.fit\(batches=2\)"),
        (fitting(gradient=lambda step: {"a": step.gradient()["a"][0]}), "gives a of shape"),
        (lambda fed, state: fed.server_update(state["model"]), "data.server_fraction"),
    ],
)
def test_a_wrong_call_is_named(do, action, message):
    with pytest.raises(ConfigError, match=message):
        do(action)


def test_a_methods_own_scores_reach_the_metrics_and_the_table_of_clients(npz, tmp_path):
    class Scoring(FedAvg):
        def models(self, fed, state):
            own = {"test/position": state["model"]["a"].item(), "twice": 2 * fed.all_clients}
            return Models(state["model"], evaluate=lambda: own)

    result = simulator.run(f"rounds=1 {slopes(npz, *LINE)} {BOWL} run_dir={tmp_path}/run", algorithm=Scoring())
    assert result.summary["test/position"] == pytest.approx(17 / 5)
    header, *rows = (line.split(",") for line in (result.run_dir / "clients.csv").read_text().splitlines())
    assert [float(row[header.index("twice")]) for row in rows] == [0, 2, 4, 6]


def test_a_loss_that_cannot_be_stacked_is_trained_one_client_at_a_time(do):
    def branching(module, batch):
        return batch.loss(module(batch.x)) * (0.5 if batch.x[0, 0].item() > 3 else 1)

    def action(fed, state):
        out = fed.exchange(fed.sample(), lambda pack: {"update": Update(pack.update(state["model"], loss=branching))})
        return fed.step(state, out["update"])

    result = do(action, "engine=auto")
    assert result.model.a.item() == pytest.approx((1 + 4 + 2 + 4) / 5)
    assert (result.run_dir / "run.log").read_text().count("from round 1 on, clients train serially") == 1
    assert result.summary["engine"] == "serial"


@pytest.mark.parametrize("how", ["engine=stacked", "engine=serial", "engine=stacked precision=fp16 local.accumulate=2"])
def test_the_example_of_adversarial_training_agrees_with_a_plain_loop(run, npz, how):
    arrays = clients_of([3, 7])
    common = npz(**arrays), custom("Plain"), f"code_dir={ROOT / 'examples'}"
    method = "algorithm=custom algorithm._target_=adversarial.Adversarial +algorithm.attack_steps=2"
    result, net = run(*common, method, how, "rounds=1 local.batch_size=7 local.lr=1"), nets.Plain()
    net.load_state_dict(run(*common, "rounds=0").weights)
    for k in range(2):
        clean, y = (torch.tensor(arrays[key][arrays["client"] == k]) for key in "xy")
        x = clean.clone()
        for _ in range(2):
            (slope,) = torch.autograd.grad(F.cross_entropy(net(x.requires_grad_()), y), x)
            x = clean + (x.detach() + 0.1 * slope.sign() - clean).clamp(-0.1, 0.1)
        (F.cross_entropy(net(x), y, reduction="sum") / 10).backward()
    expected = {name: p.data - p.grad for name, p in net.named_parameters()}
    torch.testing.assert_close(result.weights, expected, atol=2e-3 if "fp16" in how else 1e-6, rtol=0)


@engines
def test_power_of_choice_trains_those_with_the_highest_losses_and_weighs_them_alike(npz, engine):
    data = slopes(npz, [[1, 0], [4, 0], [4, 0], [2, 0], [3, 0]], [0, 1, 1, 2, 3])
    fed, state = after(1, f"{data} {BOWL} {engine} selection=power_of_choice clients_per_round=2")
    assert position(state) == [3.5, 0]
    assert (fed.metrics["bytes/down"], fed.metrics["bytes/up"]) == (4 * 8, 4 * 4 + 2 * 8)


def test_with_no_spare_candidates_power_of_choice_draws_by_size(npz):
    data = slopes(npz, [[0, 0]] + [[1, 0]] * 9, [0] + [1] * 9)
    fed, _ = after(0, f"{data} {BOWL} selection=power_of_choice selection.candidates=1 clients_per_round=1")
    drawn = []
    for number in range(1, 101):
        fed.begin(number)
        fed.model = fed.trainer.layout.copy()
        drawn += fed.sample().clients.tolist()
    assert 82 <= sum(drawn) <= 97


def test_the_example_of_selection_sees_all_and_then_the_worst_and_resumes(run, npz):
    common = slopes(npz, *LINE), BOWL, f"code_dir={ROOT / 'examples'} clients_per_round=1 local.lr=1e-9"
    common += ("selection=custom selection._target_=highest_loss.HighestLoss",)
    whole, part = run(*common, "rounds=6"), run(*common, "rounds=3 schedule.rounds=6", nprocs=2)
    losses = [round(row["train/loss"], 3) for row in whole.metrics]
    assert (sorted(losses[:4]), losses[4:]) == ([0.5, 2, 8, 32], [32, 32])
    assert run("resume=true rounds=6", folder=part.path).outcome == whole.outcome


def test_a_selection_rule_must_keep_to_its_count(npz, tmp_path):
    class Greedy(Selection):
        def select(self, fed, count, context):
            return fed.online()

    with pytest.raises(ConfigError, match="at most 2 clients"):
        simulator.run(f"{slopes(npz, *LINE)} clients_per_round=2 run_dir={tmp_path}/run", selection=Greedy())


@pytest.mark.parametrize("name", ["adversarial", "highest_loss"])
def test_an_example_is_short(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 30
