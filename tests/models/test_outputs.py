"""A model's outputs: probabilities become logits, and the user's code gets all as it is. And models that copy badly."""

import copy
import itertools
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import simulator
from simulator.errors import ConfigError, Diverged

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % 3
ONE_STEP = "device=cpu rounds=1 partition.clients=1 local.batch_size=12 local.lr=1"


@pytest.fixture
def train(tmp_path):
    numbers = itertools.count()

    def train(model, more="", y=Y, **objects):
        data = {"x": X, "y": y, "x_test": -X, "y_test": y}
        return simulator.run(f"{ONE_STEP} {more} run_dir={tmp_path}/{next(numbers)}", model=model, data=data, **objects)

    return train


class Net(nn.Module):
    def __init__(self, end=lambda logits, features, is_training: logits, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.end = nn.Linear(4, 5), nn.Linear(5, outputs), end

    def forward(self, x):
        features = self.body(x).tanh()
        return self.end(self.head(features), features, self.training)


def softmax(logits, *_):
    return logits.softmax(1)


def sigmoid(logits, *_):
    return logits.sigmoid().squeeze(1)


def softmax_in_evaluation(logits, _, is_training):
    return logits if is_training else logits.softmax(1)


def pair(logits, features, _):
    return logits, features


def assert_steps_on(result, model, loss):
    model = copy.deepcopy(model)
    loss(model(X)).backward()
    expected = {name: p - p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(dict(result.model.named_parameters()), expected, atol=1e-5, rtol=0)


class Own(simulator.FedAvg):
    def __init__(self, loss):
        self.loss = loss

    def update(self, pack, model):
        return pack.update(model, loss=self.loss)


def usual(module, batch):
    return batch.loss(module(batch.x))


@pytest.mark.parametrize(
    ("end", "outputs", "more", "objects"),
    [
        (softmax, 3, "engine=stacked", {}),
        (softmax, 3, "algorithm=fedlc", {}),
        (softmax, 3, "task.loss=torch.nn.CrossEntropyLoss", {}),
        (softmax_in_evaluation, 3, "", {}),
        (softmax_in_evaluation, 3, "", {"algorithm": Own(usual)}),
        (sigmoid, 3, "", {}),
        (sigmoid, 1, "", {}),
    ],
)
def test_probabilities_train_and_score_as_their_logits_do(train, end, outputs, more, objects):
    y = Y % max(outputs, 2)
    found, expected = (train(model, more, y, **objects) for model in (Net(end, outputs), Net(outputs=outputs)))
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), atol=1e-5, rtol=0)
    for name in ("test/loss", "test/accuracy"):
        assert found.summary[name] == pytest.approx(expected.summary[name], rel=1e-5)
    assert found.model(X).min() > 0
    np.testing.assert_array_equal(found.predict(X), expected.predict(X))


def test_the_users_loss_and_metric_get_the_probabilities(train):
    y, metrics = Y % 2, {"mean": lambda outputs, y: outputs.mean()}
    result = train(Net(sigmoid, 1), "task.loss=torch.nn.BCELoss", y, metrics=metrics)
    assert_steps_on(result, Net(sigmoid, 1), lambda output: F.binary_cross_entropy(output, y.float()))
    chances = result.model(-X).detach()
    assert result.summary["test/mean"] == pytest.approx(chances.mean().item())
    assert result.summary["test/accuracy"] == pytest.approx(((chances > 0.5) == y).float().mean().item())


def with_features(output, y):
    return F.cross_entropy(output[0], y) + output[1].square().mean()


def with_features_in_algorithm(module, batch):
    output = module(batch.x)
    return batch.loss(output) + output[1].square().mean(1)


class OwnTask(simulator.Task):
    loss = staticmethod(with_features)


@pytest.mark.parametrize("engine", ["engine=serial", "engine=stacked"])
@pytest.mark.parametrize(
    "objects", [{"loss": with_features}, {"algorithm": Own(with_features_in_algorithm)}, {"task": OwnTask()}]
)
def test_the_users_code_gets_all_outputs(train, engine, objects):
    assert_steps_on(train(Net(pair), engine, **objects), Net(pair), lambda output: with_features(output, Y))


@pytest.mark.parametrize("algorithm", ["fedproto", "moon"])
def test_methods_that_tap_the_head_pass_all_outputs_on(train, algorithm):
    found = train(Net(pair), f"algorithm={algorithm} engine=serial", loss=with_features).summary["train/loss"]
    assert found == pytest.approx(with_features(Net(pair)(X), Y).item() + (algorithm == "moon") * np.log(2))


def test_a_loss_for_one_tensor_gets_the_first(train):
    assert_steps_on(train(Net(pair), loss=F.cross_entropy), Net(pair), lambda output: F.cross_entropy(output[0], Y))


@pytest.mark.parametrize(
    ("model", "more", "objects", "message"),
    [
        (Net(lambda logits, features, _: (features, logits)), "", {}, "Return the logits first"),
        (Net(pair), "algorithm=fedlc", {"loss": with_features}, "fedlc works on one tensor of logits"),
    ],
)
def test_outputs_that_would_be_taken_wrongly_are_refused(train, model, more, objects, message):
    with pytest.raises(ConfigError, match=message):
        train(model, more, **objects)


def pruned():
    model = Net()
    prune.l1_unstructured(model.body, "weight", 0.5)
    return model


def weight_normed():
    model = Net()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nn.utils.weight_norm(model.body)
    return model


def lazy():
    return nn.Sequential(nn.LazyBatchNorm1d(), Net())


def locked():
    model = Net()
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize("given", [pruned, pruned(), weight_normed, weight_normed(), lazy, lazy(), locked])
def test_models_that_torch_cannot_copy_train(train, given):
    model = given if isinstance(given, nn.Module) else given()
    found = train(given).model
    F.cross_entropy(model(X), Y).backward()
    expected = {name: p - p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(dict(found.named_parameters()), expected, atol=1e-5, rtol=0)


def test_torchscript_is_refused(train):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(nn.Linear(4, 3))
    with pytest.raises(ConfigError, match="is TorchScript"):
        train(scripted)


@pytest.mark.parametrize("algorithm", ["fedavg", "centralized"])
def test_advice_on_large_targets_helps(train, algorithm):
    common, y = f"algorithm={algorithm} data.normalize=true local.lr=0.05 local.batch_size=1 rounds=5", 500 + X[:, 0]
    with pytest.raises(Diverged, match=r"or leave task\.loss out") as caught:
        train(None, f"{common} task.loss=torch.nn.MSELoss", y)
    assert "normalize=true" not in str(caught.value)
    assert train(None, f"{common} local.lr=0.01", y).summary["train/loss"] < 1
