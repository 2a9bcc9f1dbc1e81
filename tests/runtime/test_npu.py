"""The Ascend path, on the strict stand-ins for torch-npu and Apex in standins/."""

import json
import os
import re
import subprocess
import sys

import pytest
from cases import WITH_ADAPTERS, WITHOUT_LABELS
from commands import LAUNCH, Command
from conftest import COMPONENTS, STATEFUL, Run, clients_of, custom, some
from pretend_npu import PATH, SIZES, SMALL, assert_close, machine, needs_python_devices

from simulator.config.config import GROUPS
from simulator.errors import RunError

pytestmark = [needs_python_devices, pytest.mark.slow]

ADAMW = "local.optimizer=adamw local.momentum=0 local.lr=0.01 local.weight_decay=0.1 local.amsgrad=true"


@pytest.fixture(scope="module")
def npu(tmp_path_factory):
    with machine(tmp_path_factory.mktemp("910B")) as run:
        yield run


@pytest.fixture(scope="module")
def old_npu(tmp_path_factory):
    with machine(tmp_path_factory.mktemp("910A"), PRETEND_CHIP="910A") as run:
        yield run


@pytest.fixture
def data(npz):
    arrays = clients_of(SIZES)
    return npz(**arrays, x_test=-arrays["x"], y_test=arrays["y"])


# The methods that take the default model, and the engine that each must get. A loss of its own would need vmap.
ENGINES = dict.fromkeys(
    ["fedavg", "fedprox", "fednova", "scaffold", "feddyn", "fedbuff", "fedper", "fedrep", "ditto", "local"], "stacked"
) | dict.fromkeys(["moon", "fedpac", "fedgkt", "feddct", "centralized"], "serial")
ENGINES |= dict.fromkeys(["fedsam", "per_fedavg", "pfedme", "fedbabu", "qfedavg", "ifca", "gossip"], "stacked")
ENGINES |= dict.fromkeys(["hierarchical", "splitfed"], "stacked") | dict.fromkeys(
    ["fedlc", "fedproto", "heterofl"], "serial"
)
ENGINES |= dict.fromkeys(["apfl", "fedala", "fedrod", "lg_fedavg", "replay", "pseudo_label"], "stacked")
ENGINES |= {"vertical": "serial"}
OTHER_MODELS = {
    "feddf": (some("feddf"), "stacked"),
    **{
        name: (f"{custom('Adapted')} algorithm={name}", "serial" if name == "hetlora" else "stacked")
        for name in WITH_ADAPTERS
    },
    "stacked": (
        f"{custom('Plain')} pack_size=2 {ADAMW} local.clip=0.5 local.label_smoothing=0.1 algorithm=fedprox",
        "stacked",
    ),
    "client state": (
        f"{custom('Normed')} {STATEFUL} server.momentum=0.5 eval.metrics=[dissimilarity] data.normalize=true",
        "serial",
    ),
    "LSTM": (custom("Recurrent"), "serial"),
    "fedbn": (f"{custom('Normed')} algorithm=fedbn eval.finetune.epochs=1 partition.unseen=[1]", "serial"),
    "DDP": (f"{custom('Normed')} algorithm=centralized local.accumulate=2", "serial"),
    "scaffold": (COMPONENTS[0], "stacked"),
    "fedbuff": (COMPONENTS[1], "stacked"),
    "privacy": (COMPONENTS[2], "serial"),
}


def test_every_algorithm_is_run_on_the_device():
    with_other_models = re.findall(r"\balgorithm=(\w+)", " ".join(case for case, _ in OTHER_MODELS.values()))
    assert {*ENGINES, *with_other_models, *WITHOUT_LABELS} == set(GROUPS["algorithm"])


@pytest.mark.parametrize(("name", "engine"), ENGINES.items())
def test_an_algorithm_gives_the_cpus_result(run, npu, data, name, engine):
    common = data, SMALL, f"algorithm={name} pack_size=2 deterministic=true"
    common += ("algorithm.edges=2",) * (name == "hierarchical")
    found, expected = npu(*common), run(*common, f"engine={engine}", nprocs=2)
    assert found.summary["engine"] == engine
    assert_close(found, expected)
    for key in ("train/loss", "personal/accuracy"):
        assert found.summary[key] == pytest.approx(expected.summary[key], abs=1e-6)


def test_the_real_command_finds_the_devices_for_each_job_of_a_sweep(run, data, tmp_path):
    common = f"{data} {SMALL} pack_size=2 deterministic=true"
    overrides = f"-m {common} algorithm=fedavg,scaffold device=auto device_list=[2,0] run_dir=all"
    with Command(LAUNCH, overrides, tmp_path, {**PATH, "ASCEND_RT_VISIBLE_DEVICES": "1,2,3"}) as command:
        assert command.finish() == 0, command.err
    for name, device in [("fedavg", "npu:2 (Pretend910B #3)"), ("scaffold", "npu:0 (Pretend910B #1)")]:
        found = Run(tmp_path / f"all/algorithm={name}")
        assert f"rank 0 on {device}\n" in found.log
        assert_close(found, run(common, f"algorithm={name}"))


@pytest.mark.parametrize(("case", "engine"), OTHER_MODELS.values(), ids=OTHER_MODELS)
def test_other_models_and_options_give_the_cpus_result(run, npu, data, case, engine):
    found = npu(data, SMALL, case)
    assert found.summary["engine"] == engine
    assert_close(found, run(data, SMALL, case, f"engine={engine}", nprocs=2), 1e-5)


@pytest.mark.parametrize("name", [*WITHOUT_LABELS, "ctpn"])
def test_other_tasks_give_the_cpus_result(run, npu, npz, name):
    arrays = clients_of(SIZES, (3, 6, 6))
    case = (
        f"{npz(**arrays, x_test=-arrays['x'], y_test=arrays['y'])} {some(name)} probe.epochs=2"
        if name != "ctpn"
        else (
            "+experiment=ctpn_ddp data.scenes=10 data.height=64 data.width=64 model.width=2 model.hidden=2 "
            "data.augment=[scale,flip] task.recipe=ascend local.optimizer=sgd"
        )
    )
    assert_close(npu(case, SMALL), run(case, SMALL, "engine=serial", nprocs=2), 1e-5)


def test_images_of_bytes_and_convolutions_train_serially(run, npu, npz):
    arrays = clients_of(SIZES, (2, 8, 8))
    common = npz(**arrays | {"x": (arrays["x"] * 40 + 128).astype("uint8")}), SMALL, custom("Convolutional")
    common += ("data.augment=[crop,flip,erase,mixup] data.crop_padding=1",)
    found = npu(*common, "pack_size=2")
    assert "not stacking, since that needs torch.vmap here" in found.log
    assert_close(found, run(*common, "engine=serial pack_size=2"))


@pytest.mark.parametrize("algorithm", ["fedprox", "centralized"])
@pytest.mark.parametrize("optimizer", ["local.nesterov=true local.weight_decay=0.1", ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("local.fused=true", 1e-6),
        ("precision=apex precision.opt_level=O0 local.fused=true", 1e-6),
        ("precision=apex precision.opt_level=O1 precision.loss_scale=128", 3e-3),
        ("precision=apex precision.opt_level=O2 local.fused=true", 3e-3),
    ],
    ids=["fused", "O0", "O1", "O2"],
)
def test_fused_optimisers_and_apex_keep_the_maths(run, npu, data, algorithm, optimizer, precision, tolerance):
    """Stale master weights or optimiser state would show, since each rank trains one client after another."""
    common = data, SMALL, custom("Plain"), f"algorithm={algorithm} local.accumulate=2 local.clip=5", optimizer
    found = npu(*common, precision)
    assert found.summary["engine"] == "serial"
    assert_close(found, run(*common, "engine=serial", nprocs=2), tolerance)


@pytest.mark.parametrize("algorithm", ["fedpac", "fedgkt", "feddct"])
def test_methods_with_several_models_or_phases_run_under_apex(run, npu, data, algorithm):
    common = data, SMALL, f"algorithm={algorithm} seed=1"  # At seed 0, rounding tips one of FedDCT's ReLUs.
    found = npu(*common, "precision=apex precision.opt_level=O2 local.fused=true")
    assert_close(found, run(*common, "engine=serial", nprocs=2), 5e-3)


@pytest.mark.parametrize("algorithm", ["fedavg", "centralized"])
def test_apex_o2_resumes_exactly_and_across_precisions(npu, data, algorithm):
    common = data, SMALL, custom("Normed"), ADAMW, f"algorithm={algorithm} schedule.rounds=3"
    apex = "precision=apex precision.opt_level=O2 local.fused=true"
    part = npu(*common, apex, "rounds=1")
    assert npu("resume=true rounds=2", path=part.path).outcome == npu(*common, apex).outcome
    assert "precision was apex, now fp32" in npu("resume=true rounds=3 precision=fp32", path=part.path).log


def test_a_stacked_run_moves_to_apex_and_from_the_cpu(run, npu, data):
    part = run(data, SMALL, "rounds=1")
    assert part.summary["engine"] == "stacked"
    moved = npu("resume=true rounds=2 nprocs=auto precision=apex", path=part.path)
    assert moved.summary["engine"] == "serial"
    assert "device was cpu, now npu" in moved.log
    assert_close(moved, run(data, SMALL), 1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16 engine=stacked"])
def test_native_mixed_precision(run, npu, data, precision):
    found, full = npu(data, SMALL, f"pack_size=2 precision={precision}"), run(data, SMALL)
    assert found.summary["engine"] == ("serial" if precision == "fp16" else "stacked")
    assert found.model_bytes != full.model_bytes
    assert_close(found, full, 3e-3)


def counted(npu, npz, clients, overrides):
    """What the device was asked to do in a late round, which has no audit."""
    arrays = clients_of([8] * clients)
    common = "nprocs=1 rounds=7 local.batch_size=2 eval.every=0 callbacks.count._target_=methods.Counter"
    result = npu(npz(**arrays), common, overrides)
    before, after = json.loads((result.path / "counts.json").read_text())[-3:-1]
    return {key: after[key] - before.get(key, 0) for key in after}


@pytest.mark.parametrize(
    "case",
    [
        "capture=true",
        "capture=false",
        "capture=true algorithm=scaffold compression=qsgd",
        "engine=serial algorithm=fedper aggregator=median",
        "engine=stacked precision=fp16 privacy=gaussian privacy.noise_multiplier=1",
    ],
)
def test_a_round_waits_once_for_its_exchange_and_once_at_its_end(npu, npz, case):
    for clients, pack_size in ((4, 4), (24, 24), (24, 4)):
        assert counted(npu, npz, clients, f"pack_size={pack_size} {case}")["waits"] == 2


def test_a_captured_step_is_a_few_calls_however_many_clients_it_has(npu, npz):
    def calls_a_step(clients, capture):
        short, long = (counted(npu, npz, clients, f"local.steps={steps} capture={capture}") for steps in (2, 6))
        assert long.get("replays", 0) == (6 if capture == "true" else 0)
        return (long["launches"] - short["launches"]) / 4

    assert calls_a_step(4, "true") == calls_a_step(32, "true") < 20 < calls_a_step(32, "false") / 2


@pytest.mark.parametrize(("overrides", "size"), [("", 6), ("nprocs=1", 12), ("deterministic=true engine=stacked", 1)])
def test_each_rank_gets_one_wide_pack_unless_the_bits_must_be_the_same(npu, npz, overrides, size):
    result = npu(npz(**clients_of([4] * 12)), "rounds=1", overrides)
    assert (result.summary["engine"], result.summary["pack_size"]) == ("stacked", size)
    assert result.summary["capture"] is False


def test_the_profile_is_the_platforms_own(npu, data):
    result = npu(data, SMALL, "profile=true")
    assert json.loads((result.path / "profile/rank1.json").read_text())["profiler"] == "torch_npu"


@pytest.mark.parametrize(
    "case", ["precision=fp16", "precision=apex precision.opt_level=O2", "precision=fp16 algorithm=centralized"]
)
def test_a_910a_finds_an_overflow_by_its_flag_with_no_collective_in_local_steps(run, old_npu, npz, case):
    """The ranks take different numbers of steps, so a collective in one would hang."""
    arrays = clients_of([4, 40, 4])
    arrays["x"][arrays["client"] == 2] *= 300
    common = npz(**arrays), SMALL, "model=linear local.lr=1e-5 timeout=60"
    found = old_npu(*common, case)
    assert found.metrics[0]["train/skipped_steps"] > 0
    if case == "precision=fp16":
        assert_close(found, run(*common, case, "engine=serial"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision=bf16", r"precision=bf16: npu:3 \(Pretend910A #3\) has no bfloat16; use precision=fp16"),
        ("precision=fp16 engine=stacked", "reports an overflow for a whole pack"),
        ("precision=apex engine=stacked", "engine=stacked: Apex drives one model"),
        ("precision=apex device=cpu device_list=null", "on the CPU use precision=fp16"),
        ("device_list=[1,4]", "the visible npu devices are 0 to 3"),
        ("nprocs=3", r"each process needs a device, and there are \[3, 1\]"),
    ],
)
def test_what_the_device_cannot_do_is_refused(old_npu, data, overrides, message):
    with pytest.raises(RunError, match=message):
        old_npu(data, SMALL, overrides)


@pytest.mark.parametrize(
    ("device", "status", "message"), [("auto", 2, "doesn't load (ImportError: libhccl.so"), ("cpu", 0, "")]
)
def test_torch_npu_without_cann(tmp_path, device, status, message):
    """The plug-in is registered as the real one is, so a plain `import torch` fails."""
    (info := tmp_path / "torch_npu-2.12.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 2.12.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:npu.is_available\n")
    environment = {"PYTHONPATH": f"{PATH['PYTHONPATH']}{os.pathsep}{tmp_path}", "PRETEND_CHIP": "none"}
    if status:
        plain = subprocess.run(
            [sys.executable, "-c", "import torch"], env=os.environ | environment, capture_output=True
        )
        assert b"Failed to load the backend extension" in plain.stderr
    with Command(LAUNCH, f"rounds=1 nprocs=2 device={device}", tmp_path, environment) as command:
        assert command.finish() == status
    assert message in command.err
    assert "Traceback" not in command.err
