"""Data that changes, labels that are wrong or missing, and domains that are held out."""

import itertools

import numpy as np
import pytest
import torch
from cases import UNDER_DDP
from conftest import SLOPE, after, clients_of, config_of, position, rounds_of, slopes, some

import simulator
from simulator.cli.main import main
from simulator.config.config import GROUPS
from simulator.errors import ConfigError
from simulator.evaluation.continual import continual_scores
from simulator.job.prepare import prepare


def held(overrides, rounds):
    """After each round, each client's rows."""
    steps = itertools.islice(rounds_of(overrides), 1, rounds + 1)
    return [[own.tolist() for own in np.split(fed.data.rows, fed.data.offsets[1:-1])] for fed, _, _ in steps]


def test_the_scores_of_continual_learning_by_hand():
    rows = [[0.9, None, None], [0.6, 0.8, 0.1], [0.5, 0.7, 0.9]]
    expected = {"stream/final_accuracy": 0.7, "stream/forgetting": 0.25, "stream/backward_transfer": -0.25}
    assert continual_scores(rows, "accuracy", 1) == pytest.approx(expected)
    expected = {"stream/final_rmse": 3, "stream/forgetting": 2, "stream/backward_transfer": -1.5}
    assert continual_scores([[2, 9, 9], [1, 3, 9], [4, 4, 1]], "rmse", -1) == pytest.approx(expected)


def test_sampling_weights_and_the_clock_follow_the_rows_that_exist(npz):
    x = np.array([[1, 0], [1, 0], [8, 8], [0, 3], [9, 9]], np.float32)
    overrides = f"{npz(x=x, y=[0, 0, 1, 0, 1], client=[0, 0, 0, 1, 2])} {SLOPE} stream=classes stream.stages=2 rounds=4"
    assert held(overrides, 4) == [[[0, 1], [3], []]] * 2 + [[[2], [], [4]]] * 2
    fed, state = after(1, f"{overrides} clients_per_round=2 system.speed=1 system.bandwidth=1e12")
    assert position(state) == pytest.approx([-2 * 2 / 3, -3 / 3])
    assert (fed.metrics["train/clients"], fed.metrics["clock/seconds"]) == (2, pytest.approx(2))
    draws = itertools.islice(rounds_of(f"{overrides} clients_per_round=1 rounds=20"), 1, 21)
    assert {fed.metrics["train/clients"] for fed, _, _ in draws} == {1}


def test_each_stage_is_scored_on_its_own_classes_and_drawn(run):
    result = run("+experiment=continual rounds=10 eval.every=0")
    rows = [row for row in result.metrics if "stage1/accuracy" in row]
    assert [row["round"] for row in rows] == [2, 4, 6, 8, 10]
    data, module = (job := prepare(config_of("+experiment=continual device=cpu"))).data, job.module()
    module.load_state_dict(result.weights)
    test = data.held_out["test"]
    x = (
        torch.from_numpy(test.x).float()
        if data.scaling is None
        else torch.from_numpy((test.x - data.scaling[0]) / data.scaling[1])
    )
    right = module(x.float()).argmax(1).numpy() == test.y
    by_stage = [right[test.y // 2 == stage].mean() for stage in range(5)]
    assert [rows[-1][f"stage{stage + 1}/accuracy"] for stage in range(5)] == pytest.approx(by_stage)
    assert result.summary["test/accuracy"] == pytest.approx(right.mean())
    assert result.summary["stream/final_accuracy"] == pytest.approx(np.mean(by_stage))
    assert result.summary["stream/forgetting"] > 0.5
    assert "after stage" in (result.path / "report.html").read_text()


def test_rows_arrive_in_the_order_of_a_column_and_leave_the_window(tmp_path):
    days = [4, 1, 3, 2, 9, 7, 7, 8]
    rows = "".join(f"{'ab'[k // 4]},{day}.1.2024,{np.sin(k)},{k % 2}\n" for k, day in enumerate(days))
    (path := tmp_path / "rows.csv").write_text(f"site,day,x,y\n{rows}")
    table = f"data=csv data.path={path} data.label=y data.client=site data.test_fraction=0"
    table += " stream=time stream.stages=4 rounds=4"
    assert held(f"{table} stream.column=day", 2) == [[[1], [5, 6]], [[1, 3], [5, 6]]]
    assert held(f"{table} stream.column=day stream.window=2", 4)[2:] == [[[2, 3], [7]], [[0, 2], [4, 7]]]
    assert held(f"{table} data.ignore=day stream.window=1", 2) == [[[0], [4]], [[1], [5]]]


@pytest.mark.parametrize("engine", ["serial", "stacked"])
def test_swapped_labels_train_and_score_as_a_file_with_those_labels_does(run, npz, engine):
    train, test = clients_of([9, 8]), clients_of([6, 7], seed=1)
    files = [
        npz(**train | {"y": order[train["y"]]}, x_test=test["x"], y_test=order[test["y"]], client_test=test["client"])
        for order in (np.arange(3), np.array([2, 1, 0]))
    ]
    common = f"engine={engine} local.shuffle=false local.batch_size=4"
    found = run(files[0], common, "stream=labels stream.rounds=[2] stream.fraction=1 stream.pairs=[[0,2]] rounds=2")
    first = run(files[0], common, "rounds=1")
    expected = run(files[1], common, f"rounds=1 init_weights={first.path}/model.safetensors")
    assert (found.model_bytes, found.summary["test/loss"]) == (expected.model_bytes, expected.summary["test/loss"])
    assert found.metrics[0]["stage1/accuracy"] == first.summary["test/accuracy"]
    assert found.summary["stage2/accuracy"] == expected.summary["test/accuracy"]


class Evens(simulator.Stream):
    def __init__(self, starts=(1, 3)):
        self.rounds = starts

    def starts(self, rounds):
        return self.rounds

    def exists(self, stage, samples):
        return samples.client % 2 == stage


def test_a_stream_of_the_users(npz, tmp_path):
    overrides = f"{npz(**clients_of([3, 2, 4]))} rounds=4 device=cpu"
    result = simulator.run(f"{overrides} run_dir={tmp_path}/run", stream=Evens())
    assert [row["train/clients"] for row in result.metrics] == [2, 2, 1, 1]
    with pytest.raises(ConfigError, match="starts must return ascending rounds that begin with 1"):
        simulator.run(f"{overrides} run_dir={tmp_path}/bad", stream=Evens([2, 3]))


@pytest.mark.parametrize(
    "more",
    [
        "stream=classes stream.stages=3 algorithm=replay algorithm.memory=5",
        "stream=time stream.stages=2 stream.window=1 algorithm=fedper partition.label_noise=0.2",
        "stream=labels stream.rounds=[2,5] algorithm=ditto attack=label_flip eval.metrics=[f1]",
    ],
)
def test_a_stream_gives_the_same_bits_on_two_ranks_and_after_a_resume(run, few_digits, more):
    common = few_digits, more, "schedule.rounds=6 pack_size=2"
    part = run(*common, "rounds=4", nprocs=2)
    assert run("resume=true rounds=6", folder=part.path, nprocs=2).outcome == run(*common, "rounds=6").outcome


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in GROUPS["algorithm"] if name not in ("feddct", "custom")])
def test_every_algorithm_follows_a_stream_in_which_clients_come_and_go(run, few_digits, name):
    result = run(
        few_digits, some(name), "stream=classes stream.stages=3 partition.alpha=0.1 partition.min_size=8 rounds=6"
    )
    assert result.summary["status"] == "finished"
    assert name in UNDER_DDP or result.metrics[-1]["train/clients"]


def test_replay_trains_on_a_few_earlier_rows_and_the_clock_counts_them(npz):
    x = [[1, 0]] * 4 + [[0, 1]] * 3
    overrides = f"{slopes(npz, x, [0] * 7)} {SLOPE} stream=time stream.window=1 stream.stages=2 rounds=2"
    fed, state = after(2, f"{overrides} algorithm=replay algorithm.memory=2 system.speed=1 system.bandwidth=1e12")
    assert (position(state), fed.now) == ([-4 - 2, -3], pytest.approx(4 + 5))


class Chooses(simulator.FedAvg):
    def __init__(self, **how):
        object.__setattr__(self, "how", how)

    def update(self, pack, model):
        return pack.update(model, **self.how)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"rows": [[2]]}, "row 2, which is not client 0's"),
        ({"rows": [[True, False]]}, "takes row numbers, not bool"),
        ({"rows": [[0], [1]]}, "an array for each of the pack's clients"),
        ({"labels": [[0, 7]]}, "a class's number for each"),
    ],
)
def test_a_fit_refuses_rows_and_labels_that_are_not_the_clients(npz, tmp_path, how, message):
    overrides = f"{slopes(npz, [[1, 0]] * 3, [0, 0, 1])} {SLOPE} pack_size=1 rounds=1 run_dir={tmp_path}/run device=cpu"
    with pytest.raises(ConfigError, match=message):
        simulator.run(overrides, algorithm=Chooses(**how))


@pytest.mark.parametrize("more", ["engine=serial", "engine=stacked", "data.augment=mixup"])
def test_pseudo_labels_train_as_a_file_with_the_models_guesses_does(run, npz, more):
    arrays, common = clients_of([12, 9]), f"rounds=1 local.batch_size=4 {more}"
    module = prepare(config_of(f"{npz(**arrays)} device=cpu")).module()
    guesses, is_hidden = module(torch.tensor(arrays["x"])).argmax(1).numpy(), np.arange(21) % 2 == 1
    hidden, guessed = (npz(**arrays | {"y": np.where(is_hidden, own, arrays["y"])}) for own in (-100, guesses))
    found = run(hidden, common, "algorithm=pseudo_label algorithm.warmup=0 algorithm.threshold=0")
    torch.testing.assert_close(found.weights, run(guessed, common).weights)
    assert found.summary["train/pseudo_labels"] == 10
    torch.testing.assert_close(
        run(hidden, common, "algorithm=pseudo_label algorithm.warmup=0 algorithm.threshold=1").weights,
        run(hidden, common).weights,
    )


def data_with(overrides):
    return prepare(
        config_of(f"device=cpu partition.clients=4 data.val_fraction=0.1 data.server_fraction=0.1 {overrides}")
    ).data


@pytest.mark.parametrize("kind", ["symmetric", "pairs"])
def test_label_noise_has_each_clients_rate_and_stays_in_training(kind):
    clean, noisy = data_with(""), data_with(f"partition.label_noise=[0,0.5,1] partition.noise_kind={kind}")
    shifts = (noisy.y - clean.y)[clean.rows] % 10
    assert np.bincount(clean.owners, shifts > 0) / np.diff(clean.offsets) == pytest.approx([0, 0.5, 1, 0], abs=0.005)
    assert set(shifts) == ({0, 1} if kind == "pairs" else set(range(10)))
    assert (noisy.y != clean.y).sum() == (shifts > 0).sum()
    assert all((noisy.held_out[name].y == split.y).all() for name, split in clean.held_out.items())


@pytest.mark.parametrize(("by", "shares"), [("rows", [0.25] * 4), ("clients", [0, 0, 0, 1])])
def test_a_share_of_rows_or_clients_loses_its_labels(by, shares):
    settings = f"partition.unlabelled=0.25 partition.unlabelled_by={by}"
    semi, plain = data_with(f"{settings} algorithm=pseudo_label"), data_with(settings)
    assert sorted(np.bincount(semi.owners, semi.y[semi.rows] < 0) / np.diff(semi.offsets)) == pytest.approx(
        shares, abs=0.005
    )
    assert plain.rows.tolist() == semi.rows[semi.y[semi.rows] >= 0].tolist()


@pytest.mark.parametrize("has_test", [False, True])
def test_a_held_out_domain_is_scored_whole(run, npz, has_test):
    test = {f"{name}_test": own for name, own in clients_of([3, 4, 5], seed=1).items()} if has_test else {}
    result = run(npz(**clients_of([20, 30, 40]), **test), "data.test_fraction=0.2 partition.held_out=1 rounds=1")
    header, _, own, _ = (line.split(",") for line in (result.path / "clients.csv").read_text().splitlines())
    own = dict(zip(header, own, strict=True))
    assert (own["train/samples"], own["test/samples"]) == ("0", str(30 + 4 * has_test))
    assert result.summary["unseen/accuracy"] == pytest.approx(float(own["test/accuracy"]))


def test_a_table_of_held_out_domains_has_their_names_and_an_average(run, npz, tmp_path, capsys):
    arrays = clients_of([20, 30])
    data = npz(**arrays | {"client": np.array(["art", "photo"])[arrays["client"]]})
    scores = [
        run(data, f"data.test_fraction=0.2 partition.held_out={name} rounds=1 seed={seed}").summary["unseen/accuracy"]
        for seed in (0, 1)
        for name in ("art", "photo")
    ]
    assert not main(["report", str(tmp_path), "--metric=unseen/accuracy", "--decimals=3"])
    lines, by_seed = capsys.readouterr().out.splitlines(), 100 * np.reshape(scores, (2, 2)).mean(1)
    assert any(line.replace("|", " ").split()[-3:] == ["art", "photo", "Average"] for line in lines)
    assert any(f"{by_seed.mean():.3f} ± {by_seed.std(ddof=1):.3f}" in line for line in lines)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stream=classes stream.stages=11", "at most the data's 10 classes"),
        ("stream=time rounds=3", "at most the 3 rounds"),
        ("stream=time stream.column=day", "has no columns"),
        ("stream=labels stream.rounds=[5] stream.pairs=[[1,12]]", "there is no class 12"),
        ("stream=labels stream.rounds=[5] stream.fraction=0", "large enough for one"),
        ("stream=classes privacy=dp_sgd", "a client's samples stay the same"),
        ("partition.held_out=3", "needs partition=natural"),
        ("data=synthetic partition.held_out=99", "there is no client 99"),
        ("partition.clients=2 partition.unlabelled=0.9 partition.unlabelled_by=clients", "some clients, and not all"),
    ],
)
def test_what_has_no_meaning_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        prepare(config_of(f"device=cpu {overrides}"))
