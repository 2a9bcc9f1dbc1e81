"""Signals, dead and hung ranks, and a failing disk: the message, the exit status, and that no process is left."""

import errno
import os
import resource
import signal
import subprocess
from pathlib import Path

import kills
import pytest
from commands import LAUNCH, Command, torchrun
from conftest import STATEFUL, Run, custom

from simulator.errors import Interrupted, RunError
from simulator.runs import checkpoints
from simulator.runtime import signals

BASE = "partition.clients=20 clients_per_round=8 pack_size=2 schedule.rounds=9"
ENDLESS = f"{BASE} rounds=1000000 run_dir=run"


def faulty(fault, rank=1):
    return f"{ENDLESS} {custom('Faulty')} +model.fault={fault} +model.rank={rank} +model.after=40"


def assert_resumes_exactly(run, folder):
    stopped = Run(folder / "run")
    done = len(stopped.metrics)
    assert (stopped.summary["status"], stopped.summary["round"]) == ("interrupted", done)
    assert checkpoints.committed(stopped.path / "checkpoints")[0].name == f"round-{done:06d}"
    resumed = run(f"resume=true rounds={done + 2}", folder=stopped.path)
    assert resumed.outcome == run(BASE, STATEFUL, f"rounds={done + 2}").outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "nprocs", "target"),
    [
        (signal.SIGTERM, 2, "launcher"),
        (signal.SIGINT, 2, "group"),
        (signal.SIGUSR1, 2, "worker"),
        (signal.SIGINT, 1, "group"),
    ],
)
def test_a_signal_saves_the_last_complete_round(run, tmp_path, number, nprocs, target):
    with Command(LAUNCH, f"{ENDLESS} {STATEFUL} nprocs={nprocs}", tmp_path) as command:
        command.wait_for_round(3)
        pid = command.workers()[-1].pid if target == "worker" else command.process.pid
        (os.killpg if target == "group" else os.kill)(pid, number)
        assert command.finish() == 128 + number
    assert command.err == f"fedstack: stopped by {number.name}\n"
    assert "continue with: fedstack run_dir=run resume=true" in command.out
    assert_resumes_exactly(run, tmp_path)


@pytest.mark.slow
def test_a_signal_to_torchrun_saves_the_last_complete_round(run, tmp_path):
    with Command(torchrun(2), f"{ENDLESS} {STATEFUL}", tmp_path) as command:
        command.wait_for_round(3)
        command.process.terminate()
        assert command.finish() != 0
    assert command.err.count("stopped by SIGTERM") == 1
    assert_resumes_exactly(run, tmp_path)


@pytest.mark.parametrize(("kernels", "checks"), [("false", 19), ("auto", 10)])
def test_a_round_that_is_cut_short_anywhere_leaves_no_trace(run, tmp_path, monkeypatch, kernels, checks):
    command = f"{BASE} {STATEFUL} clients_per_round=4 local.batch_size=50 rounds=2 resume=auto kernels={kernels}"
    expected, check, calls = run(command).outcome, signals.check, []

    def stop_at_the_nth_check():
        calls.append(None)
        if len(calls) == nth:
            raise Interrupted(signal.SIGTERM)
        check()

    monkeypatch.setattr(signals, "check", stop_at_the_nth_check)
    for nth in range(3, checks):
        calls.clear()
        with pytest.raises(Interrupted):
            run(command, folder=tmp_path / str(nth))
        assert run(command, folder=tmp_path / str(nth)).outcome == expected


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with Command(LAUNCH, f"{faulty('hang')} nprocs=2", tmp_path) as command:
        command.wait_for(lambda: "hanging" in command.out)
        os.killpg(command.process.pid, signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            command.process.wait(1)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
    assert command.err == "fedstack: stopped by SIGINT\n"
    assert Run(tmp_path / "run").summary["status"] == "interrupted"


@pytest.mark.slow
@pytest.mark.parametrize("program", [LAUNCH, torchrun(2)], ids=["spawn", "torchrun"])
def test_no_worker_outlives_a_killed_launcher_and_its_lock_blocks_nothing(run, tmp_path, program):
    def as_a_background_job():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    with Command(
        program, f"{ENDLESS} nprocs=2 checkpoint.every=1", tmp_path, preexec_fn=as_a_background_job
    ) as command:
        command.wait_for_round(3)
        with pytest.raises(RunError, match="another run is using this folder"):
            run("resume=auto", folder=tmp_path / "run")
        command.process.kill()
        assert command.finish() == -signal.SIGKILL
    rounds = len(Run(tmp_path / "run").metrics) + 1
    assert run(f"resume=true rounds={rounds}", folder=tmp_path / "run").summary["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "overrides", "status", "message"),
    [
        (LAUNCH, f"{faulty('raise')} nprocs=2", 1, "ZeroDivisionError: the model's own fault"),
        (LAUNCH, f"{faulty('raise', 'all')} nprocs=2", 1, "ZeroDivisionError: the model's own fault"),
        (torchrun(2), faulty("raise"), 1, "ZeroDivisionError: the model's own fault"),
        (LAUNCH, f"{faulty('die', 0)} nprocs=2", 1, "rank 0 was killed by SIGKILL"),
        (torchrun(2), faulty("die", 0), 1, "rank 1 lost contact with another rank"),
        (
            LAUNCH,
            f"{faulty('hang')} nprocs=2 timeout=4",
            1,
            "rank 1 timed out: it has made no progress for timeout=4 s",
        ),
        (LAUNCH, f"{faulty('hang', 0)} nprocs=1 timeout=2", 1, "rank 0 timed out"),
        (LAUNCH, f"{faulty('exit', 0)} nprocs=1", 1, "SystemExit"),
        (LAUNCH, f"{ENDLESS} nprocs=2 local.lr=1e30", 3, "round 1: client"),
    ],
    ids=[
        "raises",
        "all raise",
        "raises in torchrun",
        "dies",
        "dies in torchrun",
        "hangs",
        "hangs alone",
        "exits",
        "diverges",
    ],
)
def test_a_failing_rank_ends_the_job_with_one_message(tmp_path, program, overrides, status, message):
    with Command(program, overrides, tmp_path) as command:
        assert command.finish() == status
    assert command.err.count(message) == command.err.count("fedstack: ") == 1
    summary = Run(tmp_path / "run").summary
    assert summary["status"] == ("diverged" if status == 3 else "failed")
    assert message in summary["error"]


@pytest.mark.slow
def test_a_rank_that_cannot_answer_meets_the_timeout(tmp_path):
    with Command(LAUNCH, f"{ENDLESS} nprocs=2 timeout=4", tmp_path) as command:
        command.wait_for_round(3)
        max(command.workers(), key=lambda worker: worker.pid).suspend()
        assert command.finish() == 1
    assert "no answer from rank 1; rank 0 timed out" in command.err


@pytest.mark.slow
def test_torchrun_restarts_by_itself(run, tmp_path):
    overrides = f"{BASE} {STATEFUL} rounds=60 checkpoint.every=2"
    with Command(torchrun(2, "--max-restarts=1"), f"{overrides} resume=auto run_dir=run", tmp_path) as command:
        command.wait_for_round(5)
        command.workers()[-1].kill()
        assert command.finish() == 0, command.err
    assert "resuming after round" in command.out
    assert Run(tmp_path / "run").outcome == run(overrides).outcome


@pytest.mark.slow
def test_a_run_survives_random_kills(tmp_path):
    assert sum(kills.survives(3, 0, tmp_path, ["in a write", "in a round"]).values()) == 3


@pytest.mark.slow
def test_a_disk_without_room_leaves_the_earlier_checkpoints_whole(run, tmp_path):
    """A limit on file sizes makes the kernel refuse a write part of the way through, as a full disk does."""
    overrides = f"{BASE} model.hidden=[512] checkpoint.every=1"
    result = run(overrides, "rounds=2", folder=tmp_path / "run")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    with Command(LAUNCH, "run_dir=run resume=true rounds=4", tmp_path, preexec_fn=limit) as command:
        assert command.finish() == 1
    assert command.err.startswith("fedstack: error: can't write run/checkpoints/")
    assert (command.err.count("\n"), result.summary["status"]) == (1, "failed")
    assert sorted(path.name for path in (result.path / "checkpoints").iterdir()) == ["round-000001", "round-000002"]
    assert run("resume=true", folder=result.path).outcome == run(overrides, "rounds=4").outcome
    assert "damaged" not in result.log


def test_a_full_disk_at_any_write_is_named_and_loses_nothing(run, tmp_path, monkeypatch):
    command = f"{BASE} {STATEFUL} model=linear rounds=2 checkpoint.every=1 resume=auto"
    fsync, calls, nth = os.fsync, [], 0

    def fail_at_the_nth_sync(descriptor):
        calls.append(None)
        if len(calls) == nth:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_at_the_nth_sync)
    expected = run(command).outcome
    for nth in range(1, len(calls) + 1):
        calls.clear()
        with pytest.raises(RunError, match=r"can't write .*: No space left on device"):
            run(command, folder=tmp_path / str(nth))
        assert run(command, folder=tmp_path / str(nth)).outcome == expected


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs a folder that not even root can write to")
def test_an_unwritable_folder_is_refused(tmp_path):
    with Command(LAUNCH, "nprocs=2 run_dir=/proc/fedstack", tmp_path) as command:
        assert command.finish() == 2
    assert command.err.startswith("fedstack: error: run_dir=/proc/fedstack: can't write there")


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    with Command(LAUNCH, f"{BASE} rounds=3 nprocs=1 run_dir=run", tmp_path, stdout=subprocess.PIPE) as command:
        command.process.stdout.close()
        assert command.finish() == 0, command.err
    assert Run(tmp_path / "run").summary["status"] == "finished"
