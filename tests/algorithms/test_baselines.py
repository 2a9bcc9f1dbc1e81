"""SCAFFOLD, FedNova, FedDyn, MOON and the server optimisers, against numbers worked by hand and plain loops."""

import copy
import math

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import SLOPE, after, clients_of, config_of, custom, engines, kept, path_of, slopes

import simulator

QUADRATIC = f"{custom('Quadratic')} local.batch_size=1"


@engines
@pytest.mark.parametrize("more", ["", "local.momentum=0.5", "local.momentum=0.5 local.nesterov=true"])
@pytest.mark.parametrize("rounds", [1, 3])
def test_with_3_and_300_steps_each_control_is_its_clients_mean_gradient(npz, engine, more, rounds):
    data = slopes(npz, [[1, 2]] * 3 + [[-4, 0.5]] * 300, [0] * 3 + [1] * 300)
    fed, state = after(rounds, f"{data} {SLOPE} {engine} {more} algorithm=scaffold local.lr=0.001")
    assert np.array(list(kept(fed, "control").values())) == pytest.approx(np.array([[1, 2], [-4, 0.5]]), abs=2e-3)
    assert [c.item() for c in state["control"].values()] == pytest.approx([-1197 / 303, 156 / 303], abs=2e-3)


@engines
def test_two_rounds_of_scaffold(npz, engine):
    # Gradients a - 1 and 2 * (a + 2), two steps at 1/4. Round 1: y = 7/16 and -3/2, so the controls are -7/8 and 3,
    # c = 17/16 and x = -17/32. Round 2 adds 31/16 and -31/16: y = -0.708984375 and -0.90625.
    data = slopes(npz, [[1, 1], [2, -2]], [0, 1])
    path = path_of(f"{data} {QUADRATIC} {engine} algorithm=scaffold local.lr=0.25 local.steps=2", 2)
    assert path[:, 0] == pytest.approx([-17 / 32, (-0.708984375 - 0.90625) / 2])


@pytest.mark.parametrize("weighting", ["samples", "uniform"])
def test_the_servers_state_is_the_mean_over_all_clients_also_when_some_take_part(npz, weighting):
    sizes = np.array([1, 2, 3, 4, 5, 6])
    data = slopes(npz, np.random.default_rng(0).normal(size=(21, 2)), np.arange(6).repeat(sizes))
    weights = sizes if weighting == "samples" else np.ones(6)
    for name, own, servers in (("scaffold", "control", "control"), ("feddyn", "gradient", "h")):
        fed, state = after(3, f"{data} {SLOPE} algorithm={name} clients_per_round=2 aggregator.weighting={weighting}")
        mean = sum(weights[client] * np.array(each) for client, each in kept(fed, own).items()) / weights.sum()
        assert [each.item() for each in state[servers].values()] == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize(("name", "reaches"), [("scaffold", 1), ("feddyn algorithm.alpha=1", 1), ("fedavg", 0)])
def test_on_unlike_quadratics_the_corrected_methods_reach_the_optimum(npz, name, reaches):
    data = slopes(npz, [[1, 1], [4, -2], [0.5, 6]], [0, 1, 2])
    path = path_of(f"{data} {QUADRATIC} algorithm={name} local.lr=0.1 local.steps=10", 50)
    error = abs(path[-1, 0] - (1 - 8 + 3) / 5.5)
    assert error < 1e-4 if reaches else error > 0.5


def test_a_parameter_that_some_clients_never_use_reaches_its_optimum(npz):
    common = f"{slopes(npz, [[1, 1], [2, -2]], [0, 1])} {QUADRATIC} model._target_=nets.SometimesB local.lr=0.2"
    assert path_of(f"{common} algorithm=scaffold local.steps=3", 50)[-1] == pytest.approx([-1, 3], abs=1e-3)


class Pushed(simulator.Algorithm):
    def round(self, fed, state):
        def work(pack):
            return {"update": simulator.Update(pack.update(state["model"], correct={"b": torch.ones(1)}))}

        return fed.step(state, fed.exchange(fed.sample(), work)["update"])


@engines
def test_a_correction_moves_a_parameter_without_a_gradient(npz, engine):
    common = f"{slopes(npz, [[1, 0]] * 2, [0, 1])} {QUADRATIC} {engine} local.lr=0.25 local.steps=2"
    assert path_of(f"{common} algorithm=custom algorithm._target_=test_baselines.Pushed", 1).tolist() == [[0, -0.5]]


def test_a_rate_of_zero_leaves_the_controls_alone(npz):
    data = slopes(npz, [[1, 2], [3, 4]], [0, 1])
    fed, _ = after(3, f"{data} {SLOPE} algorithm=scaffold schedule=cosine schedule.rounds=1")
    assert (fed.lr, kept(fed, "control")) == (0, {0: [1, 2], 1: [3, 4]})


@engines
@pytest.mark.parametrize(("more", "reach"), [("", 3), ("local.momentum=0.5", 1 + 1.5 + 1.75)])
def test_fednova_divides_each_update_by_its_steps(npz, engine, more, reach):
    # The shares are 1/4 and 3/4, and the normalised updates (4, 0) and (0, 8).
    data = slopes(npz, [[-4, 0]] + [[0, -8]] * 3, [0, 1, 1, 1])
    steps = 1 / 4 + 3 / 4 * reach
    assert path_of(f"{data} {SLOPE} {engine} {more} algorithm=fednova", 1)[0] == pytest.approx([steps, 6 * steps])


def test_fednova_is_fedavg_for_equal_steps(run):
    common = "rounds=2 partition=dirichlet partition.clients=8 local.steps=3 local.momentum=0.9 local.nesterov=true"
    torch.testing.assert_close(run(common, "algorithm=fednova").weights, run(common).weights, atol=1e-6, rtol=0)


@engines
def test_two_rounds_of_feddyn(npz, engine):
    # Gradients 2 and 6, alpha 1/2, two steps at rate 1: an update is -3/2 times the corrected gradient.
    # Round 1: updates -3 and -9, so g = 3/2 and 9/2, h = 3 and w = -6 - 6.
    # Round 2: updates -3/4 and -9/4, so h = 15/4 and w = -12 - 3/2 - 15/2.
    data = slopes(npz, [[2, 0], [6, 0]], [0, 1])
    path = path_of(f"{data} {SLOPE} {engine} algorithm=feddyn algorithm.alpha=0.5 local.steps=2", 2)
    assert path[:, 0] == pytest.approx([-12, -21])


def plain_moon(model, arrays, rounds, mu, temperature):
    x, y, client = (torch.as_tensor(arrays[key]) for key in ("x", "y", "client"))

    def forward(net, x):
        seen = []
        with net.b.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return net(x), seen[0]

    previous = {}
    for _ in range(rounds):
        mean = dict.fromkeys(model.state_dict(), 0)
        for k in client.unique().tolist():
            local, others = copy.deepcopy(model).train(), [model.eval(), previous.get(k, model).eval()]
            for xs, ys in zip(x[client == k].split(4), y[client == k].split(4), strict=True):
                output, z = forward(local, xs)
                logits = torch.stack([F.cosine_similarity(z, forward(net, xs)[1].detach()) for net in others], 1)
                loss = F.cross_entropy(output, ys) + mu * F.cross_entropy(logits / temperature, torch.zeros_like(ys))
                for p, g in zip(local.parameters(), torch.autograd.grad(loss, local.parameters()), strict=True):
                    p.data -= 0.1 * g
            previous[k] = local
            for name, w in local.state_dict().items():
                mean[name] = mean[name] + w * (client == k).float().mean()
        model.load_state_dict({name: w.round() if "tracked" in name else w for name, w in mean.items()})
    return model.state_dict()


@engines
@pytest.mark.parametrize("net", ["Plain", "Normed"])
def test_moon_equals_a_plain_loop(run, npz, engine, net):
    arrays = clients_of([8, 11, 4])
    common = npz(**arrays), custom(net), engine, "algorithm=moon local.shuffle=false local.batch_size=4 local.lr=0.1"
    (model := getattr(nets, net)()).load_state_dict(run(*common, "rounds=0").weights)
    found = run(*common, "rounds=3 algorithm.mu=2 algorithm.temperature=0.3").weights
    torch.testing.assert_close(found, dict(plain_moon(model, arrays, 3, 2, 0.3)), atol=2e-5, rtol=0)


def test_moons_term_is_log_2_in_a_clients_first_round(run):
    moon, fedavg = (run("rounds=1 partition.clients=8 model=lenet5", each) for each in ("algorithm=moon", ""))
    assert moon.summary["train/loss"] == pytest.approx(fedavg.summary["train/loss"] + math.log(2), abs=1e-5)
    assert moon.summary["engine"] == "stacked"


@pytest.mark.parametrize(
    ("server", "second_moments"),
    [
        ("adagrad", [1 + 4, 5 + 0.25, 5.25 + 9]),
        ("adam server.beta2=0.75", [0.75 + 1, 1.3125 + 0.0625, 1.03125 + 2.25]),
        ("yogi server.beta2=0.75", [1 + 1, 2 - 0.0625, 1.9375 + 2.25]),
    ],
)
def test_three_steps_of_an_adaptive_server(server, second_moments):
    """The updates are 2, -1/2 and 3, so the first moments are 1, 1/4 and 13/8."""
    server = config_of(f"server={server} server.lr=0.1 server.beta1=0.5 server.tau=1").server
    state = server.init({"w": torch.zeros(1)})
    for update, m, v in zip([2, -0.5, 3], [1, 0.25, 1.625], second_moments, strict=True):
        change, state = server.step({"w": torch.tensor([update * 1.0])}, state)
        assert change["w"].item() == pytest.approx(0.1 * m / (math.sqrt(v) + 1))


def test_with_bias_correction_the_server_is_torchs_adam():
    server, w = config_of("server=adam server.bias_correction=true").server, torch.zeros(5)
    state, optimizer = server.init({"w": w}), torch.optim.Adam([w], 0.01, (0.9, 0.99), 1e-3)
    for update in torch.randn(4, 5, generator=torch.Generator().manual_seed(0)):
        before, w.grad = w.clone(), -update
        optimizer.step()
        change, state = server.step({"w": update}, state)
        torch.testing.assert_close(change["w"], w - before)


@pytest.mark.parametrize("server", ["adam", "yogi", "adagrad"])
def test_an_adaptive_server_keeps_learning(run, server):
    assert run(f"+experiment=fedadam server={server} rounds=25 eval.every=0").summary["test/accuracy"] > 0.6
