"""`fedstack audit`: membership inference and gradient inversion."""

import json

import numpy as np
import pytest
import torch
from conftest import after, clients_of
from PIL import Image

from simulator.cli.main import main
from simulator.engine.weights import minus
from simulator.evaluation.inversion import paired, psnr, simulated_update
from simulator.evaluation.membership import attack_scores, matched


def audit(run, *words):
    assert not main(["audit", str(run.path), *words])
    return json.loads((run.path / "audit/audit.json").read_text())


def test_the_scores_by_hand():
    assert attack_scores(np.array([3, 1]), np.array([2, 0])) == {"auc": 0.75, "true_positives_at_0.1%": None}
    assert attack_scores(np.arange(3000) + 300.5, np.arange(3000))["true_positives_at_0.1%"] == 304 / 3000
    kinds = np.array([1, 1, 2, 3, 1]), np.array([3, 1, 3, 4, 1])
    assert [sorted(own[at]) for own, at in zip(kinds, matched(*kinds, np.random.default_rng(0)), strict=True)] == [
        [1, 1, 3]
    ] * 2
    assert psnr(np.full((2, 3), 0.1), np.zeros((2, 3))) == pytest.approx(20)
    assert paired(np.array([[0.9], [0.1]]), np.array([[0], [1]])).tolist() == [[0.1], [0.9]]


def test_the_attacker_follows_all_local_steps(npz):
    arrays = clients_of([10])
    overrides = (
        f"{npz(**arrays)} local.shuffle=false local.batch_size=4 local.momentum=0.5 local.weight_decay=0.1 local.clip=1"
    )
    (fed, first), (_, then), y = after(0, overrides), after(1, overrides), torch.tensor(arrays["y"])
    batches = np.split(np.arange(10), [4, 8])
    found = simulated_update(
        fed.trainer.module,
        first["model"],
        torch.tensor(arrays["x"]),
        batches,
        lambda out, at: fed.task.losses(out, y[at]),
        fed.local,
    )
    torch.testing.assert_close(found, minus(then["model"], first["model"]))


def test_membership_shows_memorising_and_not_label_skew(run, npz):
    arrays = clients_of([60] * 4, (40,))
    noise = audit(run(npz(**arrays), "data.test_fraction=0.5 rounds=60 local.lr=0.5 eval.every=0"))
    assert noise["membership"]["auc"] > 0.75
    assert "no pictures" in noise["inversion"]["skipped"]
    # Training has mostly one class and the test mostly the other, so the prior alone lowers the members' loss.
    rng, y = np.random.default_rng(0), (np.arange(200) % 5 == 0) * 1
    skewed = npz(x=rng.random((200, 1)), y=y, x_test=rng.random((200, 1)), y_test=1 - y)
    found = audit(run(skewed, "partition.clients=2 rounds=30 model=linear local.lr=0.5 eval.every=0"))["membership"]
    assert (found["members"], found["auc"]) == (80, pytest.approx(0.5, abs=0.1))


def test_an_update_gives_its_pictures_away_unless_it_has_noise(run):
    common = "partition.clients=400 clients_per_round=10 rounds=1 local.batch_size=2"
    found = audit(plain := run(common), "--client=5", "--iterations=300")["inversion"]
    assert (found["client"], found["steps"]) == ("5", 2)
    assert found["psnr"] > found["psnr_of_the_mean_picture"] + 8
    assert Image.open(plain.path / "audit/inversion.png").size == (found["pictures"] * 72, 144)
    found = audit(run(common, "privacy=gaussian privacy.noise_multiplier=1"), "--client=5", "--iterations=300")[
        "inversion"
    ]
    assert found["psnr"] < found["psnr_of_the_mean_picture"]
    assert "only sums" in audit(run(common, "aggregator=secure_sum"))["inversion"]["skipped"]
