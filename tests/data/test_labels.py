"""Labels mean what their users mean: none, unknown flags, grey levels, quantities and the positive class."""

import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import config_of, data_of
from sklearn import metrics

import simulator
from simulator.errors import ConfigError
from simulator.job.data import read_source
from simulator.job.prepare import prepare
from simulator.notes import Notes
from simulator.tasks.pooled_scores import usual_positive

rng = np.random.default_rng(0)
X, CLASSES, CLIENT = rng.normal(size=(36, 4)).astype(np.float32), np.arange(36) % 3, np.arange(36) // 12
LACKS = (CLIENT == 2) | (np.arange(36) % 5 == 0)


@pytest.fixture
def train(tmp_path):
    numbers = itertools.count()

    def train(y, more="", rows=slice(None), **objects):
        data = {"x": X[rows], "y": y[rows], "client": CLIENT[rows], "x_test": -X[rows], "y_test": y[rows]}
        common = f"device=cpu model=linear rounds=1 local.batch_size=12 local.lr=1 run_dir={tmp_path}/{next(numbers)}"
        return simulator.run(f"{common} {more}", data=data, **objects)

    return train


@pytest.mark.parametrize(
    ("y", "more"),
    [
        (np.where(LACKS, -100, CLASSES), ""),
        (np.where(LACKS, -1, CLASSES), "data.unlabelled=-1 data.classes=[0,1,2]"),
        (np.where(LACKS, "maybe", np.array(["a", "m", "z"])[CLASSES]), "data.unlabelled=maybe"),
        (np.where(LACKS, -999, X[:, 0]), "data.unlabelled=-999"),
    ],
)
def test_samples_without_a_label_count_in_no_loss_and_no_score(train, y, more):
    found, expected = train(y, more), train(y, rows=~LACKS)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    assert found.summary["labels"] == expected.summary["labels"]
    assert found.summary["test/loss"] == pytest.approx(expected.summary["test/loss"])


class Watching(simulator.FedAvg):
    def update(self, pack, model):
        return pack.update(model, loss=self.loss)

    def loss(self, module, batch):
        """The bias of the last class gains the share of the samples whose label is -1."""
        return batch.loss(module(batch.x)) - (batch.y == -1) * module.head.bias[2]


@pytest.mark.parametrize("more", ["engine=stacked", "task.loss=torch.nn.CrossEntropyLoss"])
def test_the_users_algorithm_gets_them_as_they_are(train, more):
    y = np.where(LACKS, -1, CLASSES)
    model = train(y, "data.unlabelled=-1 rounds=0").model
    loss = F.cross_entropy(model(torch.from_numpy(X)), torch.from_numpy(y), ignore_index=-1, reduction="sum") / 36
    (loss - LACKS.mean() * model.head.bias[2]).backward()
    found = train(y, f"data.unlabelled=-1 {more}", algorithm=Watching()).model
    torch.testing.assert_close(found.state_dict(), {name: p - p.grad for name, p in model.named_parameters()})


def test_a_self_supervised_task_trains_on_them_and_votes_without_them(npz, run):
    pictures, y = rng.random((36, 1, 8, 8), np.float32), np.where(LACKS, -100, CLASSES)
    data = npz(x=pictures, y=y, x_test=1 - pictures, y_test=y), "partition.clients=2 algorithm=simclr task.width=4"
    assert len(prepare(config_of(" ".join(data))).data.rows) == 36
    summary = run(*data, "rounds=1 probe.epochs=1").summary
    for name in ("test/knn_accuracy", "test/probe_accuracy"):
        assert (right := summary[name] * (~LACKS).sum()) == pytest.approx(round(right))


@pytest.mark.parametrize(
    ("labels", "more", "classes"),
    [
        ([-1, 1], "", [-1, 1]),
        ([-2, -1, 0, 1], "", [-2, -1, 0, 1]),
        ([-1, 0, 1], "data.unlabelled=none", [-1, 0, 1]),
        ([-100, 0, 1], "data.unlabelled=none", [-100, 0, 1]),
        ([-100, -1, 0, 1], "data.unlabelled=-1", [0, 1]),
    ],
)
def test_negative_labels_that_are_classes(npz, labels, more, classes):
    assert prepare(config_of(f"{npz(x=X, y=np.resize(labels, 36), client=CLIENT)} {more}")).data.class_names == classes


FLAGS = np.where(rng.random((36, 3)) < 0.2, -1, X[:, :3] > 0)
QUANTITY = np.round(np.random.default_rng(0).normal(40, 8, 600))


@pytest.mark.parametrize(
    ("y", "more", "message"),
    [
        (CLASSES - 1, "", "say data.unlabelled=-1; if it is a class, data.unlabelled=none"),
        (FLAGS, "", "task=multi_label data.unlabelled=-1.*task=regression"),
        (FLAGS > 0, "task.loss=torch.nn.MSELoss", "say task=multi_label"),
        (QUANTITY, "", "say task=regression; for classes, task=classification"),
        (np.random.default_rng(0).poisson(6, 600), "", "say task=regression"),
        (np.append(QUANTITY, -1), "", "task=regression.*data.unlabelled=-1"),
    ],
)
def test_what_the_values_leave_open_is_asked(npz, y, more, message):
    with pytest.raises(ConfigError, match=message):
        data_of(*npz(x=rng.normal(size=(len(y), 2)), y=y).split(), *more.split(), "partition.clients=2")


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (QUANTITY - 45, "regression"),
        (np.arange(600) * 7, "regression"),
        (np.random.default_rng(0).integers(100, size=600), "classification"),
        (np.arange(600) % 7 * 10, "classification"),
    ],
)
def test_whole_numbers_that_speak_for_themselves(npz, y, task):
    config, _ = read_source(config_of(npz(x=np.ones((600, 2)), y=y)), notes := Notes())
    assert (config.task.name, [line for line in notes if line.startswith(("question", "warning"))]) == (task, [])


def test_unknown_flags_count_in_no_loss_and_no_score(train):
    model, known = train(FLAGS, "data.unlabelled=-1 rounds=0").model, FLAGS >= 0
    logits, wanted = model(torch.from_numpy(X))[known], torch.from_numpy(FLAGS[known]).float()
    (F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / FLAGS.size).backward()
    result = train(FLAGS, "data.unlabelled=-1")
    torch.testing.assert_close(result.model.state_dict(), {name: p - p.grad for name, p in model.named_parameters()})
    logits = result.model(torch.from_numpy(-X)).detach()
    columns = [(FLAGS[known[:, k], k], logits[known[:, k], k].numpy()) for k in range(3)]
    expected = {
        "test/accuracy": ((logits[known] > 0) == wanted).float().mean().item(),
        "test/loss": F.binary_cross_entropy_with_logits(logits[known], wanted).item(),
        "test/auroc": np.mean([metrics.roc_auc_score(y, own) for y, own in columns]),
        "test/f1": np.mean([metrics.f1_score(y, own > 0) for y, own in columns]),
    }
    assert {name: result.summary[name] for name in expected} == pytest.approx(expected)


def masks_of(npz, values):
    y = np.resize(np.array(values, np.uint8), (8, 4, 6))
    return f"{npz(x=rng.random((8, 1, 4, 6)), y=y)} partition.clients=2 model=unet model.depth=1 model.width=2"


@pytest.mark.parametrize(
    ("values", "more", "numbers", "ignored"),
    [
        ([255, 128, 0], "", [2, 1, 0], "none"),
        ([0, 255], "", [0, 1], "none"),
        ([0, 100, 200], "", [0, 1, 2], 255),
        ([0, 1, 3, 255], "", [0, 1, 3, 255], 255),
        ([0, 38, 255], "data.unlabelled=none", [0, 1, 2], "none"),
        ([0, 128, 255], "task=segmentation task.ignore_label=255", [0, 1, 255], 255),
    ],
)
def test_masks_of_grey_levels(npz, values, more, numbers, ignored):
    job = prepare(config_of(f"{masks_of(npz, values)} {more}"))
    assert (job.data.target.ravel()[: len(values)].tolist(), job.config.task.ignore_label) == (numbers, ignored)


@pytest.mark.parametrize("values", [[0, 38, 75, 255], [0, 1, 255, 255, 255, 255]])
def test_a_doubtful_255_is_asked_about(npz, values):
    with pytest.raises(ConfigError, match=r"say data\.unlabelled=255; if they are a class, data\.unlabelled=none"):
        prepare(config_of(masks_of(npz, values)))


def test_all_pixels_of_grey_masks_are_scored_also_after_a_resume(npz, tmp_path):
    x, y = rng.random((8, 1, 4, 6), np.float32), np.resize(np.array([255, 255, 128, 0], np.uint8), (8, 4, 6))
    data = npz(x=x, y=y, x_test=1 - x, y_test=y)
    common = f"device=cpu run_dir={tmp_path}/run {data} partition.clients=2 model=unet model.depth=1 data.augment=crop"
    simulator.run(f"{common} data.crop_padding=1 rounds=1")
    result = simulator.run(f"run_dir={tmp_path}/run resume=true rounds=2")
    assert result.summary["test/accuracy"] == pytest.approx((result.predict(1 - x) == y).mean())


@pytest.mark.parametrize(
    ("names", "positive"),
    [("0 1", 1), ("No Yes", 1), ("+ -", 0), ("fraud not_fraud", 0), ("1 2", None), ("F M", None), ("a b", None)],
)
def test_labels_that_say_which_is_positive(names, positive):
    assert usual_positive(names.split()) == positive


def test_f1_needs_the_positive_class(train):
    y = np.array(["readmitted", "recovered"])[(CLASSES > 0) * 1]
    with pytest.raises(ConfigError, match=r"Say data\.positive=readmitted or data\.positive=recovered"):
        train(y, "eval.metrics=[f1]")
    result = train(y, "eval.metrics=[f1] data.positive=readmitted")
    assert result.summary["test/f1"] == pytest.approx(metrics.f1_score(y, result.predict(-X), pos_label="readmitted"))
    assert "test/auroc" in train(y, "eval.metrics=[auroc]").summary


def test_predicting_an_unknown_word_is_never_right(tmp_path):
    row = {"target_tokens": [["a", "a", "rare", "odd"]], "count_tokens": [[1, 1, 1, 1]]}
    users = {"users": ["u"], "num_samples": [1], "user_data": {"u": {"x": [[["a"] * 4]], "y": [row]}}}
    (tmp_path / "all.json").write_text(json.dumps(users))
    job = prepare(
        config_of(f"data=leaf data.path={tmp_path}/all.json data.vocabulary=3 data.test_fraction=0 model=char_lstm")
    )
    y = torch.from_numpy(job.data.target)
    scores = job.config.task.scores(F.one_hot(y.long()).float(), y)
    assert (scores["right"].item(), scores["tokens"].item()) == (2, 4)
