"""DP-SGD inside clients, against numbers worked by hand and a plain loop over samples."""

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import SLOPE, after, clients_of, custom, engines, position, slopes

from simulator import Mean
from simulator.components.dp_sgd import DpSgd
from simulator.components.privacy import epsilon_of
from simulator.errors import ConfigError

NOISELESS = "privacy=dp_sgd privacy.noise_multiplier=0"


@engines
def test_each_samples_gradient_is_clipped(npz, engine):
    data = slopes(npz, [[3, 4], [0, 0.5], [0, 0], [0, 0]], [0] * 4)
    fed, state = after(1, f"{data} {SLOPE} {engine} {NOISELESS} privacy.clip=1 local.batch_size=4")
    assert position(state) == pytest.approx([-0.15, -0.325])
    assert fed.metrics["privacy/sample_epsilon"] is None


@engines
@pytest.mark.parametrize("clip", [0.3, 1e6])
def test_full_batches_agree_with_a_plain_loop_over_samples(npz, engine, clip):
    arrays, net = clients_of([3, 7, 5]), nets.Plain()
    overrides = f"{npz(**arrays)} {custom('Plain')} {engine} {NOISELESS} privacy.clip={clip} local.lr=1"
    net.load_state_dict(expected := dict(after(0, overrides)[1]["model"]))
    for x, y in zip(torch.tensor(arrays["x"]), torch.tensor(arrays["y"]), strict=True):
        g = torch.autograd.grad(F.cross_entropy(net(x[None]), y[None]), list(net.parameters()))
        factor = min(1, clip / torch.cat([each.ravel() for each in g]).norm()) / 15
        expected = {name: expected[name] - factor * each for name, each in zip(net.state_dict(), g, strict=True)}
    torch.testing.assert_close(after(1, overrides)[1]["model"], expected, atol=1e-6, rtol=0)


def test_batches_are_poisson_and_sums_are_divided_by_the_expected_batch(npz):
    # Each of 20 samples adds 1 / 2 to a step, if it joins with chance 1 / 10.
    data = slopes(npz, [[1, 0]] * 20, [0] * 20)
    fed, state = after(0, f"{data} {SLOPE} {NOISELESS} local.batch_size=2 local.steps=1")
    counts = []
    for number in range(1, 201):
        fed.begin(number)
        out = fed.exchange(fed.sample(), lambda pack: {"moved": Mean(pack.update(state["model"]))})
        counts.append(-2 * out["moved"]["a"].item())
    assert set(np.round(counts, 4)) <= set(range(21))
    assert (np.mean(counts), np.var(counts), counts.count(0) / 200) == pytest.approx((2, 1.8, 0.9**20), rel=0.3)


@engines
def test_the_noise_has_its_size_and_is_each_clients_own(npz, engine):
    data = npz(**clients_of([4, 4]))
    common = f"{data} {engine} model.hidden=[2000] privacy=dp_sgd privacy.clip=0.5 local.lr=1 privacy.noise_multiplier="
    noisy, plain = (after(1, f"{common}{z}")[1]["model"] for z in (3, 0))
    noise = torch.cat([(noisy[name] - plain[name]).ravel() for name in plain])
    assert noise.std().item() == pytest.approx(3 * 0.5 / 4 / 2**0.5, rel=0.02)


def test_epsilon_is_that_of_the_published_example():
    assert DpSgd(1, 1, 1e-5).largest_epsilon({0.01: 1000}, 0) == pytest.approx(2.1, abs=0.005)


def test_each_client_composes_its_own_steps_on_any_ranks_and_after_a_resume(run, npz):
    common = npz(**clients_of([8, 16, 16])), "privacy=dp_sgd privacy.noise_multiplier=2 local.batch_size=4 pack_size=2"
    common += ("data.public=true",)
    whole, part = run(*common, "rounds=3"), run(*common, "rounds=2 schedule.rounds=3", nprocs=2)
    expected = [max(epsilon_of(2, 0.5, 2 * n, 1e-5), epsilon_of(2, 0.25, 4 * n, 1e-5)) for n in (1, 2, 3)]
    assert [row["privacy/sample_epsilon"] for row in whole.metrics] == expected
    assert run("resume=true rounds=3", folder=part.path).outcome == whole.outcome


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (custom("Normed"), "BatchNorm|buffer"),
        ("algorithm=fedsam", "has a local step of its own"),
        ("algorithm=fedpac", "can't be combined"),
        ("selection=power_of_choice clients_per_round=1", "power_of_choice|without noise"),
    ],
)
def test_what_would_void_the_bound_is_refused(npz, overrides, message):
    with pytest.raises(ConfigError, match=message):
        after(1, f"{npz(**clients_of([4, 4]))} {NOISELESS} {overrides}")


@pytest.mark.parametrize(("clients", "more"), [(1, ""), (3, ""), (3, "precision=fp16 precision.loss_scale=8")])
def test_stacks_of_single_samples_agree_with_the_serial_engine(npz, clients, more):
    common = f"{npz(**clients_of([200] * clients, (1, 16, 16)))} model=tanh_cnn privacy=dp_sgd privacy.clip=0.5 {more}"
    common += " data.public=true local.batch_size=90 local.steps=2 local.lr=1"
    stacked, serial = (after(1, f"{common} engine={engine}")[1]["model"] for engine in ("stacked", "serial"))
    torch.testing.assert_close(stacked, serial, atol=2e-3 if more else 1e-5, rtol=0)
