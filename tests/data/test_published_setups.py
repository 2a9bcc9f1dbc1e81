"""The data, splits, scalings and batches that the reproductions need, against their authors' own recipes."""

import functools
import json
from dataclasses import replace

import made_up
import numpy as np
import pandas
import pytest
import torch
from conftest import clients_of, config_of, data_of, engines, rounds_of
from hypothesis import given, strategies as st

from simulator import randomness
from simulator.cli.main import main
from simulator.engine.batches.loader import Loader
from simulator.engine.batches.plan import Planner
from simulator.errors import ConfigError
from simulator.job.prepare import prepare
from simulator.population.cohort import Cohort

MNIST_CLASSES = [6903, 7877, 6990, 7141, 6824, 6313, 6876, 7293, 6825, 6958]


def fetched(data, split="train"):
    loader = Loader(data, torch.device("cpu"), split)
    return loader.fetch(torch.arange(len(data.y if split == "train" else data.held_out[split].y)))[0].numpy()


def test_pfllibs_split_of_mnist_is_the_one_in_its_readme():
    labels = np.arange(10).repeat(MNIST_CLASSES)
    owners = config_of("partition=pfllib").partition.assign(labels, None)
    assert np.bincount(labels[owners == 0]).tolist() == [140, 890, 0, 0, 1, 319, 0, 29, 1067, 184]
    assert np.bincount(owners)[:5].tolist() == [2630, 499, 1630, 2541, 1917]


def test_pfedmes_set_has_its_authors_sizes_and_first_client():
    splits = config_of("data=pfedme_synthetic").data.read().splits
    sizes = sum(np.bincount(own.client) for own in splits.values())
    assert (sizes[:3].tolist(), sizes.sum()) == ([9545, 855, 2180], 205_795)
    rng = np.random.RandomState(0)
    _, means, offsets = rng.lognormal(4, 2, 100), rng.normal(0, 0.5, 100), rng.normal(0, 0.5, 100)
    centres = [rng.normal(offset, 1, 60) for offset in offsets]
    weights, biases = rng.normal(means[0], 1, (60, 10)), rng.normal(means[0], 1, 10)
    x = rng.multivariate_normal(centres[0], np.diag(np.arange(1, 61) ** -1.2), 50)
    assert splits["train"].x[:50] == pytest.approx(x, abs=1e-6)
    assert splits["train"].y[:50].tolist() == (x @ weights + biases).argmax(1).tolist()


def test_drawn_labels_keep_the_features_and_differ_as_often_as_the_softmax_says():
    largest, drawn = (
        config_of(f"data=synthetic data.iid=true data.labels={way}").data.read().splits["train"]
        for way in ("argmax", "softmax")
    )
    model = randomness.generator(0, "synthetic model").normal(size=(61, 10))
    chances = torch.tensor(largest.x @ model[:-1] + model[-1]).softmax(1).amax(1)
    assert (largest.x == drawn.x).all()
    assert (largest.y == drawn.y).mean() == pytest.approx(chances.mean().item(), abs=0.02)


def test_the_hospitals_rows(tmp_path):
    rows = [
        "63,1,1,145,233,1,2,150,0,2.3,3,0,6,0",
        "67,0,4,160,?,0,0,108,1,1.5,2,3,3,2",
        "41,0,3,130,204,0,1,172,0,.4,?,?,?,3",
    ]
    (made_up.published_sets(tmp_path) / "processed.va.data").write_bytes("\r\n".join(rows * 10).encode("utf-8-sig"))
    splits = config_of(f"data=heart data.path={tmp_path}").data.read().splits
    own = splits["train"][splits["train"].client == "va"]
    assert (len(own.y), (splits["test"].client == "va").sum()) == (13, 7)
    assert own.x[own.y == 0][0].tolist() == pytest.approx([63, 1, 145, 233, 1, 150, 0, 2.3, 0, 0, 0, 0, 1])
    assert own.x[own.y == 1][0].tolist() == pytest.approx([41, 0, 130, 204, 0, 172, 0, 0.4, 0, 1, 0, 1, 0])
    (tmp_path / "processed.va.data").write_text("1,2,3")
    with pytest.raises(ConfigError, match=r"processed\.va\.data: is not UCI's file"):
        data_of("data=heart", f"data.path={tmp_path}")


def test_a_resplit_cuts_each_client_and_given_numbers_scale_the_pixels(made_up_downloads):
    data = data_of(
        "data=mnist", "data.resplit=0.25", "data.normalize=[0.5,0.5]", "partition=quantity", "partition.clients=4"
    )[0]
    tested, trained = np.bincount(data.held_out["test"].owner, minlength=4), np.diff(data.offsets)
    assert (tested.sum(), trained.sum()) == (175, 525)
    assert np.abs(tested - (tested + trained) / 4).max() <= 1
    assert fetched(data) == pytest.approx(data.x / 127.5 - 1, abs=1e-6)


def test_given_numbers_for_each_channel(npz):
    arrays = clients_of([9], (3, 5, 5))
    data = data_of(*npz(**arrays).split(), "data.normalize=[[1,2,3],2]")[0]
    assert fetched(data) == pytest.approx((arrays["x"] - np.reshape([1, 2, 3], (3, 1, 1))) / 2, abs=1e-6)
    for wrong in ("[1]", "[0,0]", "[[1,2],1]"):
        with pytest.raises(ConfigError, match="a mean and a standard deviation above 0"):
            data_of(*npz(**arrays).split(), f"data.normalize={wrong}")


def sites():
    arrays = clients_of([30, 40, 20])
    return arrays | {
        "x": arrays["x"] * np.float32(1 + arrays["client"][:, None]) + np.float32(9 * arrays["client"][:, None])
    }


def test_each_client_standardises_by_its_own_training_rows(npz):
    data = data_of(*npz(**sites()).split(), "data.test_fraction=0.3", "data.normalize=by_client")[0]
    test = data.held_out["test"]
    for client, rows in enumerate(np.split(data.rows, data.offsets[1:-1])):
        mean, deviation = data.x[rows].mean(0), data.x[rows].std(0, ddof=1)
        assert fetched(data)[rows] == pytest.approx((data.x[rows] - mean) / deviation, abs=1e-5)
        own = test.owner == client
        assert fetched(data, "test")[own] == pytest.approx((test.x[own] - mean) / deviation, abs=1e-5)


@engines
def test_it_trains_resumes_and_predicts_as_on_rows_that_were_standardised_beforehand(run, npz, engine, capsys):
    arrays, common = sites(), f"{engine} local.batch_size=8 rounds=3"
    scaled = arrays["x"].copy()
    for own in (arrays["client"] == client for client in range(3)):
        scaled[own] = (scaled[own] - scaled[own].mean(0)) / scaled[own].std(0, ddof=1)
    plain = run(npz(**arrays | {"x": scaled}), common)
    result = run(npz(**arrays), common, "data.normalize=by_client rounds=1")
    run("resume=true rounds=3", folder=result.path, nprocs=2)
    torch.testing.assert_close(result.weights, plain.weights, atol=1e-5, rtol=0)
    own, found = arrays["client"] == 2, []
    for rows, path, more in ((arrays["x"], result.path, ["--client", "2"]), (scaled, plain.path, [])):
        np.save(path / "rows.npy", rows[own])
        assert main(["predict", str(path), str(path / "rows.npy"), "--out", str(path / "out.csv"), *more]) == 0
        found.append(np.loadtxt(path / "out.csv", delimiter=",", skiprows=1))
    assert found[0] == pytest.approx(found[1], abs=1e-3)
    assert main(["predict", str(result.path), str(result.path / "rows.npy")]) == 2
    assert "has a scaling for each client" in capsys.readouterr().err
    assert list(json.loads((result.path / "scaling.json").read_text())["clients"]) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("data.server_fraction=0.2", "each sample must belong to one client"),
        ("data=digits", "is for a table's single rows"),
        ("privacy=dp_sgd", "under privacy, the scaling"),
    ],
)
def test_scaling_by_client_is_refused_where_it_has_no_meaning_or_leaks(npz, overrides, said):
    own = [] if "digits" in overrides else npz(**sites()).split()
    with pytest.raises(ConfigError, match=said):
        data_of(*own, "data.normalize=by_client", overrides)


@functools.cache
def three_clients():
    return data_of("partition=quantity", "partition.clients=3")[0], config_of("local.run_on=true local.steps=1").local


@given(steps=st.integers(1, 9), batch=st.integers(1, 400), shuffle=st.booleans())
def test_batches_that_run_on_are_those_of_one_long_fit(steps, batch, shuffle):
    data, local = three_clients()

    def batches(steps, key, rounds_done):
        own = replace(local, steps=steps, batch_size=batch, shuffle=shuffle)
        plan = Planner(data, own, False).plan(Cohort.without_stragglers(np.arange(3)), key, rounds_done, 7)
        return [plan.rows[first:][:count].tolist() for first, count in zip(plan.first, plan.count, strict=True)]

    assert [each for done in range(4) for each in batches(steps, done, done)] == batches(4 * steps, 0, 0)


def test_rounds_that_run_on_see_each_row_once_an_epoch(npz):
    seen, overrides = [], f"{npz(**clients_of([12]))} local.run_on=true local.steps=2 local.batch_size=2"
    fed, _, state = next(rounds_of(overrides))

    def work(pack):
        pack.fit(state["model"])
        plan = pack.latest_plan
        seen.extend(
            row for first, count in zip(plan.first, plan.count, strict=True) for row in plan.rows[first:][:count]
        )
        return {}

    for number in range(1, 7):
        fed.begin(number)
        fed.exchange(fed.sample(), work)
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12)) and seen[:12] != seen[12:]


def test_they_give_the_same_bits_on_two_ranks_and_after_a_resume(run):
    common = "algorithm=per_fedavg partition.clients=6 pack_size=2 local.run_on=true local.steps=5"
    whole, part = run(common, "rounds=3"), run(common, "rounds=2", nprocs=2)
    assert run("resume=true rounds=3", folder=part.path).outcome == whole.outcome


def test_the_pooled_personal_score_weighs_clients_by_their_test_samples(run):
    result = run("algorithm=fedper partition=quantity partition.min_size=30 partition.clients=4 rounds=2")
    clients = pandas.read_csv(result.path / "clients.csv")
    expected = np.average(clients["personal/accuracy"], weights=clients["test/samples"])
    assert result.summary["personal/pooled_accuracy"] == pytest.approx(expected)
    assert abs(expected - result.summary["personal/accuracy"]) > 1e-3


def test_a_resplit_scores_no_sample_that_the_first_weights_were_trained_on(run, made_up_downloads):
    common = "data=mnist model=linear partition.clients=4 rounds=1"
    official, resplit = run(common), run(common, "data.resplit=0.25")
    with pytest.raises(ConfigError, match="no record of the samples"):
        run(common, f"data.resplit=0.25 init_weights={official.path}/model.safetensors")
    with pytest.raises(ConfigError, match="whose clients share samples"):
        run(common, "data.resplit=0.25 partition=dominant")
    later = run(common, f"data.resplit=0.25 seed=1 init_weights={resplit.path}/model.safetensors")
    assert pandas.read_csv(later.path / "clients.csv")["test/samples"].sum() < 175 / 2


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("privacy=dp_sgd attack=label_flip attack.outsiders=true", "epsilon would not hold"),
        ("forget=retrain forget.clients=[1] attack=scale attack.outsiders=true", "would go on training on them"),
        ("forget=retrain forget.clients=[1] data.server_fraction=0.2", "would go on training on them"),
        ("privacy=dp_sgd local.steps=2 local.run_on=true", "false under dp_sgd"),
    ],
)
def test_what_would_break_a_promise_is_refused_at_the_start(npz, overrides, said):
    with pytest.raises(ConfigError, match=said):
        prepare(config_of(f"{npz(**clients_of([9] * 4))} {overrides}"))


@pytest.mark.parametrize(("share", "epochs"), [(0.05, 1), (0.21, 3), (0.3, 3), (0.5, 5), (0.91, 10), (1, 10)])
def test_a_shortened_fit_has_its_share_of_the_epochs_rounded_up(share, epochs):
    planner = Planner(three_clients()[0], config_of("local.epochs=10 local.batch_size=9999").local, False)
    assert (
        planner.step_counts(planner.shortened(Cohort.without_stragglers(np.arange(3)), share))[0].tolist()
        == [epochs] * 3
    )


def test_weights_from_scaling_by_client_are_refused_for_data_that_is_scaled_otherwise(run, npz):
    data = npz(**sites())
    weights = f"init_weights={run(data, 'data.normalize=by_client rounds=1').path}/model.safetensors"
    with pytest.raises(ConfigError, match=r"by_client\. Say so here too"):
        run(data, weights, "rounds=1")
    assert run(data, weights, "data.normalize=by_client rounds=1").summary["status"] == "finished"
