"""FedALA, FedRoD, APFL, LG-FedAvg and vertical FL, by hand and against plain torch."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import after, clients_of, config_of, engines
from torch import nn

from simulator.errors import ConfigError
from simulator.job.prepare import prepare

PLAIN = "local.shuffle=false local.batch_size=4 local.lr=0.3 model.hidden=[5]"


def first_module(overrides):
    return prepare(config_of(f"device=cpu {overrides}")).module()


def batches_of(arrays):
    return list(zip(torch.tensor(arrays["x"]).split(4), torch.tensor(arrays["y"]).split(4), strict=True))


def gradients(module, weights, loss):
    weights = {name: w.detach().requires_grad_() for name, w in weights.items()}
    found = torch.autograd.grad(loss(lambda x: torch.func.functional_call(module, weights, x)), list(weights.values()))
    return dict(zip(weights, found, strict=True))


class Level(nn.Module):
    """Its output is its head's one weight."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(1, 1), nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(1 + 0 * self.body(x))


@engines
def test_fedala_by_hand(npz, engine):
    """The loss is (w - y)^2, and a step of 0.5 reaches y. After a round the tops are 0 and 4, and the global one 2."""
    data = npz(x=np.float32([[1], [2]]), y=np.float32([0, 4]), client=[0, 1])
    common = (
        f"{data} task=regression model=custom model._target_={__name__}.Level algorithm=fedala local.lr=0.5 {engine}"
    )
    fed, _ = after(2, f"{common} algorithm.rate=0.01 algorithm.threshold=99")
    mixing = [safetensors.torch.load(own)["mixing/head.weight"].item() for _, own in fed.clients.changed_since(0)]
    # A pass takes rate * 2 (2 V) * 2 off V, and the first time has eleven.
    assert mixing == pytest.approx([0.92**11] * 2)
    fed, _ = after(3, f"{common} algorithm.rate=0.01 algorithm.threshold=99")
    assert safetensors.torch.load(dict(fed.clients.changed_since(0))[0])["mixing/head.weight"].item() == pytest.approx(
        0.92**12
    )


@pytest.mark.parametrize("name", ["fedala algorithm.rate=0", "apfl"])
def test_the_global_model_is_fedavgs(run, npz, name):
    common = npz(**clients_of([9, 6])), PLAIN, "rounds=3 local.shuffle=true"
    torch.testing.assert_close(run(*common, f"algorithm={name}").weights, run(*common).weights)


@engines
def test_apfl_follows_its_equations(run, npz, engine):
    arrays = clients_of([10])
    module = first_module(overrides := f"{npz(**arrays)} {PLAIN} algorithm=apfl rounds=1 {engine}")
    w, v, alpha = dict(module.state_dict()), dict(module.state_dict()), 0.5
    for x, y in batches_of(arrays):
        mixture = {name: alpha * v[name] + (1 - alpha) * w[name] for name in w}
        of_w, g = (gradients(module, at, lambda f, x=x, y=y: F.cross_entropy(f(x), y)) for at in (w, mixture))
        slope = sum((g[name] * (v[name] - w[name])).sum() for name in w)
        w, v = {n: w[n] - 0.3 * of_w[n] for n in w}, {n: v[n] - 0.3 * alpha * g[n] for n in w}
        alpha = float((alpha - 0.3 * slope).clamp(0, 1))
    assert alpha != 0.5
    torch.testing.assert_close(run(overrides).personal["0"], {n: alpha * v[n] + (1 - alpha) * w[n] for n in w})


@engines
def test_fedrod_follows_its_equations(run, npz, engine):
    arrays = clients_of([10])
    module = first_module(overrides := f"{npz(**arrays)} {PLAIN} algorithm=fedrod rounds=1 {engine}")
    own, prior = copy.deepcopy(module.head), torch.tensor(np.bincount(arrays["y"])).log()
    for weight in own.parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.SGD([*module.parameters(), *own.parameters()], 0.3)
    for x, y in batches_of(arrays):
        logits = module.head(features := module.body(x))
        optimizer.zero_grad()
        (F.cross_entropy(logits + prior, y) + F.cross_entropy(own(features.detach()) + logits.detach(), y)).backward()
        optimizer.step()
    result, shared = run(overrides), module.state_dict()
    torch.testing.assert_close(result.weights, dict(shared))
    torch.testing.assert_close(
        result.personal["0"], {f"head.{n}": w + shared[f"head.{n}"] for n, w in own.state_dict().items()}
    )


def test_lg_fedavg_averages_heads_alone(run, npz):
    common = npz(**clients_of([9, 6])), PLAIN, "rounds=1"
    found, alone = run(*common, "algorithm=lg_fedavg"), run(*common, "algorithm=local").personal
    head = {name: 0.6 * alone["0"][name] + 0.4 * alone["1"][name] for name in ("head.weight", "head.bias")}
    torch.testing.assert_close(found.personal, {client: own | head for client, own in alone.items()})
    assert found.summary["bytes/up"] == 2 * 4 * (5 * 3 + 3)


@engines
@pytest.mark.parametrize("width", ["null", 2])
@pytest.mark.parametrize("steps", [1, 3])
def test_vertical_is_central_training_or_fedbcd(run, npz, engine, width, steps):
    arrays = clients_of([10])
    overrides = f"{npz(x=arrays['x'], y=arrays['y'])} {PLAIN} algorithm=vertical algorithm.parties=[[5,0],[1],[2,3,4]] "
    overrides += f"algorithm.width={width} algorithm.steps={steps} local.momentum=0.5 rounds=2 {engine}"
    module = first_module(overrides)
    optimizer = torch.optim.SGD(module.parameters(), 0.3, momentum=0.5)

    def loss_of(outputs, y):
        return F.cross_entropy(sum(outputs) if width == "null" else module.head(torch.cat(outputs, 1).relu()), y)

    for x, y in batches_of(arrays) * 2:
        parts = x[:, [0, 5]], x[:, [1]], x[:, [2, 3, 4]]
        sent = [party(own).detach().requires_grad_() for party, own in zip(module.parties, parts, strict=True)]
        returned = torch.autograd.grad(loss_of(sent, y), sent[1:])
        for _ in range(steps):
            optimizer.zero_grad()
            first, *others = (party(own) for party, own in zip(module.parties, parts, strict=True))
            torch.autograd.backward([loss_of([first, *sent[1:]], y), *others], [None, *returned])
            optimizer.step()
    result = run(overrides)
    torch.testing.assert_close(result.weights, dict(module.state_dict()), atol=1e-5, rtol=1e-4)
    assert result.summary["bytes/up"] == result.summary["bytes/down"] == 2 * 10 * 2 * 4 * (3 if width == "null" else 2)


@pytest.mark.parametrize(
    ("parties", "message"),
    [
        ("[[Age],[colour,size]]", None),
        ("[[age],[colour]]", "no party holds size"),
        ("[[age,size],[colour,size]]", "size is listed twice"),
        ("[[age],[color,size]]", "color is no column of features. Did you mean colour"),
        ("4", "from 2 to the 3 columns"),
    ],
)
def test_parties_hold_a_tables_columns_by_name(tmp_path, parties, message):
    rows = "".join(f"{np.sin(k)},{'rgb'[k % 3]},{np.cos(3 * k)},{k % 2}\n" for k in range(40))
    (path := tmp_path / "rows.csv").write_text(f"age,colour,size,y\n{rows}")
    overrides = f"data=csv data.path={path} data.label=y model=linear algorithm=vertical algorithm.parties={parties}"
    if message:
        with pytest.raises(ConfigError, match=message):
            first_module(overrides)
    else:
        assert [party.head.in_features for party in first_module(overrides).parties] == [1, 4]
