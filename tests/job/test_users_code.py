"""A user's loss, model or algorithm that means something unusual: it works, or is refused or warned about."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of, config_of, custom, rounds_of

from simulator.errors import ConfigError, Diverged

SIZES = [3, 4, 5, 9, 14, 7]
ENGINES = ["stacked pack_size=6", "lanes", "serial"]


@pytest.fixture
def data(npz):
    return f"{npz(**clients_of(SIZES))} rounds=2 local.batch_size=4 {custom('Plain')}"


def method(name, **arguments):
    given = " ".join(f"+algorithm.{key}={value}" for key, value in arguments.items())
    return f"algorithm=custom algorithm._target_=methods.{name} {given}"


def warnings(result):
    return list(dict.fromkeys(line for line in result.log.splitlines() if line.startswith("warning")))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("more", ["", "local.accumulate=2"])
def test_a_batchs_mean_trains_like_each_samples_loss(run, data, engine, more):
    found = run(data, more, method("Choosing", loss="mean"), f"engine={engine}")
    expected = run(data, more, "engine=serial")
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-6, rtol=0)
    assert found.summary["train/loss"] == pytest.approx(expected.summary["train/loss"])


@pytest.mark.parametrize("loss", ["centred", "by_size"])
def test_a_loss_that_mixes_samples_is_not_padded(run, on_gpu, data, loss):
    common = data, method("Choosing", loss=loss), "pack_size=6"
    expected = run(*common, "engine=serial").weights
    for found in (run(*common, "engine=stacked"), on_gpu(*common, "engine=stacked")):
        torch.testing.assert_close(found.weights, expected, atol=1e-6, rtol=0)


def test_a_loss_that_takes_each_sample_by_itself_is_still_padded(run, data):
    common = data, custom("NormedWithDropout"), "engine=stacked pack_size=6"
    assert run(*common, method("Choosing", loss="each")).model_bytes == run(*common).model_bytes


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_of_another_shape_is_refused(run, data, engine):
    with pytest.raises(ConfigError, match=r"loss= gives shape \(15,\), not a loss for each of"):
        run(data, method("Choosing", loss="classes"), f"engine={engine}")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("model", "only", "changed"),
    [
        ("Plain", "[]", []),
        ("Plain", "b.bias", ["b.bias"]),
        ("Normed", "[norm.running_mean]", ["norm.running_mean"]),
        ("FrozenAndTied", "[two.weight,frozen.weight]", ["one.weight", "two.weight"]),
    ],
)
def test_only_the_named_weights_change(run, data, engine, model, only, changed):
    common = data, custom(model), "local.weight_decay=0.1", method("Choosing", only=f"[{only}]"), f"engine={engine}"
    before, after = run(*common, "rounds=0").weights, run(*common).weights
    assert sorted(name for name in before if not torch.equal(before[name], after[name])) == changed


def test_a_name_that_is_no_weight_is_refused(run, data):
    with pytest.raises(ConfigError, match=r"only= names 'b.weigth', which is no weight.*Did you mean b.weight"):
        run(data, method("Choosing", only="[[b.weigth,b.bias]]"))


@pytest.mark.parametrize(
    ("server", "reference"),
    [
        ("server.momentum=0.9", lambda w: torch.optim.SGD(w, 1, 0.9)),
        (
            "server=adam server.bias_correction=true server.lr=0.1 server.beta2=0.99 server.tau=0.001",
            lambda w: torch.optim.Adam(w, 0.1, (0.9, 0.99), 0.001),
        ),
    ],
)
def test_the_server_steps_other_layers_in_other_rounds_as_torch_does(server, reference):
    torch.manual_seed(0)
    ours, weights = config_of(server).server, {name: torch.zeros(3, requires_grad=True) for name in "ab"}
    optimizer, state, moved = reference(weights.values()), ours.init(weights), dict.fromkeys("ab", 0)
    for names in ("a", "b", "ab", "a", "b"):
        update = {name: torch.randn(3) for name in names}
        for name, weight in weights.items():
            weight.grad = -update[name] if name in update else None
        optimizer.step()
        change, state = ours.step(update, state)
        moved |= {name: moved[name] + each for name, each in change.items()}
    torch.testing.assert_close(moved, {name: weight.detach() for name, weight in weights.items()})


def test_layers_that_take_turns_resume_exactly(run, data):
    common = data, method("Choosing", only="[[a.weight],[b.weight]]"), "server=adam server.bias_correction=true"
    part = run(*common, "rounds=3")
    assert run("resume=true rounds=5", folder=part.path).outcome == run(*common, "rounds=5").outcome


@pytest.mark.parametrize("server", ["server=adam", "server.momentum=0.5"])
def test_a_server_optimiser_that_is_bypassed_is_refused(run, data, server):
    with pytest.raises(
        ConfigError, match=r"round 1: server\S* has no effect, since the algorithm doesn't call fed.step"
    ):
        run(data, method("OwnStep"), server)
    assert warnings(run(data, method("OwnStep"))) == warnings(run(data, method("OwnStep", every=2), server)) == []
    assert "doesn't call fed.step" in warnings(run(data, method("OwnStep", every=3), server))[0]


ATTACK = "attack=scale attack.fraction=1 attack.scale=10 rounds=1"


def test_a_defence_sees_each_update_as_it_arrives(run, data):
    honest, attacked = (run(data, method("Defending", source="updates"), each) for each in ("rounds=1", ATTACK))
    assert attacked.summary["longest"] == pytest.approx(10 * honest.summary["longest"])
    assert honest.summary["bytes/up"] == attacked.summary["bytes/up"] == 6 * 83 * 4
    assert warnings(attacked) == []


@pytest.mark.parametrize(
    ("source", "part", "message"),
    [
        ("side", ATTACK, r"attack=scale has no effect.*each=True"),
        ("side", "compression=topk", "compression=topk has no effect"),
        ("updates", "aggregator=median", "aggregator=median has no effect"),
        ("updates", "privacy=gaussian privacy.noise_multiplier=1", "would get no noise"),
    ],
)
def test_a_part_whose_result_the_algorithm_ignores_is_refused(run, data, source, part, message):
    with pytest.raises(ConfigError, match=message):
        run(data, method("Defending", source=source), part)


def test_honest_copies_beside_an_attack_get_a_warning(run, data):
    (line,) = warnings(run(data, method("Defending", source="both"), ATTACK))
    assert "where attack=scale doesn't act on them" in line


@pytest.mark.parametrize("last", ["softmax", "sigmoid", "softmax_in_evaluation", "log_softmax"])
def test_probabilities_train_as_logits_do(run, data, last):
    found = run(data, custom(f"Ending +model.last={last}"))
    torch.testing.assert_close(found.weights, run(data).weights)
    assert (warnings(found), "is undone" in found.log) == ([], last != "log_softmax")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_first_output_counts_also_if_only_training_has_several(run, data, engine):
    common = data, f"engine={engine}"
    torch.testing.assert_close(run(*common, custom("Ending +model.last=tuple")).weights, run(*common).weights)


def flags_only(output, y):
    assert ((y == 0) | (y == 1)).all()
    return F.binary_cross_entropy_with_logits(output, y, reduction="none")


def test_a_users_loss_gets_its_targets_as_they_are(npz):
    arrays = clients_of(SIZES, classes=2)
    overrides = f"{npz(**arrays)} task=regression data.normalize=true task.loss={__name__}.flags_only engine=serial"
    fed, _, _ = next(itertools.islice(rounds_of(overrides), 2, None))
    assert 0 < fed.metrics["train/loss"] < 1
    assert set(fed.data.plain_scaling()) == {"shift", "divisor"}


@pytest.mark.parametrize("setting", ["local.clip=0.1", "local.weight_decay=0.1", "local.optimizer=adam"])
def test_sparse_gradients_train_as_dense_ones_do(run, npz, setting):
    arrays = clients_of(SIZES) | {"x": np.random.default_rng(0).integers(5, size=(sum(SIZES), 2))}
    common = npz(**arrays), "rounds=2 local.batch_size=4", setting
    dense = run(*common, custom("sparse +model.sparse=false"))
    torch.testing.assert_close(run(*common, custom("sparse")).weights, dense.weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("rounds", "when"), [(100, "round 21: for 21 rounds"), (3, "in the whole run")])
def test_a_run_in_which_every_step_overflows_has_diverged(run, npz, rounds, when):
    arrays = clients_of([2] * 100)
    with pytest.raises(Diverged, match=f"{when}, every step has overflowed"):
        run(npz(**arrays | {"x": arrays["x"] + 2e5}), f"precision=fp16 clients_per_round=3 rounds={rounds}")


def test_a_run_in_which_most_steps_overflow_says_so(run, npz):
    arrays = clients_of([2] * 10)
    arrays["x"][arrays["client"] > 1] += 2e5
    assert warnings(run(npz(**arrays), "precision=fp16 rounds=2")) == [
        "warning: 16 of 20 steps overflowed in float16, and were skipped"
    ]
