"""CUDA: on real GPUs with `make test-gpu`, and on the stand-in with `make test-gpu-standin`."""

import functools
import gc
import importlib
import itertools
import json
import operator
import sys
import warnings

import pytest
import torch
from cases import WITHOUT_GLOBAL_MODEL
from conftest import COMPONENTS, STATEFUL, Run, clients_of, custom, some
from recurrent_nets import LAYERS
from sweeping import mishaps

import simulator
from simulator.cli.commands import train
from simulator.cli.launchers import Spawning
from simulator.cli.main import configure, main
from simulator.config.config import GROUPS
from simulator.runs.writer import RunWriter
from simulator.runtime.platforms import PLATFORMS
from simulator.runtime.spawn import LocalRanks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each of two ranks")
# cuDNN would copy the weights into one block at every call.
flat_weights = pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")

ENGINES = ["stacked", "lanes", "serial"]
SIZES = [3, 4, 9, 14, 5, 8, 16, 7]
SMALL = "rounds=3 algorithm=fedprox local.batch_size=4 local.momentum=0.5 local.weight_decay=0.01 pack_size=4"
SHAPES = {"Plain": (6,), "Normed": (6,), "Convolutional": (2, 8, 8)}
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 5e-3}


def hardware(what):
    return pytest.mark.skipif("pretend_cuda" in sys.modules, reason=f"the stand-in has no {what}")


def thinned(*axes, one_in):
    """One in so many of the combinations of the axes' values, taken along diagonals."""
    return [
        pytest.param(*map(operator.getitem, map(list, axes), places))
        for places in itertools.product(*(range(len(axis)) for axis in axes))
        if sum(places) % one_in == 0
    ]


def recurrent(mode, more=""):
    return f"model=custom model._target_=recurrent_nets.Recurrent +model.mode={mode} {more}"


def skip_without_bf16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")


def waits_in(work):
    """How often the host waits for the device."""
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        # The debug mode overlooks these.
        for owner in (torch.cuda, torch.cuda.Event):
            patch.setattr(owner, "synchronize", announced(owner.synchronize))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def announced(wait):
    def announce(*arguments):
        warnings.warn("called a synchronizing function", stacklevel=2)
        wait(*arguments)

    return announce


@pytest.fixture(scope="module", autouse=True)
def quicker_collections():
    """Each run that captures collects garbage first, and would sweep all the modules that determinism imports."""
    importlib.import_module("torch._dynamo")
    gc.collect()
    gc.freeze()


@pytest.fixture
def gpu(tmp_path):
    numbers = itertools.count()

    def gpu(*overrides, nprocs=1, folder=None):
        path = folder or tmp_path / f"gpu{next(numbers)}"
        arguments = ["device=cuda", "deterministic=true", *" ".join(overrides).split(), f"nprocs={nprocs}"]
        train(Spawning(ranks), *configure([*arguments, f"run_dir={path}"]).values())
        return Run(path)

    with LocalRanks() as ranks:
        yield gpu


# The rules that the other tests rely on, and that the stand-in must therefore have.

WAITING = {
    "item": lambda x: x.sum().item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "mask": lambda x: x[x > 0],
    "list of places": lambda x: x[[0, 1]],
    "nonzero": lambda x: x.nonzero(),
}


@pytest.mark.parametrize("wait", WAITING.values(), ids=WAITING)
def test_the_device_notices_a_wait_and_refuses_it_in_a_capture(wait):
    x = torch.ones(2, device="cuda")
    assert waits_in(lambda: wait(x)) > 0 == waits_in(lambda: x * 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    (stream := PLATFORMS["cuda"].stream(x.device)).fork()
    with stream.current(), pytest.raises(RuntimeError, match="captur"):
        stream.capture(lambda: wait(x))
    stream.join()


def test_the_device_has_its_own_memory_generator_and_autocast():
    gc.collect()
    held, draws = torch.cuda.memory_allocated(), torch.get_rng_state()
    x = torch.rand(32, 32, device="cuda") + 1
    assert torch.cuda.memory_allocated() == held + 4096
    assert torch.equal(torch.get_rng_state(), draws)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(32)
    with torch.autocast("cuda"):
        assert [(x @ x).dtype, (x @ x).softmax(1).dtype] == [torch.float16, torch.float32]


# Training.


@pytest.mark.parametrize(("engine", "name", "precision"), thinned(ENGINES, SHAPES, TOLERANCES, one_in=3))
def test_each_engine_and_precision_gives_the_cpus_result(run, gpu, npz, engine, name, precision):
    if precision == "bf16":
        skip_without_bf16()
    common = npz(**clients_of(SIZES, SHAPES[name])), custom(name), SMALL, f"engine={engine}"
    found = gpu(*common, f"precision={precision}")
    assert "rank 0 on cuda:0" in found.log
    torch.testing.assert_close(found.weights, run(*common).weights, atol=TOLERANCES[precision], rtol=0)
    assert found.summary["capture"] == (engine != "serial"), found.log


@pytest.mark.parametrize(("name", "engine"), thinned(GROUPS["algorithm"], ENGINES, one_in=4))
def test_every_algorithm_gives_the_cpus_result(run, gpu, name, engine):
    common = (
        some(name),
        f"rounds=2 partition.clients=8 pack_size=4 engine={engine}",
        "data.augment=[crop,flip,erase,mixup]" * (name not in ("simclr", "simsiam", "fedgc")),
    )
    found, expected = (
        [name in WITHOUT_GLOBAL_MODEL or each.weights, each.personal] for each in (gpu(*common), run(*common))
    )
    assert found[0] is not True or found[1], "there is nothing to compare"
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("parts", COMPONENTS)
def test_the_parts_give_the_cpus_result(run, gpu, npz, parts):
    common = npz(**clients_of(SIZES)), SMALL, parts
    torch.testing.assert_close(gpu(*common).weights, run(*common).weights, atol=1e-3, rtol=0)


def test_text_detection_gives_the_cpus_loss(run, gpu):
    common = "+experiment=ctpn algorithm=centralized data.scenes=40 data.augment=[scale,flip] rounds=1"
    assert gpu(common).summary["test/loss"] == pytest.approx(run(common).summary["test/loss"], rel=0.02)


@pytest.mark.parametrize("algorithm", ["fedprox", "centralized"])
def test_the_fused_optimiser_has_the_same_maths(gpu, npz, algorithm):
    common = npz(**clients_of(SIZES)), custom("Plain"), f"rounds=2 algorithm={algorithm} local.optimizer=adamw"
    torch.testing.assert_close(gpu(*common, "local.fused=true").weights, gpu(*common).weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "case",
    [
        "model.dropout=0.2 engine=serial",
        "model=lenet5 engine=stacked precision=fp16",
    ],
)
def test_a_deterministic_run_repeats_and_resumes_exactly(gpu, case):
    common = "partition.clients=16 schedule.rounds=4 local.lr=0.01", case
    whole, part = gpu(*common, "rounds=4"), gpu(*common, "rounds=2")
    assert gpu("resume=true rounds=4", folder=part.path).outcome == whole.outcome


def test_an_overflow_stays_with_its_client(gpu, npz):
    arrays = clients_of([8] * 4, (1, 8, 8))
    arrays["x"][arrays["client"] == 1] *= 1e7
    result = gpu(npz(**arrays), "model=lenet5 precision=fp16 engine=stacked pack_size=4 local.batch_size=4 rounds=1")
    assert result.metrics[0]["train/skipped_steps"] == 2


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", SHAPES)
def test_no_stacked_step_waits_for_the_gpu(gpu, npz, name, precision):
    """So in round 3, which has no audit, three times the steps bring not one wait more."""
    common = npz(**clients_of(SIZES, SHAPES[name])), custom(name), SMALL, "engine=stacked capture=false"
    common += (f"deterministic=false precision={precision}",)
    gpu(*common, "rounds=1")  # The first run may also set things up.

    def waits_in_round_3(epochs):
        two, three = (waits_in(functools.partial(gpu, *common, f"local.epochs={epochs} rounds={n}")) for n in (2, 3))
        return three - two

    assert waits_in_round_3(3) == waits_in_round_3(1) > 0


@pytest.mark.parametrize(
    ("name", "deterministic"),
    thinned([name for name in GROUPS["algorithm"] if name != "centralized"], ["true", "false"], one_in=8),
)
def test_every_algorithm_is_captured(gpu, name, deterministic):
    common = f"rounds=4 partition.clients=8 pack_size=8 schedule=cosine deterministic={deterministic} capture=true"
    assert gpu(some(name), common).summary["replayed_steps"] > 0.5


@pytest.mark.parametrize("engine", ["stacked", "lanes"])
@pytest.mark.parametrize("name", ["NormedWithDropout", "Recurrent"])
def test_whether_a_step_is_replayed_changes_no_bit(gpu, npz, monkeypatch, engine, name):
    class Unavailable(torch.cuda.CUDAGraph):
        def capture_begin(self, *args, **kwargs):
            raise RuntimeError("there are no graphs")

    common = npz(**clients_of(SIZES)), custom(name), SMALL, f"engine={engine}"
    replayed = gpu(*common, "capture=true")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Unavailable)
    called = gpu(*common)
    assert replayed.summary["replayed_steps"] > 0 == called.summary["replayed_steps"]
    assert replayed.outcome == called.outcome


@pytest.mark.parametrize("model", ["Branching", "Misbehaving +model.how=list"])
def test_what_cannot_be_captured_falls_back(run, gpu, npz, model):
    found = gpu(*(common := (npz(**clients_of(SIZES)), custom(model), SMALL, "engine=lanes")))
    assert "not capturing the local step" in found.log
    torch.testing.assert_close(found.weights, run(*common).weights, atol=1e-4, rtol=0)


def test_a_failed_capture_is_survived(gpu, npz, monkeypatch):
    """The device itself refuses, after the whole step; dropout then needs a generator that still works."""

    class Waiting(torch.cuda.CUDAGraph):
        def capture_end(self):
            try:
                torch.ones((), device="cuda").item()
            finally:
                super().capture_end()

    common = npz(**clients_of(SIZES)), custom("NormedWithDropout"), SMALL
    expected = gpu(*common)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Waiting)
    found = gpu(*common)
    assert "failed to capture" in found.log
    assert found.outcome == expected.outcome


@pytest.mark.parametrize("engine", ["stacked", "lanes"])
def test_attention_is_captured(run, gpu, npz, engine):
    arrays = clients_of(SIZES) | {"x": torch.randint(7, (sum(SIZES), 5), generator=torch.manual_seed(0)).numpy()}
    common = npz(**arrays), custom("Attending"), SMALL, f"engine={engine}"
    torch.testing.assert_close(gpu(*common, "capture=true").weights, run(*common).weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_casts_a_stack_as_it_does_one_client(gpu, npz, precision):
    if precision == "bf16":
        skip_without_bf16()
    common = npz(**clients_of(SIZES)), SMALL, "model=custom model._target_=odd_parts.Rotary"
    common += (f"precision={precision} task=classification task.class_weights=balanced",)
    found, expected = (gpu(*common, f"engine={engine}") for engine in ("stacked", "serial"))
    assert found.summary["capture"] is True
    torch.testing.assert_close(found.weights, expected.weights, atol=TOLERANCES[precision] / 10, rtol=0)


def gpt2(masks):
    import transformers

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 7, "n_positions": 5, "n_embd": 8, "n_layer": 1, "n_head": 2}
            self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

        def forward(self, ids):
            return self.model(ids, attention_mask=(ids > 0).long() if masks else None).logits[:, -1]

    return Classifier()


@pytest.mark.parametrize("masks", [False, True])
def test_a_hugging_face_causal_model_is_captured(gpu, npz, masks):
    pytest.importorskip("transformers")
    arrays = clients_of(SIZES) | {"x": torch.randint(7, (sum(SIZES), 5), generator=torch.manual_seed(0)).numpy()}
    found = gpu(
        npz(**arrays), f"model=custom model._target_={__name__}.gpt2 +model.masks={masks}", SMALL, "capture=true"
    )
    assert (found.summary["engine"], found.summary["replayed_steps"] > 0.5) == ("stacked", True)


@flat_weights
@pytest.mark.parametrize(("mode", "engine"), thinned(LAYERS, ENGINES, one_in=2))
def test_bf16_keeps_a_recurrent_layers_small_gradients(run, gpu, npz, mode, engine):
    """In float16 they would be zero, and bf16 has no loss scale."""
    skip_without_bf16()
    common = npz(**clients_of([8, 8])), recurrent(mode, "+model.gain=1e-9"), "rounds=1 local.batch_size=2 local.lr=1e8"
    first, expected, found = (
        each.weights["rnn.weight_hh_l0"]
        for each in (run(*common, "rounds=0"), run(*common), gpu(*common, f"precision=bf16 engine={engine}"))
    )
    assert (found - expected).norm() < 0.05 * (expected - first).norm()


@flat_weights
@pytest.mark.parametrize("algorithm", ["fedavg", "centralized"])
def test_the_fused_optimiser_leaves_a_recurrent_layers_weights_in_one_block(run, gpu, npz, algorithm):
    common = npz(**clients_of(SIZES)), recurrent("LSTM"), f"rounds=2 algorithm={algorithm} local.momentum=0.5"
    torch.testing.assert_close(gpu(*common, "local.fused=true").weights, run(*common).weights, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:dropout option adds dropout after all but last")
def test_a_one_layer_lstm_with_dropout_fails_no_capture(run, gpu, npz):
    """It drops nothing, yet cuDNN seeds its dropout by reading a value."""
    common = npz(**clients_of(SIZES)), recurrent("LSTM", "+model.dropout=0.2"), SMALL
    found = gpu(*common)
    torch.testing.assert_close(found.weights, run(*common).weights, atol=1e-4, rtol=0)
    assert "failed to capture" not in found.log


@pytest.mark.parametrize(("more", "algorithm"), [("+model.flattens=true", "fedavg"), ("", "moon")])
def test_a_step_that_flattens_a_recurrent_layer_is_captured(run, gpu, npz, more, algorithm):
    common = npz(**clients_of(SIZES)), recurrent("LSTM", more), SMALL, f"algorithm={algorithm} rounds=4"
    found = gpu(*common)
    torch.testing.assert_close(found.weights, run(*common).weights, atol=1e-4, rtol=0)
    assert found.summary["replayed_steps"] > 0.5, found.log


def test_a_sweeps_failed_job_frees_its_memory(npz, tmp_path, monkeypatch):
    held, begin = [], RunWriter.__init__

    def measuring(*args, **kwargs):
        held.append(torch.cuda.memory_allocated())
        begin(*args, **kwargs)

    monkeypatch.setattr(RunWriter, "__init__", measuring)
    data = npz(**clients_of([64] * 8, (1024,)))  # 2 MiB
    words = f"-m device=cuda nprocs=1 sweep.parallel=1 seed=0,1,2,3 {mishaps('raise')} run_dir={tmp_path}/sweep"
    assert main([*words.split(), *data.split(), "model=linear", "rounds=3", "capture=false"]) == 1
    assert len(held) == 4
    assert held[3] < held[1] + 2**20  # The first job also sets the libraries up.


def test_jobs_side_by_side_share_the_gpu(gpu, npz, tmp_path):
    common = npz(**clients_of(SIZES)), custom("NormedWithDropout"), SMALL
    words = f"-m device=cuda deterministic=true sweep.parallel=2 seed=0,1 run_dir={tmp_path}/sweep"
    assert main(" ".join([words, *common]).split()) == 0
    assert Run(tmp_path / "sweep/seed=1").outcome == gpu(*common, "seed=1").outcome


def test_a_run_from_python_leaves_cudnns_flags_alone(npz, tmp_path):
    cudnn = torch.backends.cudnn
    with cudnn.flags(enabled=True, benchmark=True, deterministic=False, allow_tf32=True):
        simulator.run(f"device=cuda deterministic=true {npz(**clients_of(SIZES))} rounds=1 run_dir={tmp_path}/run")
        assert (cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32) == (True, False, True)


def test_device_memory_is_flat(gpu, monkeypatch):
    held, rounds = [], 40
    monkeypatch.setattr(RunWriter, "round", lambda *_: held.append(torch.cuda.memory_allocated()))
    gpu(f"partition.clients=4 local.batch_size=256 rounds={rounds} eval.every=0 deterministic=false")
    assert max(held[rounds // 2 :]) <= max(held[: rounds // 2]) + 2**20 * rounds / 1000


@hardware("kernels for a profiler to see")
def test_the_profile_shows_kernels(gpu):
    events = json.loads((gpu("rounds=2 profile=true").path / "profile/rank0.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


def test_doctor_passes():
    assert main(["doctor", "device=cuda"]) == 0


@hardware("NCCL")
def test_nccl_adds_int64(tmp_path):
    """On one rank, so that a machine with one GPU loads NCCL too."""
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.distributed.all_reduce(values := torch.tensor([2**60 + 1], device="cuda"))
        assert values.item() == 2**60 + 1
    finally:
        torch.distributed.destroy_process_group()


@two_gpus
@pytest.mark.parametrize("engine", ENGINES)
def test_two_gpus_give_the_bits_of_one(gpu, engine):
    common = f"{STATEFUL} model=lenet5 partition.clients=16 pack_size=4 rounds=3 engine={engine}"
    assert gpu(common, "device_list=[1,0]", nprocs=2).outcome == gpu(common).outcome


@two_gpus
def test_ddp_on_two_gpus_matches_one(gpu):
    common = "algorithm=centralized rounds=2 local.accumulate=2"
    torch.testing.assert_close(gpu(common, nprocs=2).weights, gpu(common).weights, atol=1e-4, rtol=0)
