"""Where torch-npu, a 910A or Apex would give a wrong result without an error. On the stand-ins in standins/."""

import importlib.util
import json

import pytest
from conftest import clients_of, custom, some
from pretend_npu import SIZES, SMALL, assert_close, machine, needs_python_devices

from simulator.errors import ConfigError, RunError
from simulator.notes import Notes
from simulator.runtime.devices import Devices

pytestmark = [needs_python_devices, pytest.mark.slow]

COUNT = "callbacks.count._target_=methods.Counter"
O1, O2 = (f"precision=apex precision.opt_level={level} precision.loss_scale=128" for level in ("O1", "O2"))


def alone(folder, **environment):
    with machine(folder, **environment) as run:
        yield lambda *overrides: run("nprocs=1", SMALL, *overrides)


@pytest.fixture(scope="module")
def npu(tmp_path_factory):
    yield from alone(tmp_path_factory.mktemp("910B"))


@pytest.fixture(scope="module")
def old_npu(tmp_path_factory):
    yield from alone(tmp_path_factory.mktemp("910A"), PRETEND_CHIP="910A")


@pytest.fixture
def data(npz):
    arrays = clients_of(SIZES)
    return npz(**arrays, x_test=-arrays["x"], y_test=arrays["y"])


def distance(one, other):
    return sum((one.weights[name] - weight).square().sum() for name, weight in other.weights.items()).sqrt()


def counts(result):
    return json.loads((result.path / "counts.json").read_text())[-1]


@pytest.mark.parametrize(
    ("model", "precision"), [("Plain", O1), ("Plain", O2), ("Recurrent", ""), ("Recurrent", O2)], ids=str
)
def test_moons_term_acts_on_the_copy_that_apex_trains_and_on_an_lstm(run, npu, data, model, precision):
    common = data, custom(model), "local.lr=0.2 algorithm=moon"
    moon, fedavg = (run(SMALL, *common, f"engine=serial algorithm.mu={mu}") for mu in (5, 0))
    assert distance(npu(*common, "algorithm.mu=5", precision), moon) < 0.05 * distance(fedavg, moon)


@pytest.mark.parametrize("precision", [O1, O2], ids=["O1", "O2"])
@pytest.mark.parametrize("algorithm", ["ditto", "fedrep", "scaffold", "feddyn", "fedpac", "fedgkt"])
def test_methods_that_train_from_several_sets_of_weights_keep_their_maths_under_apex(
    run, npu, data, algorithm, precision
):
    common = data, some(algorithm), "local.momentum=0"
    assert_close(npu(*common, precision), run(SMALL, *common, "engine=serial"), 3e-3)


def test_a_stacked_lstm_trains_the_weights_that_it_is_given(run, npu, data):
    common = data, custom("Recurrent"), "engine=stacked pack_size=2"
    assert_close(npu(*common), run(SMALL, *common))


@pytest.mark.parametrize("precision", ["precision=fp16", "precision=bf16 engine=lanes", O1, O2])
def test_an_lstm_computes_in_float32_under_mixed_precision(run, npu, data, precision):
    common = data, custom("Recurrent")
    assert_close(npu(*common, precision), run(SMALL, *common, "engine=serial"), 5e-3)


@pytest.mark.parametrize("precision", ["engine=serial", O1], ids=["fp32", "O1"])
def test_a_weight_that_two_layers_share_stays_tied(run, npu, data, precision):
    common = data, custom("FrozenAndTied")
    assert_close(npu(*common, precision), run(SMALL, *common, "engine=serial"), 5e-5)


def test_apex_o1_patches_torch_once_and_casts_in_no_later_job(run, npu, data):
    assert [counts(npu(data, O1, COUNT))["patches"] for _ in range(2)] == [1, 1]
    assert_close(npu(data, "engine=serial"), run(SMALL, data, "engine=serial"))


def test_a_910a_adds_up_updates_that_float16_would_lose(run, old_npu, data):
    """Each client's update is scaled by 1e-9, and their mean by 1e9."""
    common = data, "model=linear attack=scale attack.fraction=1 attack.scale=1e-9 server.lr=1e9"
    expected = run(SMALL, *common)
    assert distance(old_npu(*common), expected) < 0.01 * distance(run(*common, "rounds=0"), expected)


def test_a_910a_compiles_no_operator_for_a_new_shape(old_npu, data):
    assert "compiled" not in counts(old_npu(data, COUNT))


def test_top_k_keeps_to_documented_operators_and_the_cpus_choice(run, npu, data):
    common = data, "compression=topk compression.fraction=0.1 engine=serial pack_size=2"
    assert_close(npu(*common), run(SMALL, *common))


def test_a_process_that_began_without_determinism_refuses_it(npu, data):
    npu(data)
    with pytest.raises(RunError, match="Ascend keeps a process's first setting"):
        npu(data, "deterministic=true")


def test_a_sweep_may_change_the_devices_and_determinism(npu, data):
    first, moved, strict = (
        npu(data, "nprocs=2 pack_size=2 engine=serial", more)
        for more in ("device_list=[0,1]", "device_list=[0,2]", "deterministic=true")
    )
    assert "rank 1 on npu:2" in moved.log
    assert first.model_bytes == moved.model_bytes == strict.model_bytes


def test_visible_npus_must_ascend(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "10,2")
    with pytest.raises(ConfigError, match="in ascending order"):
        Devices.find("npu", None, Notes())
