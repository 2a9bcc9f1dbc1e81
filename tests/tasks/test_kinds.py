"""Binary, multi-label, segmentation and the user's own task: against a plain loop, and their scores by hand."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import NO_NOTES, config_of, data_of
from sklearn import metrics
from torch import nn

import simulator
from simulator.cli.main import main
from simulator.errors import ConfigError
from simulator.tasks.pooled_scores import pooled_scores

EXAMPLES = Path(__file__).parents[2] / "examples"
CLIENT = np.arange(4).repeat([5, 8, 11, 8])
LOCAL = "rounds=2 local.batch_size=4 local.shuffle=false local.lr=0.3 pack_size=2"
COX = f"task=custom task._target_=survival.Cox code_dir={EXAMPLES}"


def dense(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def segmenter(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, outputs, 1))


def squashed(outputs):
    return nn.Sequential(dense(outputs), nn.Sigmoid())


def net(name, outputs):
    return f"model=custom model._target_={__name__}.{name} +model.outputs={outputs}"


def samples(kind, count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype(np.float32)
    if kind == "segmentation":
        y = rng.integers(3, size=(count, 6, 5))
        x = (y + rng.normal(0, 0.2, y.shape))[:, None].astype(np.float32)
        y[rng.random(y.shape) < 0.2], y[1] = 255, 255
        return x, y
    survival = np.stack([rng.exponential(np.exp(-2 * x[:, 0])), rng.random(count) < 0.7], 1).astype(np.float32)
    return x, {"binary": (x[:, 0] > 0) * 1, "multi_label": (x[:, :3] > 0.3) * 1, "custom": survival}[kind]


def arrays(kind):
    (x, y), (x_test, y_test) = samples(kind, len(CLIENT)), samples(kind, 30, 1)
    return {"x": x, "y": y, "client": CLIENT, "x_test": x_test, "y_test": y_test, "client_test": np.arange(30) % 4}


def by_picture(output, y, smoothing=0.0):
    each = [
        F.cross_entropy(a[None], b[None], ignore_index=255, label_smoothing=smoothing)
        for a, b in zip(output, y, strict=True)
        if (b != 255).any()
    ]
    return sum(each) / len(y)


def partial_likelihood(output, y):
    risk = output[:, 0]
    return sum(y[k, 1] * (risk[y[:, 0] >= y[k, 0]].exp().sum().log() - risk[k]) for k in range(len(y))) / len(y)


def logistic(output, y, smoothing=0.0):
    return F.binary_cross_entropy_with_logits(output, y.view_as(output) * (1 - smoothing) + smoothing / 2)


KINDS = {
    "binary": (dense, 1, logistic),
    "multi_label": (dense, 3, logistic),
    "segmentation": (segmenter, 3, by_picture),
    "custom": (dense, 1, partial_likelihood),
}


@pytest.fixture
def case(npz):
    def case(kind):
        build, outputs, _ = KINDS[kind]
        return f"{npz(**arrays(kind))} {net(build.__name__, outputs)} {LOCAL} {COX * (kind == 'custom')}"

    return case


def plain_loop(kind, *settings):
    (build, outputs, loss), (x, y) = KINDS[kind], map(torch.from_numpy, samples(kind, len(CLIENT)))
    model = build(outputs)
    for _ in range(2):
        mean = dict.fromkeys(model.state_dict(), 0)
        for rows in (torch.from_numpy(np.flatnonzero(client == CLIENT)) for client in range(4)):
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), 0.3)
            for batch in rows.split(4):
                optimizer.zero_grad()
                loss(local(x[batch]), y[batch], *settings).backward()
                optimizer.step()
            mean = {name: mean[name] + w * len(rows) / len(y) for name, w in local.state_dict().items()}
        model.load_state_dict(mean)
    return model.state_dict()


def outputs_of(result, kind, outputs=None):
    model = KINDS[kind][0](outputs or KINDS[kind][1])
    model.load_state_dict(result.weights)
    return model(torch.from_numpy(arrays(kind)["x_test"])).detach(), arrays(kind)["y_test"]


def scores_of(result):
    return {key[5:]: value for key, value in result.summary.items() if key.startswith("test/")}


@pytest.mark.parametrize("engine", ["serial", "stacked"])
@pytest.mark.parametrize("kind", KINDS)
def test_both_engines_agree_with_a_plain_loop(run, case, kind, engine):
    result = run(case(kind), f"engine={engine}")
    assert (result.config["task"]["name"], "probabilities" in result.log) == (kind, False)
    torch.testing.assert_close(result.weights, plain_loop(kind), atol=2e-6, rtol=0)


@pytest.mark.parametrize("kind", ["binary", "multi_label", "segmentation"])
def test_labels_are_smoothed(run, case, kind):
    found = run(case(kind), "local.label_smoothing=0.2").weights
    torch.testing.assert_close(found, plain_loop(kind, 0.2), atol=2e-6, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_bits_are_the_same_on_two_ranks_and_after_a_resume(run, case, kind):
    common = case(kind), "algorithm=fedper schedule.rounds=2", "data.augment=[flip,mixup]" * (kind == "segmentation")
    part = run(*common, "rounds=1", nprocs=2)
    assert run(*common, nprocs=2).outcome == (whole := run(*common).outcome)
    resumed = run("resume=true rounds=2", folder=part.path).outcome
    assert (resumed[0], resumed[1][-1]) == (whole[0], whole[1][-1])


@pytest.mark.parametrize("engine", ["stacked", "lanes"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_step_is_captured(run, on_gpu, case, kind, engine):
    moves = "data.augment=[resized_crop,crop,flip,mixup] data.crop_padding=1" * (kind == "segmentation")
    common = case(kind), moves, "rounds=3"
    found = on_gpu(*common, f"engine={engine} capture=true")
    assert found.summary["replayed_steps"] > 0.25
    torch.testing.assert_close(found.weights, run(*common, "engine=serial").weights, atol=1e-5, rtol=0)


def test_one_logit_has_accuracy_and_auroc(run, case):
    result = run(case("binary"), "task.loss=torch.nn.BCEWithLogitsLoss eval.metrics=[f1]")
    torch.testing.assert_close(result.weights, plain_loop("binary"), atol=2e-6, rtol=0)
    logits, y = outputs_of(result, "binary")
    expected = {"accuracy": metrics.accuracy_score(y, logits > 0), "f1": metrics.f1_score(y, logits > 0)}
    expected |= {"auroc": metrics.roc_auc_score(y, logits), "loss": logistic(logits, torch.tensor(y)).item()}
    assert scores_of(result) == pytest.approx(expected)
    assert "the task is binary" in result.log


def test_a_built_in_model_gets_one_logit_and_classes_their_weights(run, npz):
    x, y = samples("binary", 8)
    common = npz(x=x, y=np.array(["no", "yes"])[y]), "partition.clients=1 task=binary model=linear"
    first, trained = run(*common, "rounds=0").weights, run(*common, "rounds=1 local.lr=1 task.class_weights=[1,3]")
    errors = (torch.from_numpy(x) @ first["head.weight"][0] + first["head.bias"]).sigmoid().numpy() - y
    step = first["head.bias"] - trained.weights["head.bias"]
    assert step.tolist() == pytest.approx([(errors * (1 + 2 * y)).mean()], abs=1e-6)


def test_columns_of_flags_have_f1_and_auroc(run, case):
    result = run(case("multi_label"), "eval.metrics=[auprc]")
    logits, y = outputs_of(result, "multi_label")
    assert scores_of(result) == pytest.approx(
        {
            "accuracy": ((logits > 0).numpy() == y).mean(),
            "loss": logistic(logits, torch.tensor(y)).item(),
            "f1": metrics.f1_score(y, logits > 0, average="macro"),
            "auroc": metrics.roc_auc_score(y, logits),
            "auprc": metrics.average_precision_score(y, logits),
        }
    )


def test_labels_without_a_positive_sample_are_left_out_and_ties_count_half():
    y, logits = np.array([[1, 0, 1], [0, 0, 1], [0, 0, 1]]), np.array([[1.0, 1, 1], [1, 1, -1], [0, 1, -1]])
    scores = pooled_scores(
        [], config_of("task=multi_label").task, SimpleNamespace(class_names=[], positive=None), NO_NOTES
    )
    assert {name: score(logits, y) for name, score in scores.items()} == pytest.approx({"f1": 7 / 12, "auroc": 0.75})
    assert [score(logits, 0 * y) for score in scores.values()] == [None, None]


def test_a_resumed_run_keeps_its_task(run, case):
    """The release took columns of flags for regression, and its config.yaml says so."""
    common = case("multi_label"), "task=regression schedule.rounds=2"
    resumed = run("resume=true rounds=2 task=auto", folder=run(*common, "rounds=1").path)
    assert resumed.outcome == run(*common).outcome
    own = run(case("multi_label"), "task.loss=torch.nn.BCEWithLogitsLoss")
    assert own.config["task"]["name"] == "multi_label"


@pytest.mark.parametrize("outputs", [3, 5])
def test_masks_have_dice_and_iou_over_the_pixels_that_count(run, case, outputs):
    result = run(case("segmentation"), f"model.outputs={outputs}")
    logits, masks = outputs_of(result, "segmentation", outputs)
    y, predicted = masks[masks != 255], logits.argmax(1).numpy()[masks != 255]
    dice = metrics.f1_score(y, predicted, average=None)
    assert scores_of(result) == pytest.approx(
        {
            "dice": dice.mean(),
            "foreground_dice": dice[1:].mean(),
            "iou": metrics.jaccard_score(y, predicted, average="macro"),
            "accuracy": (y == predicted).mean(),
            "loss": F.cross_entropy(logits, torch.from_numpy(masks), ignore_index=255).item(),
        }
    )
    assert "personal/dice" in result.log


def test_masks_of_two_classes_may_have_one_logit_a_channel_axis_and_another_ignored_label(run, npz):
    x, y = samples("segmentation", 12)
    y = np.where(y == 255, -1, y > 1)[:, None]
    data = npz(x=-x, y=y, x_test=x, y_test=y)
    result = run(data, net("segmenter", 1), "partition.clients=2 rounds=0 task=segmentation task.ignore_label=-1")
    logits = segmenter(1)(torch.from_numpy(x))
    assert result.summary["test/loss"] == pytest.approx(logistic(logits[y >= 0], torch.tensor(y[y >= 0])).item())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("steps", ["flip", "crop", "resized_crop", "resized_crop,crop,flip"])
def test_flips_and_crops_move_the_mask(npz, steps, channels_last):
    """Each pixel is as bright as its class, in blocks whose edges alone are blurred by resizing."""
    y = np.random.default_rng(0).integers(1, 3, (40, 3, 2)).repeat(8, 1).repeat(10, 2)
    x = np.expand_dims(y, 3 if channels_last else 1).astype(np.float32)
    data = data_of(*npz(x=x, y=y).split(), "partition.clients=2", f"data.augment=[{steps}]")[0]
    augmentation = config_of("task=segmentation").task.fitted_data(data).augmentation
    draws = torch.from_numpy(augmentation.draw(np.arange(40, dtype=np.uint64), 24, 20))
    images, masks = augmentation.apply(torch.from_numpy(x), torch.from_numpy(data.target), draws)
    images = images.view(masks.shape)
    assert (masks.numpy() != y).mean() > 0.1
    assert torch.equal(masks == 255, images == 0)
    unmixed = ((images - images.round()).abs() < 1e-5) & (images > 0)
    assert unmixed.float().mean() > 0.6
    assert (masks[unmixed] == images[unmixed].round()).all()


@pytest.mark.slow
def test_the_preset_learns_its_shapes(run):
    result = run("+experiment=segmentation eval.every=0")
    assert (result.summary["test/dice"] > 0.8, result.summary["engine"], "warning" in result.log) == (
        True,
        "stacked",
        False,
    )


def test_the_unet_takes_odd_sizes_and_is_captured(run, on_gpu, npz):
    common = (
        npz(**arrays("segmentation")),
        LOCAL,
        "local.lr=0.01 model=unet model.width=2 model.depth=1 model.norm=group model.groups=1",
    )
    found = on_gpu(*common, "engine=stacked capture=true")
    assert found.summary["replayed_steps"] > 0.25
    torch.testing.assert_close(found.weights, run(*common, "engine=serial").weights, atol=1e-5, rtol=0)


def test_the_survival_example_learns_and_shows_its_own_metric(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "survival.py"))
    overrides = f"device=cpu partition=natural rounds=5 local.lr=0.3 data.normalize=true run_dir={tmp_path}/run"
    result = simulator.run(overrides, data=example["patients"](), task=example["Cox"]())
    assert {key for key in result.summary if key.startswith(("test/", "personal/"))} == {
        "test/loss",
        "test/concordance",
        *(f"personal/{name}" for name in ("concordance", "loss", "loss_std", "loss_worst10")),
    }
    assert result.summary["test/concordance"] > 0.8
    assert "round 5/5  train/loss" in (out := capsys.readouterr().out)
    assert out.count("test/concordance") == 6
    assert "Learning curves: concordance" in (result.run_dir / "report.html").read_text()
    assert main(["report", str(result.run_dir), "--out", str(tmp_path / "report")]) == 0
    assert "test/concordance" in capsys.readouterr().out


def cox_loss(output, y):
    at_risk = torch.where(y[:, 0] >= y[:, :1], output[:, 0], -torch.inf)
    return (y[:, 1] * (at_risk.logsumexp(1) - output[:, 0])).mean()


def events(outputs, y):
    return y[:, 1].sum()


@pytest.mark.parametrize("outputs", [1, 2])
def test_with_ones_own_loss_and_metrics_no_shape_is_asked_and_only_those_are_shown(run, npz, outputs):
    own = f"task.loss={__name__}.cox_loss eval.metrics=[{__name__}.events] data.normalize=true"
    result = run(npz(**arrays("custom")), net("dense", outputs), LOCAL, own)
    assert (result.config["task"]["name"], set(scores_of(result))) == ("custom", {"loss", "events"})
    assert result.summary["test/events"] == arrays("custom")["y_test"][:, 1].sum()
    assert run("resume=true rounds=3", folder=result.path).summary["round"] == 3


def test_a_regression_with_ones_own_loss_and_metrics_stays_one(run, npz):
    own = f"task.loss=torch.nn.L1Loss eval.metrics=[{__name__}.events]"
    assert {"rmse", "events"} <= scores_of(run(npz(**arrays("custom")), LOCAL, own)).keys()


def test_a_loss_that_mixes_samples_is_not_padded_though_the_trial_sees_no_event(run, npz):
    found = arrays("custom")
    found["y"][:, 1] = 0
    result = run(npz(**found), LOCAL, COX, "engine=stacked")
    assert "only batches of equal size are stacked" in result.log


class Recording(simulator.Task):
    def __init__(self, scores=None):
        self.scores, self.seen = scores, []

    def loss(self, output, y):
        self.seen.append(y)
        return output.square().mean()

    def metrics(self, outputs, y):
        return {"total": y.sum()} if self.scores is None else self.scores


@pytest.mark.parametrize(
    "y", [np.arange(12) % 2 * 4 + 3, np.arange(12) / 4, np.arange(24).reshape(12, 2) + 2**40, np.ones((12, 2, 3)) / 2]
)
def test_ones_own_task_gets_the_targets_as_they_are(tmp_path, y):
    x, task = samples("binary", 12)[0], Recording()
    overrides = f"device=cpu partition.clients=1 rounds=1 local.shuffle=false data.normalize=true run_dir={tmp_path}/a"
    result = simulator.run(overrides, data={"x": x, "y": y, "x_test": -x, "y_test": y}, task=task)
    expected = torch.tensor(y, dtype=torch.float32 if y.dtype.kind == "f" else torch.int64)
    torch.testing.assert_close(task.seen[-2], expected, atol=0, rtol=0)
    assert result.summary["test/total"] == y.sum()


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("binary", f"{net('dense', 1)} task=classification", "or task=binary for one logit"),
        ("binary", f"{net('dense', 2)} task=binary", "use task=classification"),
        ("binary", "task=multi_label", "needs two or more columns of 0 and 1"),
        ("binary", "task=segmentation", "needs a whole number for each pixel"),
        ("binary", "model=unet", "is for segmentation"),
        ("multi_label", "task=classification", "Use task=multi_label or task=custom"),
        ("multi_label", net("dense", 2), "a logit for each label"),
        ("multi_label", "attack=label_flip", "trains on no classes"),
        ("segmentation", "", "try model=unet"),
        ("segmentation", "model=unet model.depth=3", "at most 2 for pictures of this size"),
        ("segmentation", net("segmenter", 2), "a logit for each class and pixel"),
        ("segmentation", "model=unet eval.metrics=[auroc]", "doesn't apply to task=segmentation"),
        ("segmentation", f"{COX} data.augment=flip", "leave the targets"),
        ("custom", f"{net('dense', 1)} task.loss={__name__}.cox_loss", "use task=custom"),
        ("custom", "task=custom", "needs task._target_, or task.loss"),
        ("custom", "task=custom task._target_=torch.nn.L1Loss", "not a simulator.Task"),
        ("custom", f"{COX} task.loss=torch.nn.L1Loss", "null with a Task that has its own loss"),
        ("binary", COX, "task._target_=survival.Cox: fails on a batch"),
        ("custom", f"task=custom task._target_={__name__}.Recording +task.scores=3", "a dictionary of numbers"),
        ("custom", f"task=custom task._target_={__name__}.Recording +task.scores={{loss:1}}", "is called 'loss'"),
    ],
)
def test_what_doesnt_fit_is_refused_with_the_choices(run, npz, kind, overrides, message):
    with pytest.raises(ConfigError, match=message):
        run(npz(**arrays(kind)), "rounds=1", overrides)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y / 2, "Say task=segmentation if they are, or else task=regression or task=custom"),
        (lambda y: y[:, :3], "not plainly a class for each pixel"),
        (lambda y: np.where(y == 255, -1, y), "task.ignore_label=-1"),
        (lambda y: 0 * y, "hold no class but 0"),
    ],
)
def test_doubtful_masks_are_refused(npz, change, message):
    x, y = samples("segmentation", 8)
    with pytest.raises(ConfigError, match=message):
        data_of(*npz(x=x, y=change(y)).split())


def test_probabilities_score_as_their_logit_also_with_ones_own_loss(run, case):
    found = run(case("binary"), "model._target_=test_kinds.squashed task.loss=torch.nn.BCELoss")
    assert scores_of(found) == pytest.approx(scores_of(run(case("binary"))), rel=1e-5)
