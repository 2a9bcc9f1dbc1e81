"""Captured steps and lanes, on a pretend GPU whose graphs have CUDA's rules."""

import numpy as np
import pretend_gpu
import pretend_streams
import pytest
import torch
from cases import DIGITS, UNDER_DDP, on_both_engines, with_random_layers
from conftest import COMPONENTS, clients_of, custom, some

from simulator.cli import doctor
from simulator.cli.main import main
from simulator.config.config import GROUPS
from simulator.engine.stacked import capturing
from simulator.engine.stacked.trainer import StackedTrainer
from simulator.errors import ConfigError, Diverged, RunError
from simulator.federation import packing
from simulator.job import execution
from simulator.runtime.platforms import PLATFORMS

WITH_CLIENTS = [name for name in GROUPS["algorithm"] if name != "centralized"]
ENGINES = ["stacked", "lanes"]
# Between them: a proximal term, corrections, a loss with extras, personal layers and a server that trains.
SOME = ["fedprox", "scaffold", "moon", "fedpac", "fedgkt"]
SIZES = [1, 3, 4, 5, 9, 14, 19, 16]
SMALL = "rounds=4 local.batch_size=4 schedule=cosine pack_size=8 clients_per_round=7"
# The cohort changes in size, and the rate in every round.
CHANGING = f"{DIGITS} pack_size=5"


@pytest.fixture
def data(npz):
    return npz(**clients_of(SIZES))


def assert_close(found, expected, tolerance=2e-5):
    both = ([(each.path / "model.safetensors").exists() and each.weights, each.personal] for each in (found, expected))
    torch.testing.assert_close(*both, atol=tolerance, rtol=0)
    losses = ([row["train/loss"] for row in each.metrics] for each in (found, expected))
    assert next(losses) == pytest.approx(next(losses), abs=10 * tolerance)


ON_LANES = ("fedavg", "scaffold", "moon", "fedpac", "fedsam", "heterofl", "custom")


def refusals(result):
    return [line for line in result.log.splitlines() if "not capturing" in line]


@pytest.mark.parametrize(("name", "engine"), on_both_engines(WITH_CLIENTS, "stacked", "lanes", ON_LANES))
def test_every_algorithm_is_replayed_and_agrees_with_the_serial_engine(shared_run, on_gpu, name, engine):
    # Each lane captures graphs of its own, which is what takes the time.
    found = on_gpu(CHANGING, some(name), f"engine={engine} capture=true", "pack_size=2" if engine == "lanes" else "")
    assert found.summary["capture"] is True
    assert found.summary["replayed_steps"] > 0.3
    assert_close(found, shared_run(DIGITS, some(name), "engine=serial"))


@pytest.mark.parametrize("name", SOME)
def test_a_captured_run_resumes_exactly_and_on_any_ranks(on_gpu, few_digits, name):
    common = few_digits, some(name), with_random_layers(name), "pack_size=5 capture=true schedule.rounds=4"
    whole, part = on_gpu(*common, "rounds=4"), on_gpu(*common, "rounds=2", nprocs=1 if name in UNDER_DDP else 2)
    assert whole.summary["capture"] is True
    assert on_gpu("resume=true rounds=4", folder=part.path).outcome == whole.outcome


def test_lanes_resume_exactly_and_on_any_ranks(on_gpu, few_digits):
    common = few_digits, some("fedprox"), with_random_layers("fedprox")
    common += ("engine=lanes pack_size=3 capture=true schedule.rounds=4",)
    whole, part = on_gpu(*common, "rounds=4"), on_gpu(*common, "rounds=2", nprocs=2)
    assert on_gpu("resume=true rounds=4", folder=part.path).outcome == whole.outcome


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("Plain", "algorithm=fedprox local.weight_decay=0.1 local.label_smoothing=0.1"),
        ("Plain", "local.weight_decay=0.1 local.batch_size=1000"),
        ("Normed", "algorithm=fedprox local.momentum=0.8 local.weight_decay=0.01 local.accumulate=2"),
        ("Normed", "algorithm=fedprox local.momentum=0.8 local.nesterov=true local.clip=0.3 local.steps=5"),
        ("Plain", "local.optimizer=adam local.amsgrad=true local.lr=0.01 local.weight_decay=0.1"),
        ("FrozenAndTied", "local.optimizer=adamw local.lr=0.01 local.weight_decay=0.1 local.epochs=2"),
        ("Centring", "local.momentum=0.5 local.epochs=2 algorithm=scaffold"),
        ("Remembering", "local.accumulate=2"),
        ("Recurrent", ""),
        ("Convolutional", "data.augment=[resized_crop,crop,flip,blur,erase,mixup] data.crop_padding=1"),
    ],
)
def test_every_local_option_is_captured(run, on_gpu, npz, engine, model, options):
    common = npz(**clients_of(SIZES, (2, 8, 8) if model == "Convolutional" else (6,))), SMALL, custom(model), options
    found = on_gpu(*common, f"engine={engine} capture=true", "pack_size=3" if engine == "lanes" else "")
    assert found.summary["replayed_steps"] > 0.25
    assert_close(found, run(*common, "engine=serial"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16 precision.loss_scale=64"])
def test_mixed_precision_is_captured(run, on_gpu, npz, engine, precision):
    arrays = clients_of(SIZES)
    arrays["x"][arrays["client"] == 5] *= 300 if precision == "fp16" else 1
    common = npz(**arrays), SMALL, f"model=linear local.lr=1e-4 local.momentum=0.5 precision={precision}"
    found, expected = on_gpu(*common, f"engine={engine} capture=true"), run(*common, "engine=serial")
    assert found.summary["capture"] is True
    skipped = [[row.get("train/skipped_steps", 0) for row in each.metrics] for each in (found, expected)]
    assert skipped[0] == skipped[1]
    assert any(skipped[0]) == (precision == "fp16")
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("parts", COMPONENTS)
def test_the_parts_give_the_same_result_when_read_back_late(run, on_gpu, data, parts):
    assert_close(on_gpu(data, SMALL, parts, "pack_size=3"), run(data, SMALL, parts, "engine=serial"))


def test_text_detection_is_captured(run, on_gpu):
    common = "+experiment=ctpn data.scenes=20 data.height=64 data.width=64 model.width=2 model.hidden=2 rounds=2"
    common += " partition.clients=2 data.augment=[scale,flip] local.optimizer=sgd local.batch_size=2"
    assert_close(on_gpu(common, "capture=true"), run(common, "engine=serial"), 1e-4)


def test_data_that_stays_on_the_host_is_captured(run, on_gpu, npz, monkeypatch):
    monkeypatch.setattr(pretend_gpu.PretendGpu, "keeps", lambda *_: False)
    common = npz(**clients_of(SIZES, (2, 8, 8))), SMALL, custom("Convolutional"), "data.augment=[flip,mixup]"
    assert_close(on_gpu(*common, "capture=true"), run(*common, "engine=serial"))


def test_the_fedprox_preset_trains_by_replays_by_default(on_gpu):
    result = on_gpu("+experiment=fedprox rounds=15")
    assert (result.summary["engine"], result.summary["capture"], refusals(result)) == ("stacked", True, [])
    assert result.summary["replayed_steps"] > 0.9
    assert result.config["capture"] == "auto"


@pytest.mark.parametrize("engine", ENGINES)
def test_whether_a_step_is_replayed_changes_no_bit(on_gpu, data, monkeypatch, engine):
    common = data, SMALL, custom("NormedWithDropout"), f"local.optimizer=adam engine={engine}"
    replayed = on_gpu(*common)
    monkeypatch.setattr(capturing, "MOST_GRAPHS", 0)
    called = on_gpu(*common)
    assert (replayed.summary["capture"], called.summary["capture"]) == (True, False)
    assert replayed.outcome == called.outcome


def test_graphs_are_few_however_long_the_run(on_gpu, npz, monkeypatch):
    captures = []
    monkeypatch.setattr(pretend_streams.Graph, "pool", lambda graph: captures.append(graph))
    on_gpu(npz(**clients_of(range(1, 60))), "rounds=25 clients_per_round=16 pack_size=16 local.batch_size=8")
    assert 0 < len(captures) <= 10  # Five widths, with and without padding.


def falls_back(on_gpu, common, reason, **how):
    found = on_gpu(*common, **how)
    (line,) = refusals(found)
    assert reason in line
    with pytest.raises(ConfigError, match="capture=true: can't capture the local step"):
        on_gpu(*common, "capture=true", **how)
    return found


def test_a_rate_that_changes_late_and_little_is_followed(run, on_gpu, data):
    common = data, SMALL, "rounds=8 schedule=step schedule.every=6 schedule.gamma=0.999"
    assert_close(on_gpu(*common, "capture=true"), run(*common, "engine=serial"), 1e-6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("how", ["closure", "number"])
def test_a_loss_that_closes_over_last_rounds_value_is_recorded_anew(run, on_gpu, data, engine, how):
    common = data, SMALL, f"algorithm=custom algorithm._target_=methods.Distilling +algorithm.how={how}"
    common += (f"+algorithm.since=7 rounds=8 schedule=constant engine={engine}",)
    found, expected = on_gpu(*common, "capture=true"), run(*common, "engine=serial")
    assert found.summary["replayed_steps"] > 0.3
    assert_close(found, expected)
    assert_close(run(*common), expected)


@pytest.mark.parametrize("how", ["extras", "in_place"])
def test_a_users_loss_is_replayed_on_fresh_values(run, on_gpu, data, how):
    common = data, SMALL, "algorithm=custom algorithm._target_=methods.Distilling", f"+algorithm.how={how}"
    found = on_gpu(*common, "capture=true")
    assert found.summary["replayed_steps"] > 0.7
    assert_close(found, run(*common, "engine=serial"))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("Misbehaving +model.how=attribute", "changes the Python value steps"),
        ("Misbehaving +model.how=global", "changes the Python value Misbehaving.calls"),
        ("Misbehaving +model.how=list", "in tolist"),
        ("Branching", "needs a tensor's values in Python"),
        ("Normed +model.momentum=null", "needs a tensor's values in Python"),
    ],
)
def test_a_forward_that_no_graph_can_hold_trains_serially_or_is_called_in_its_lanes(run, on_gpu, data, model, reason):
    common = data, SMALL, custom(model)
    found, expected = falls_back(on_gpu, (*common, "engine=lanes"), reason), run(*common, "engine=serial")
    assert (found.summary["engine"], found.summary["routes"]) == ("lanes", {"called": 1})
    assert_close(found, expected)
    assert on_gpu(*common).summary["engine"] == "serial"


def test_a_draw_on_the_host_is_never_frozen(on_gpu, data):
    common = data, SMALL, custom("Noisy"), "engine=lanes"
    found = falls_back(on_gpu, common, "draws random numbers outside torch")
    assert found.outcome == on_gpu(*common, "capture=false").outcome


@pytest.mark.parametrize(
    ("fault", "reason"), [("capture", "failed to capture"), ("replay", "failed to replay"), ("wrong", "differs")]
)
def test_a_faulty_device_costs_only_speed(on_gpu, data, fault, reason):
    common = data, SMALL, custom("NormedWithDropout")
    assert falls_back(on_gpu, common, reason, fault=fault).outcome == on_gpu(*common).outcome


def test_every_ranks_reason_is_logged_once(on_gpu, data):
    assert len(refusals(on_gpu(data, SMALL, custom("Branching"), "pack_size=4 engine=lanes", nprocs=2))) == 1


@pytest.mark.parametrize("model", ["Hooked", "Aliasing", "Damping", "Recurrent", "Misbehaving +model.how=literal"])
def test_hooks_aliases_recurrent_layers_and_literals_are_stacked_and_captured(run, on_gpu, data, model):
    found = on_gpu(data, SMALL, custom(model))
    assert (found.summary["engine"], found.summary["capture"]) == ("stacked", True)
    assert_close(found, run(data, SMALL, custom(model), "engine=serial"))


def test_a_step_that_keeps_the_device_busy_takes_lanes(on_gpu, data, monkeypatch):
    monkeypatch.setattr(execution, "BUSY_PRODUCTS", 100)
    assert [on_gpu(data, SMALL).summary[key] for key in ("engine", "capture")] == ["lanes", True]


def test_lanes_need_no_accelerator_and_take_any_number_of_clients(run, npz):
    common = (
        npz(**clients_of(np.arange(40) % 9 + 1)),
        custom("Normed"),
        "rounds=2 local.batch_size=4 local.momentum=0.5",
    )
    found = run(*common, "engine=lanes pack_size=40")
    assert (found.summary["engine"], found.summary["capture"]) == ("lanes", False)
    assert_close(found, run(*common, "engine=serial"))


@pytest.mark.parametrize("setting", ["engine=serial", "local.fused=true", "algorithm=centralized"])
def test_a_torch_optimiser_is_not_captured(on_gpu, data, setting):
    found = on_gpu(data, "rounds=1", setting)
    assert found.summary["capture"] is False
    assert len([line for line in found.log.splitlines() if line.startswith("not ")]) == 1
    with pytest.raises(ConfigError, match="capture=true: "):
        on_gpu(data, setting, "capture=true")


def test_capture_can_be_turned_off_and_is_refused_on_the_cpu(run, on_gpu, data):
    assert on_gpu(data, SMALL, "capture=false").outcome == run(data, SMALL, "kernels=false").outcome
    with pytest.raises(ConfigError, match="capture=true: the cpu has no graphs"):
        run(data, "capture=true")


def test_a_client_that_diverges_is_named_after_the_late_wait(on_gpu, npz):
    arrays = clients_of([8] * 4)
    arrays["x"][arrays["client"] == 2] *= 1e30
    with pytest.raises(Diverged, match="round 1: client 2 diverged"):
        on_gpu(npz(**arrays), "model=linear local.batch_size=4 local.lr=1e10 pack_size=2")


@pytest.mark.parametrize(("size", "advice"), [(8, "a pack of 8 clients. Try pack_size=4"), (1, "local.batch_size")])
def test_running_out_of_memory_names_what_to_lower(run, data, monkeypatch, size, advice):
    def fit(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(StackedTrainer, "fit", fit)
    with pytest.raises(RunError, match=advice):
        run(data, f"engine=stacked pack_size={size}")


@pytest.mark.parametrize(
    ("megabytes", "cohort", "ranks", "size"),
    [(1, 10, 1, 10), (1, 100, 8, 13), (1, 3, 8, 1), (100, 100, 1, 34), (100, 100, 2, 25), (9000, 10, 1, 1)],
)
def test_a_wide_pack_is_a_ranks_share_within_the_budget(megabytes, cohort, ranks, size):
    assert packing.wide_size(megabytes * 2**20, cohort, ranks) == size


def test_doctor_compares_captured_steps_with_uncaptured_ones(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "TRAININGS", {})
    monkeypatch.setitem(PLATFORMS, "cpu", pretend_gpu.PretendGpu())
    assert main(["doctor", "device=cpu", "nprocs=1"]) == 0
    assert capsys.readouterr().out.count("differs from capture=false") == 3
    monkeypatch.setattr(pretend_streams.state, "fault", "wrong")
    assert main(["doctor", "device=cpu", "nprocs=1"]) == 1
    assert "FAILED   captured steps" in capsys.readouterr().out


def test_a_value_that_an_algorithm_changes_is_never_replayed_stale(run, on_gpu, npz):
    annealing = "rounds=8 algorithm=custom algorithm._target_=nets.Annealing"
    common = npz(**clients_of(SIZES)), SMALL, custom("Annealed"), annealing
    for found in (on_gpu(*common, "capture=true"), run(*common)):
        assert found.summary["engine"] == "stacked"
        assert_close(found, run(*common, "engine=serial"))


def test_a_loss_that_writes_to_a_tensor_of_its_own_is_called_once_a_step(on_gpu, npz):
    common = npz(**clients_of(SIZES)), "rounds=2 local.batch_size=4 engine=lanes algorithm=custom"
    found = falls_back(on_gpu, (*common, "algorithm._target_=methods.Tallying"), "a tensor that is not the model's")
    assert [row["seen"] for row in found.metrics] == [sum(SIZES)] * 2


@pytest.mark.parametrize("engine", ENGINES)
def test_dropout_inside_a_recurrent_layer_is_captured(on_gpu, npz, engine):
    found = on_gpu(npz(**clients_of(SIZES)), SMALL, custom("RecurrentWithDropout"), f"engine={engine} capture=true")
    assert found.summary["capture"] is True
