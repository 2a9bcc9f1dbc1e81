"""bf16, fp16 and fused optimisers, for real on the CPU."""

import numpy as np
import pytest
import torch
from conftest import clients_of, config_of, custom

from simulator.engine.step import loss_scales
from simulator.engine.step.loss_scales import LossScales
from simulator.errors import Diverged
from simulator.federation.messages import Gather
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.runtime.group import Group

ENGINES = ["stacked", "serial"]
SIZES = [3, 4, 9, 14]


@pytest.mark.slow
def test_the_default_preset_learns_to_within_a_point_of_fp32(run):
    full, *mixed = (
        run(f"+experiment=fedprox rounds=30 eval.every=0 precision={precision}").summary["test/accuracy"]
        for precision in ("fp32", "bf16", "fp16")
    )
    assert full > 0.9
    assert mixed == pytest.approx([full, full], abs=0.01)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "shape"), [("Plain", (6,)), ("Normed", (6,)), ("Convolutional", (2, 8, 8))])
def test_each_precision_is_as_close_to_fp32_as_its_digits_allow(run, npz, engine, name, shape):
    common = npz(**clients_of(SIZES, shape)), custom(name), f"engine={engine} rounds=2 algorithm=fedprox"
    common += ("local.batch_size=4 local.accumulate=2 local.momentum=0.5 local.clip=2 local.weight_decay=0.01",)
    full = run(*common).weights
    for precision, most in {"bf16": 1e-2, "fp16": 2e-3, "fp16 precision.loss_scale=100": 2e-3}.items():
        found = run(*common, f"precision={precision}").weights
        torch.testing.assert_close(found, full, atol=most, rtol=0)
        assert max((found[key] - full[key]).abs().max() for key in full) > most / 1000


@pytest.mark.parametrize("engine", ENGINES)
def test_the_loss_scale_saves_gradients_that_would_underflow(run, npz, engine):
    common = npz(**clients_of([8, 8])), custom("Faint"), f"engine={engine} local.lr=1e7"
    first, full, scaled, unscaled = (
        run(*common, "rounds=1", more).weights["a.weight"]
        for more in ("rounds=0", "", "precision=fp16", "precision=fp16 precision.loss_scale=1")
    )
    assert torch.equal(unscaled, first)
    assert (scaled - full).norm() < 0.02 * (full - first).norm()


def trained(overrides, rounds=1):
    """Each client's weights and loss scale after the last round's local training, always from the first model."""
    fed = Runner(prepare(config_of(f"device=cpu precision=fp16 pack_size=4 {overrides}")), Group()).fed
    first = fed.trainer.layout.copy()

    def work(pack):
        weights = pack.fit(first)
        return {"weights": Gather(weights), "scale": Gather(pack.state.get("loss_scale/value", torch.zeros(())))}

    for number in range(1, rounds + 1):
        fed.begin(number)
        out = fed.exchange(fed.sample(), work)
        fed.clients.commit(number)
    return first, out["weights"], out["scale"].tolist(), fed.metrics


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("size", [1e3, 1e6], ids=["backward", "forward"])
@pytest.mark.parametrize(
    ("model", "shape"),
    [("mlp local.momentum=0.9", (6,)), ("mlp model.dropout=0.1 local.optimizer=adam", (6,)), ("lenet5", (1, 8, 8))],
    ids=["chain", "mapped", "convolutions"],
)
def test_an_overflow_in_one_client_leaves_its_pack_mates_untouched(npz, engine, size, model, shape):
    arrays = clients_of([8] * 4, shape)
    common = f"model={model} engine={engine} local.batch_size=4 local.weight_decay=0.1"
    _, calm, _, metrics = trained(f"{npz(**arrays)} {common}")
    assert metrics["train/skipped_steps"] == 0
    arrays["x"][arrays["client"] == 1] *= size * (10 if "lenet5" in model else 1)
    first, found, scale, metrics = trained(f"{npz(**arrays)} {common}")
    assert (scale, metrics["train/skipped_steps"]) == ([4096, 1024, 4096, 4096], 2)
    for name, stack in found.items():
        assert torch.equal(stack[1], first[name])
        assert torch.equal(stack[[0, 2, 3]], calm[name][[0, 2, 3]])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_client_keeps_its_scale_and_a_skipped_step_leaves_no_trace_in_the_optimiser(npz, engine):
    x = np.ones((2, 6), np.float32)
    common = f"model=linear engine={engine} local.batch_size=1 local.shuffle=false local.optimizer=adam local.lr=0.01"
    calm = npz(x=np.concatenate([x[:1], x]), y=[1, 0, 1], client=[0, 1, 1])
    rough = npz(x=np.concatenate([x * [[1e6], [1]], x], dtype=np.float32), y=[0, 1, 0, 1], client=[0, 0, 1, 1])
    _, found, scale, _ = trained(f"{rough} {common}", rounds=3)
    assert scale == [512, 4096]
    torch.testing.assert_close(found, trained(f"{calm} {common}")[1], atol=1e-5, rtol=0)


def test_a_dynamic_scale_halves_and_doubles(monkeypatch):
    monkeypatch.setattr(loss_scales, "GROWTH_STEPS", 2)
    each = LossScales(torch.tensor([8.0, 8, 8, 2**24]), torch.zeros(4), dynamic=True)
    for finite in ([1, 1, 0, 1], [1, 0, 1, 1], [1, 1, 1, 1]):
        each.update(torch.tensor(finite).bool())
    assert (each.value.tolist(), each.clean_steps.tolist()) == ([16, 4, 8, 2**24], [1, 1, 0, 1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("scale", "message"), [("dynamic", "round 3: client 1 .* at any loss scale"), (8, "round 1: client 1 .*=dynamic")]
)
def test_an_overflow_that_no_skip_can_cure_stops_the_run(run, npz, engine, scale, message):
    arrays = clients_of([8, 8])
    arrays["x"][arrays["client"] == 1] *= 1e7
    with pytest.raises(Diverged, match=message):
        run(npz(**arrays), f"precision=fp16 precision.loss_scale={scale} engine={engine} local.batch_size=1")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_has_the_same_bits_on_any_ranks_and_after_a_resume(run, npz, precision):
    arrays = clients_of(SIZES * 2)
    arrays["x"][arrays["client"] % 3 == 1] *= 300
    common = npz(**arrays), f"precision={precision} local.batch_size=4 local.lr=1e-5 pack_size=2 schedule.rounds=4"
    whole, part = run(*common, "rounds=4"), run(*common, "rounds=2", nprocs=2)
    assert run("resume=true rounds=4", nprocs=3, folder=part.path).outcome == whole.outcome
    if precision == "fp16":
        assert whole.metrics[0]["train/skipped_steps"] > whole.metrics[-1]["train/skipped_steps"]
    assert f"precision was {precision}, now fp32" in run("resume=true rounds=5 precision=fp32", folder=part.path).log


@pytest.mark.parametrize("optimizer", ["sgd local.momentum=0.9", "adam", "adamw local.amsgrad=true"])
def test_a_fused_optimiser_has_the_same_maths(run, npz, optimizer):
    common = npz(**clients_of(SIZES)), custom("Plain"), "rounds=2 algorithm=fedprox local.batch_size=4 local.lr=0.01"
    common += (f"local.weight_decay=0.1 local.decay_biases=false local.optimizer={optimizer}",)
    fused = run(*common, "local.fused=true")
    assert fused.summary["engine"] == "serial"
    torch.testing.assert_close(fused.weights, run(*common, "engine=serial").weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_biases_can_be_spared_the_decay(run, npz, engine):
    common = npz(**clients_of([4, 4])), f"model=linear rounds=1 engine={engine}"
    first, plain = run(*common, "rounds=0").weights, run(*common).weights
    found = run(*common, "local.weight_decay=2 local.decay_biases=false").weights
    torch.testing.assert_close(found["head.bias"], plain["head.bias"])
    torch.testing.assert_close(found["head.weight"], plain["head.weight"] - 0.05 * 2 * first["head.weight"])
