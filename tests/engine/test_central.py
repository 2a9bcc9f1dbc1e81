"""`algorithm=centralized`, under real DistributedDataParallel."""

import nets
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from commands import LAUNCH, Command
from conftest import Run, clients_of, custom

from simulator.errors import Diverged

CENTRAL = "algorithm=centralized local.batch_size=8"
ADAMW = "local.optimizer=adamw local.lr=0.01 local.weight_decay=0.1"


@pytest.mark.parametrize("nprocs", [1, 2, 3])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_any_ranks_match_a_plain_torch_loop(run, npz, tmp_path, nprocs, accumulate):
    """The last batch has one sample, so some ranks get none."""
    arrays, model = clients_of([41]), nets.Plain()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "first")
    result = run(
        f"{npz(**arrays)} {custom('Plain')} {CENTRAL} {ADAMW} local.shuffle=false local.accumulate={accumulate}",
        f"local.clip=0.3 rounds=3 schedule=cosine schedule.warmup=1 init_weights={tmp_path / 'first'}",
        nprocs=nprocs,
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=0.1), []
    for optimizer.param_groups[0]["lr"] in (0.005, 0.01, 0.005):
        losses.append(0)
        for x, y in zip(*(torch.from_numpy(arrays[key]).split(8 * accumulate) for key in "xy"), strict=True):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            losses[-1] += loss.item() * len(y) / 41
    torch.testing.assert_close(result.weights, dict(model.state_dict()), atol=1e-5, rtol=0)
    assert [row["train/loss"] for row in result.metrics] == pytest.approx(losses, abs=1e-5)
    assert all(row["time/samples_per_second"] > 0 for row in result.metrics)


def test_two_ranks_match_one_with_shuffling_and_frozen_tied_or_unused_weights(run, npz):
    common = npz(**clients_of([20, 13, 9])), custom("FrozenAndTied"), CENTRAL, "rounds=3 local.momentum=0.9"
    torch.testing.assert_close(run(*common, nprocs=2).weights, run(*common).weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", ["local.momentum=0.9", f"{ADAMW} local.fused=true", f"{ADAMW} precision=fp16"])
def test_it_resumes_exactly_on_three_ranks_and_with_a_warning_on_two(run, case):
    common = custom("NormedWithDropout +model.inputs=64 +model.classes=10"), CENTRAL, "local.batch_size=100", case
    whole, part = run(*common, "rounds=3", nprocs=3), run(*common, "rounds=1", nprocs=3)
    assert run("resume=true rounds=3", nprocs=3, folder=part.path).outcome == whole.outcome
    assert "warning" not in part.log
    assert "DDP ran on 3 ranks and now runs on 2" in run("resume=true rounds=4", nprocs=2, folder=part.path).log


def test_batch_norm_statistics_are_the_mean_of_the_ranks(run, npz):
    data = npz(x=[[-1.0], [3], [1], [5]], y=[0, 1, 0, 1], client=[0] * 4)
    weights = run(data, custom("InputNorm"), CENTRAL, "rounds=1 local.shuffle=false", nprocs=2).weights
    assert (weights["norm.running_mean"].item(), weights["norm.num_batches_tracked"].item()) == (2, 1)


def test_an_overflow_on_one_rank_skips_the_step_on_all(run, npz):
    arrays = clients_of([24])
    arrays["x"][9] *= 1e6
    common = npz(**arrays), CENTRAL, "model=linear rounds=1 local.shuffle=false"
    result = run(*common, "precision=fp16", nprocs=2)
    assert result.metrics[0]["train/skipped_steps"] == 1
    rest = {key: array[[*range(8), *range(16, 24)]] for key, array in arrays.items()}
    torch.testing.assert_close(result.weights, run(*common, npz(**rest)).weights, atol=1e-3, rtol=0)


def test_divergence_is_an_error_on_every_rank(run):
    with pytest.raises(Diverged, match="round 1: the central model diverged"):
        run(CENTRAL, "local.batch_size=200 local.lr=1e30", nprocs=2)


def test_it_is_the_baseline_of_a_federated_command(run):
    result = run("+experiment=fedprox algorithm=centralized rounds=10")
    assert "clients_per_round and local.epochs and system.stragglers have no effect, since a round of" in result.log
    assert result.summary["test/accuracy"] > 0.93
    assert result.summary["personal/accuracy"] > 0.9


@pytest.mark.slow
def test_a_signal_in_mid_epoch_saves_the_epoch_before(run, tmp_path):
    with Command(LAUNCH, f"{CENTRAL} rounds=100000 nprocs=2 run_dir=run", tmp_path) as command:
        command.wait_for_round(1)
        command.workers()[-1].terminate()
        assert command.finish() == 143
    assert command.err == "fedstack: stopped by SIGTERM\n"
    rounds = f"rounds={len(Run(tmp_path / 'run').metrics) + 1}"
    assert (
        run("resume=true", rounds, nprocs=2, folder=tmp_path / "run").outcome == run(CENTRAL, rounds, nprocs=2).outcome
    )


def test_sparse_gradients_with_momentum_are_checkpointed(run, npz):
    common = npz(x=np.arange(24).reshape(12, 2) % 5, y=np.arange(12) % 3, client=[0] * 12), custom("sparse"), CENTRAL
    part, whole = (run(*common, f"local.momentum=0.5 rounds={rounds} schedule.rounds=2") for rounds in (1, 2))
    torch.testing.assert_close(run("resume=true rounds=2", folder=part.path).weights, whole.weights)
