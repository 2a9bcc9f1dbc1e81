"""FedSAM, FedLC, Per-FedAvg, pFedMe, FedBABU and q-FedAvg, against numbers worked by hand, and their identities."""

import copy

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import BOWL, after, clients_of, custom, engines, kept, position, slopes

from simulator.errors import ConfigError

RAGGED = "local.batch_size=4 local.momentum=0.5 local.weight_decay=0.01"


@pytest.fixture
def data(npz):
    return npz(**clients_of([3, 8, 13, 6]))


@engines
def test_fedsam_steps_by_the_gradient_uphill_of_each_client(npz, engine):
    # The gradient (3, 4) becomes (3.3, 4.4) at the radius, and (0, -2) becomes (0, -2.5).
    data = slopes(npz, [[-3, -4], [0, 2]], [0, 1])
    fed, state = after(1, f"{data} {BOWL} {engine} algorithm=fedsam algorithm.rho=0.5 local.lr=0.1")
    assert position(state) == pytest.approx([-0.33 / 2, (-0.44 + 0.25) / 2])
    assert fed.metrics["train/loss"] == pytest.approx((12.5 + 2) / 2), "it is the loss at w"


@engines
def test_fedsam_agrees_with_a_plain_loop_that_leaves_batch_norm_alone_in_its_second_pass(npz, engine):
    arrays = clients_of([6])
    overrides = f"{npz(**arrays)} {custom('Normed')} {engine} algorithm=fedsam local.shuffle=false local.batch_size=3"
    net, x, y = nets.Normed(), torch.tensor(arrays["x"]), torch.tensor(arrays["y"])
    net.load_state_dict(after(0, overrides)[1]["model"])
    for rows in (slice(0, 3), slice(3, 6)):
        g = torch.autograd.grad(F.cross_entropy(net(x[rows]), y[rows]), list(net.parameters()))
        uphill, norm = copy.deepcopy(net), torch.cat([each.ravel() for each in g]).norm()
        for p, each in zip(uphill.parameters(), g, strict=True):
            p.data += 0.1 * each / norm
        F.cross_entropy(uphill(x[rows]), y[rows]).backward()
        for p, other in zip(net.parameters(), uphill.parameters(), strict=True):
            p.data -= 0.05 * other.grad
    torch.testing.assert_close(after(1, overrides)[1]["model"], dict(net.state_dict()), atol=1e-6, rtol=0)


@engines
@pytest.mark.parametrize(
    "method",
    [
        f"algorithm=fedsam algorithm.rho=0 {RAGGED} {custom('NormedWithDropout')}",
        f"algorithm=fedlc algorithm.tau=0 {RAGGED} {custom('Normed')}",
        f"algorithm=per_fedavg algorithm.alpha=0 {RAGGED} kernels=false",
    ],
)
def test_without_its_term_a_method_is_fedavg(data, engine, method):
    rest = " ".join(word for word in method.split() if not word.startswith("algorithm"))
    found, expected = (after(2, f"{data} {engine} {each}")[1]["model"] for each in (method, rest))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@engines
def test_fedlc_calibrates_by_each_clients_own_counts(npz, engine):
    # With counts (16, 1) and zero logits, a sample of the common class costs 0.474077, and the other 0.974077.
    y = [0] * 16 + [1] + [1] * 16 + [0]
    data = npz(x=np.zeros((34, 2), np.float32), y=y, client=[0] * 17 + [1] * 17)
    fed, _ = after(1, f"{data} {custom('Bias')} {engine} algorithm=fedlc")
    assert fed.metrics["train/loss"] == pytest.approx((16 * 0.474077 + 0.974077) / 17, abs=1e-6)


def test_per_fedavg_steps_by_the_gradient_ahead_and_scores_after_one_step(run, npz):
    common = slopes(npz, [[-1, 0]], [0]), BOWL, "algorithm=per_fedavg algorithm.alpha=0.5 local.lr=0.1 rounds=1"
    for engine in ("stacked", "serial"):
        result = run(*common, f"engine={engine}")
        assert position(result) == pytest.approx([-0.05, 0])
        assert result.personal["0"]["a"].item() == pytest.approx(-0.05 - 0.5 * 0.95)


def test_per_fedavg_takes_its_two_gradients_on_two_batches(npz):
    # With alpha = 1 the first batch moves w to its own sample, so the same batch would then have no gradient.
    data = slopes(npz, [[k, 0] for k in range(40)], [0] * 40)
    more = "algorithm=per_fedavg algorithm.alpha=1 local.batch_size=1 local.steps=1 local.shuffle=true"
    assert position(after(1, f"{data} {BOWL} {more}")[1])[0] != 0


@engines
def test_pfedme(npz, engine):
    # One step takes v to 0.5, where its gradient is 0. The second client is twice as far.
    data = slopes(npz, [[1, 0], [0, 2]], [0, 1])
    common = f"{data} {BOWL} {engine} algorithm=pfedme algorithm.personal_lr=0.5 local.lr=0.1"
    fed, state = after(1, f"{common} algorithm.mu=1")
    assert np.array(list(kept(fed, "personal").values())) == pytest.approx(np.array([[0.5, 0], [0, 1]]))
    assert position(state) == pytest.approx([0.05 / 2, 0.1 / 2])
    assert position(after(1, f"{common} algorithm.mu=1 server.lr=2")[1]) == pytest.approx([0.05, 0.1])
    # On a second batch, v goes on from 0.5 to (1 + 0.05) / 2.
    assert position(after(1, f"{common} algorithm.mu=1 local.epochs=2")[1])[0] == pytest.approx((0.05 + 0.0475) / 2)
    assert position(after(1, f"{common} algorithm.mu=0")[1]) == [0, 0]


@engines
def test_fedbabu_is_fedavg_with_a_frozen_head(data, engine):
    common = f"{data} {engine} {RAGGED} model=custom model._target_=nets."
    start = after(0, f"{common}Plain")[1]["model"]
    (fed, state), (_, frozen) = after(2, f"{common}Plain algorithm=fedbabu"), after(2, f"{common}FrozenHead")
    head = {name: start[name] for name in ("b.weight", "b.bias")}
    torch.testing.assert_close(state["model"], head | frozen["model"], atol=1e-7, rtol=0)
    assert torch.equal(state["model"]["b.weight"], start["b.weight"])
    assert fed.metrics["bytes/up"] == fed.metrics["bytes/down"] == 4 * 4 * (6 * 8 + 8)


@engines
def test_qfedavg(npz, engine):
    # The losses are 2 and 8, and the updates -1 and 2. So the step is (-2 + 16) / (2 + 2 + 8 + 8).
    data = slopes(npz, [[-2, 0], [4, 0]], [0, 1])
    fed, state = after(1, f"{data} {BOWL} {engine} algorithm=qfedavg local.lr=0.5")
    assert position(state) == pytest.approx([0.7, 0])
    assert (fed.metrics["bytes/up"], fed.metrics["bytes/down"]) == (2 * 12, 2 * 8)


def test_qfedavg_with_q_0_is_fedavg(data):
    found, expected = (after(2, f"{data} {RAGGED} {each}")[1] for each in ("algorithm=qfedavg algorithm.q=0", ""))
    torch.testing.assert_close(found["model"], expected["model"], atol=1e-6, rtol=0)


def test_fedlc_refuses_label_smoothing(run):
    with pytest.raises(ConfigError, match=r"label_smoothing=0\.1: must be 0 for fedlc"):
        run("algorithm=fedlc local.label_smoothing=0.1")


def test_fedbabus_head_gets_no_noise_in_a_round_that_nobody_joins(run):
    private = "algorithm=fedbabu privacy=gaussian privacy.noise_multiplier=1 partition.clients=20 clients_per_round=1"
    first, last = run(private, "rounds=0"), run(private, "rounds=6")
    assert 0 in [row["train/clients"] for row in last.metrics]
    assert last.weights["head.weight"].equal(first.weights["head.weight"])
