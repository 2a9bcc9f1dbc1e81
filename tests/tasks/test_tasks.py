"""Regression, next-token prediction, class weights, pooled scores, and the user's own loss and metrics."""

import math

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of, config_of, custom
from sklearn import metrics

from simulator.errors import ConfigError
from simulator.job.prepare import prepare

ONE_STEP = "rounds=1 local.batch_size=99 local.lr=0.1"


def squared_scores(output, y):
    return output.square().sum(1) + 0 * y


def mean_of_batch(output, y):
    return F.cross_entropy(output, y)


def last_output(outputs, y):
    return outputs[-1].sum() + y[-1].sum()


def with_test(arrays):
    """The same samples but for their last bit, since copies are not scored."""
    return arrays | {f"{key}_test": array for key, array in arrays.items()} | {"x_test": np.nextafter(arrays["x"], 9)}


def stepped(overrides, loss):
    module = prepare(config_of(overrides)).module()
    loss(module).backward()
    return {name: p - 0.1 * p.grad for name, p in module.named_parameters()}


@pytest.mark.parametrize("engine", ["serial", "stacked"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_regression_trains_on_standardised_targets_and_scores_in_the_users_units(run, npz, engine, outputs):
    arrays = clients_of([9, 14])
    arrays["y"] = y = 1000 + 50 * arrays["x"][:, :outputs].astype(float)
    common = f"{npz(**with_test(arrays))} model=linear data.normalize=true {ONE_STEP} engine={engine}"
    x, target = (torch.tensor((a - a.mean(0)) / a.std(0), dtype=torch.float32) for a in (arrays["x"], y))
    result = run(common, "eval.metrics=[test_tasks.last_output]")
    torch.testing.assert_close(result.weights, stepped(common, lambda module: F.mse_loss(module(x), target)))
    predicted = F.linear(x, result.weights["head.weight"], result.weights["head.bias"]).numpy() * y.std(0) + y.mean(0)
    expected = (
        metrics.mean_squared_error(y, predicted) ** 0.5,
        metrics.mean_absolute_error(y, predicted),
        last_output(predicted, y),
    )
    assert [result.summary[f"test/{name}"] for name in ("rmse", "mae", "last_output")] == pytest.approx(
        expected, rel=1e-4
    )
    assert (result.config["task"]["name"], result.summary["labels"]) == ("regression", [])
    assert result.summary["personal/rmse_worst10"] > result.summary["personal/rmse"]


def test_whole_numbers_are_classes_unless_nearly_all_differ(npz):
    def task(y, more=""):
        return prepare(config_of(f"{npz(x=np.ones((200, 2)), y=y)} partition.clients=2 {more}")).config.task.name

    many = np.arange(200) * 7
    assert [task(many % 5.0), task(many), task(many / 1000)] == ["classification", "regression", "regression"]
    assert [task(many, "task=classification"), task(many % 5, "task=regression")] == ["classification", "regression"]


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts").mkdir()
    for number, repeats in enumerate([9, 13, 6]):
        (tmp_path / f"texts/{number}.txt").write_text("the cat sat. " * repeats)
    return f"data=text data.path={tmp_path / 'texts'} data.length=7 local.batch_size=5"


@pytest.mark.parametrize("model", ["char_lstm model.width=16", "transformer model.width=8 model.heads=2"])
def test_language_models_are_causal_stack_and_beat_the_unigram_model(run, texts, model):
    common = f"{texts} model={model}"
    module = prepare(config_of(common)).module().eval()
    x = torch.arange(7).repeat(2, 1)
    x[1, 4:] = 0
    torch.testing.assert_close(*module(x)[:, :4])
    stacked, serial = (run(common, f"rounds=1 engine={engine}") for engine in ("stacked pack_size=3", "serial"))
    torch.testing.assert_close(stacked.weights, serial.weights, atol=1e-5, rtol=0)
    shares = np.unique(list("the cat sat. "), return_counts=True)[1] / 13
    trained = run(common, "rounds=8 local.optimizer=adam local.lr=0.03 eval.every=0 engine=serial").summary
    assert trained["test/loss"] < -0.5 * (shares * np.log(shares)).sum()


def test_next_token_scores_weigh_tokens_alike_and_skip_padding():
    task = config_of("task=next_token").task
    output = torch.tensor([[[0.0, math.log(3)]] * 3] * 2)
    scores = task.scores(output, torch.tensor([[1, 1, 1], [0, -100, -100]]))
    found = task.summary({name: values.float().mean().numpy() for name, values in scores.items()})
    loss = (3 * math.log(4 / 3) + math.log(4)) / 4
    assert found == pytest.approx({"accuracy": 0.75, "loss": loss, "perplexity": math.exp(loss)})


@pytest.mark.parametrize("engine", ["serial", "stacked", "stacked model=custom model._target_=nets.Normed"])
@pytest.mark.parametrize(("given", "weights"), [("balanced", [10 / 21, 10 / 6, 10 / 3]), ("[1,0,4]", [1.0, 0, 4])])
def test_class_weights_scale_each_samples_loss(run, npz, engine, given, weights):
    arrays = clients_of([10]) | {"y": np.array([0] * 7 + [1] * 2 + [2])}
    x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    common = f"{npz(**arrays)} {ONE_STEP} task.class_weights={given} engine={engine}"
    expected = stepped(common, lambda m: F.cross_entropy(m.train()(x), y, torch.tensor(weights), reduction="sum") / 10)
    torch.testing.assert_close({name: w for name, w in run(common).weights.items() if name in expected}, expected)


@pytest.mark.parametrize("loss", [squared_scores, mean_of_batch, torch.nn.MultiMarginLoss], ids=lambda f: f.__name__)
def test_a_users_loss_for_each_sample_or_for_the_batch(run, npz, loss):
    arrays, function = clients_of([5, 9, 2]), loss() if isinstance(loss, type) else loss
    common = f"{npz(**arrays)} {ONE_STEP} task.loss={loss.__module__}.{loss.__name__} pack_size=3"
    expected = stepped(
        common, lambda m: function(m(torch.from_numpy(arrays["x"])), torch.from_numpy(arrays["y"])).mean()
    )
    torch.testing.assert_close(run(common, nprocs=2).weights, expected)


def test_the_positive_class_may_come_on_a_resume_with_the_first_score_that_needs_it(run, npz):
    data, asked = npz(**with_test(clients_of([30, 50], classes=2))), "eval.metrics=[f1] data.positive=0"
    resumed = run("resume=true rounds=2", asked, folder=run(data, "rounds=1").path)
    assert resumed.summary["test/f1"] == run(data, "rounds=2", asked).summary["test/f1"]
    with pytest.raises(ConfigError, match=r"data\.positive was 0, now 1"):
        run("resume=true rounds=3 data.positive=1", folder=resumed.path)


@pytest.mark.parametrize(("classes", "positive"), [(2, None), (2, 0), (3, None), (3, 2)])
def test_pooled_scores_equal_scikit_learns(run, npz, classes, positive):
    arrays = clients_of([30, 50], classes=classes)
    more = f"data.positive={'null' if positive is None else positive} eval.metrics=[auroc,auprc,balanced_accuracy,f1]"
    result = run(npz(**with_test(arrays)), "model=linear rounds=1", more, nprocs=2)
    scores = (
        F.linear(torch.from_numpy(arrays["x"]), result.weights["head.weight"], result.weights["head.bias"])
        .softmax(1)
        .numpy()
    )
    y, counted = arrays["y"], [positive] if positive is not None else [1] if classes == 2 else [0, 1, 2]
    expected = {
        "auroc": np.mean([metrics.roc_auc_score(y == k, scores[:, k]) for k in counted]),
        "auprc": np.mean([metrics.average_precision_score(y == k, scores[:, k]) for k in counted]),
        "f1": np.mean([metrics.f1_score(y == k, scores.argmax(1) == k) for k in counted]),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, scores.argmax(1)),
    }
    assert {name: result.summary[f"test/{name}"] for name in expected} == pytest.approx(expected)


def test_personal_models_scores_are_pooled_too(run, npz):
    arrays = clients_of([30, 50], classes=2)
    result = run(npz(**with_test(arrays)), "model=linear algorithm=local rounds=1 eval.metrics=[auroc]", nprocs=2)
    own = [result.personal[str(client)] for client in arrays["client"]]
    margins = [
        torch.diff(w["head.weight"] @ torch.from_numpy(x) + w["head.bias"]).item()
        for w, x in zip(own, arrays["x"], strict=True)
    ]
    assert result.summary["personal/pooled_auroc"] == pytest.approx(metrics.roc_auc_score(arrays["y"], margins))


class Pair(nets.Plain):
    def forward(self, x):
        return super().forward(x), x


class Named(nets.Plain):
    def forward(self, x):
        return {"hidden": x, "logits": super().forward(x)}


@pytest.mark.parametrize("name", ["Pair", "Named"])
@pytest.mark.parametrize("algorithm", ["fedavg engine=stacked", "fedpac", "centralized"])
def test_a_model_may_return_more_than_its_scores(run, npz, name, algorithm):
    common = npz(**with_test(clients_of([5, 9]))), f"rounds=1 algorithm={algorithm}"
    assert (
        run(*common, f"model=custom model._target_=test_tasks.{name}").outcome == run(*common, custom("Plain")).outcome
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.metrics=[auc]", "Did you mean auroc?"),
        ("task=regression eval.metrics=[f1]", "doesn't apply to task=regression"),
        ("task.class_weights=[1,2]", "one weight for each of [0, 1, 2"),
        ("task.loss=math.sqrt", "task.loss=math.sqrt: fails on a batch"),
        ("task.loss=no_such.thing", "task.loss=no_such.thing: ModuleNotFoundError"),
        ("task=regression algorithm=fedpac", "algorithm=fedpac trains only task=classification"),
        ("model=char_lstm", "predicts the next token, and the task is classification"),
        ("task=next_token", "can't train on data=digits"),
    ],
)
def test_what_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(ConfigError) as caught:
        prepare(config_of(overrides))
    assert message in str(caught.value)
