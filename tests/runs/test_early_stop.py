"""Under early stopping, all that describes a run describes its saved model."""

import json
import shutil

import pytest
from conftest import clients_of, custom

from simulator.cli.main import main
from simulator.errors import ConfigError

STOPPING = (
    "data.test_fraction=0.2 data.val_fraction=0.3 local.lr=0.3 early_stop.patience=3 checkpoint.every=1 rounds=99"
)


@pytest.fixture
def data(npz):
    return npz(**clients_of([20] * 3)), STOPPING


def scores_of(result, capsys):
    capsys.readouterr()
    assert main(["eval", str(result.path)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper"])
def test_eval_and_the_summary_have_the_best_rounds_scores(run, data, capsys, algorithm):
    result = run(*data, f"algorithm={algorithm} early_stop.metric=val/loss")
    best, last = min(result.metrics, key=lambda row: row["val/loss"]), result.metrics[-1]
    scores = scores_of(result, capsys)
    assert scores.items() <= best.items() and "personal/accuracy" in scores
    assert result.summary["test/loss"] == scores["test/loss"] != last["test/loss"]
    assert (result.summary["round"], result.summary["bytes/up"]) == (best["round"] + 3, last["bytes/up"])
    # Earlier releases did not keep that checkpoint.
    shutil.rmtree(result.path / f"checkpoints/round-{best['round']:06d}")
    assert scores_of(result, capsys) == {key: value for key, value in scores.items() if "personal" not in key}


def test_it_does_not_go_on_with_other_scored_rounds(run, data):
    result = run(*data, "early_stop.metric=val/loss rounds=2")
    with pytest.raises(ConfigError, match=r"eval\.every was 1, now 2"):
        run("resume=true rounds=9 eval.every=2", folder=result.path)
    assert run("resume=true rounds=3 eval.metrics=[dissimilarity]", folder=result.path).summary["round"] == 3


@pytest.mark.parametrize(("typed", "meant"), [("val/los", "val/loss"), ("train/client", "train/clients")])
def test_a_metric_that_the_run_lacks_is_refused_before_anything_is_written(run, data, tmp_path, typed, meant):
    with pytest.raises(ConfigError, match=f"no such metric. Did you mean {meant}"):
        run(*data, f"early_stop.metric={typed}", nprocs=2, folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_trying_a_metric_changes_no_bit(run, data):
    common = *data, "algorithm=scaffold rounds=2"
    assert run(*common, "early_stop.metric=train/clients").outcome[1] == run(*common).outcome[1]


class Tracker:
    """It takes numbers only, as MLflow does."""

    def on_round(self, metrics):
        assert "train/clients" in metrics and all(isinstance(value, int | float) for value in metrics.values())

    def on_end(self, summary):
        assert None not in summary.values()


def test_callbacks_get_no_loss_for_a_round_in_which_nobody_trains(run, npz):
    common = npz(**clients_of([2] + [1] * 30)), custom("Normed"), "clients_per_round=3 rounds=1"
    assert run(*common, f"callbacks.log._target_={__name__}.Tracker").metrics[0]["train/loss"] is None


@pytest.mark.parametrize(("metric", "target", "sign"), [("test/accuracy", 0.6, 1), ("train/loss", 1.5, -1)])
def test_a_target_ends_the_run_at_the_first_round_that_reaches_it(run, metric, target, sign):
    common = "partition.clients=4 local.lr=0.1"
    stopped = run(common, f"early_stop.metric={metric} early_stop.target={target}")
    reached = [sign * (row[metric] - target) >= 0 for row in stopped.metrics]
    assert reached == [False] * (len(reached) - 1) + [True] and len(reached) > 1
    assert (stopped.summary["status"], "best" in stopped.summary) == ("stopped_early", False)
    assert (outcome := stopped.outcome) == run(common, f"rounds={len(reached)}").outcome
    assert run("resume=true rounds=200", folder=stopped.path).outcome == outcome


def test_a_target_that_is_missed_chooses_no_round_by_the_test_data(run):
    common = "partition.clients=4 local.lr=2 rounds=6"
    assert run(common, "early_stop.metric=test/accuracy early_stop.target=1").outcome == run(common).outcome


def test_a_target_that_is_reached_between_evaluations_saves_that_rounds_model(run):
    common = "partition.clients=4 local.lr=0.1 eval.every=2"
    stopped = run(common, "early_stop.metric=train/clients early_stop.mode=max early_stop.target=9 rounds=3")
    loss = stopped.metrics[-1]["train/loss"]
    early = run(common, f"early_stop.metric=train/loss early_stop.target={loss}")
    assert (early.model_bytes, early.summary["test/loss"]) == (stopped.model_bytes, stopped.summary["test/loss"])
