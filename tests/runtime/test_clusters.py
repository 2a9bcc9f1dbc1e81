"""Restarts on several nodes, Slurm's warning, and what a kill leaves behind. All of it is on loopback."""

import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest
import torch.distributed as dist
from commands import LAUNCH, Command
from conftest import Run, clients_of
from packaging.requirements import Requirement

from simulator.runtime.sharing import scratch_path
from simulator.runtime.torchrun import attempt_name

ROOT = Path(__file__).parents[2]
STALLING = "algorithm=custom algorithm._target_=methods.Stalling pack_size=2 rounds=8"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PET_LOCAL_ADDR": "127.0.0.1"}


def free_port(ports=(0,)):
    for port in ports:
        try:
            with socket.create_server(("127.0.0.1", port)) as probe:
                return probe.getsockname()[1]
        except OSError:
            continue
    raise OSError("no port is free")


@pytest.fixture
def stalling(npz):
    return f"{npz(**clients_of([5, 9, 4, 7] * 2))} {STALLING}"


def test_each_attempt_has_a_new_name_whatever_the_dead_left_in_the_store():
    store, names = dist.HashStore(), set()
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(lambda rank: attempt_name(store, rank, 3), order))
        names.add(name)
    assert len(names) == 3


@pytest.mark.slow
def test_two_nodes_carry_on_after_either_loses_its_worker_in_a_long_round(run, stalling, tmp_path):
    """The other node's agent restarts its healthy worker too, and doesn't count that."""
    program = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=1"]
    program += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "-m", "launch"]
    overrides = f"{stalling} checkpoint.every=2 resume=auto run_dir=nodes"
    for number in (4, 7):
        (tmp_path / f"stall-{number}").touch()
    with Command(program, overrides, tmp_path, LOOPBACK) as one, Command(program, overrides, tmp_path, LOOPBACK) as two:
        for number, victim in ((4, one), (7, two)):
            one.wait_for(lambda number=number: all(f"stalled in {number}" in node.out for node in (one, two)))
            (tmp_path / f"stall-{number}").unlink()
            victim.workers()[0].kill()
        assert [one.finish(), two.finish()] == [0, 0], one.err + two.err
    assert [re.findall(r"restarts: (\d)", node.out) for node in (one, two)] == [["0", "1"], ["0", "0"]]
    assert Run(tmp_path / "nodes").log.count("resuming after round") == 2
    assert Run(tmp_path / "nodes").outcome == run(stalling).outcome


@pytest.mark.slow
def test_slurms_warning_reaches_the_workers_and_starts_no_countdown_in_torchrun(stalling, tmp_path):
    """torchrun's 30 s are cut to none here, so a signal that it handled would leave no checkpoint."""
    script = ROOT / "examples/slurm.sbatch"
    programs = {"srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"', "scontrol": "echo 127.0.0.1"}
    programs["torchrun"] = f'exec "{sys.executable}" -m torch.distributed.run "$@"'
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": str(free_port(range(24000, 25000)) - 20000), "SLURM_JOB_NODELIST": "here"}
    job |= {"SLURM_NNODES": "1", "SLURM_CPUS_PER_TASK": "1", "DEVICES_A_NODE": "1", **LOOPBACK}
    job |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    (tmp_path / "stall-3").touch()
    with Command(["bash", script], f"{stalling} run_dir=job", tmp_path, job) as command:
        command.wait_for(lambda: "stalled" in command.out or command.process.poll() is not None)
        command.process.send_signal(signal.Signals["SIG" + re.search(r"--signal=(\w+)@", script.read_text())[1]])
        assert command.finish() != 0
    assert Run(tmp_path / "job").summary["status"] == "interrupted", command.err
    assert len(list(tmp_path.glob("job/checkpoints/round-*2"))) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_killed_launcher_leaves_nothing_in_tmpdir(stalling, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (tmp_path / "stall-1").touch()
    with Command(LAUNCH, f"{stalling} nprocs=2 run_dir=killed", tmp_path, {"TMPDIR": str(temporary)}) as command:
        command.wait_for(lambda: "stalled" in command.out or command.process.poll() is not None)
        command.process.kill()
        assert command.finish() == -signal.SIGKILL
    assert [each.name for each in temporary.iterdir() if not each.name.startswith("torchinductor")] == []


@pytest.mark.parametrize("has_proc", [True, False][sys.platform != "linux" :])
def test_a_scratch_file_has_a_name_only_without_proc(tmp_path, monkeypatch, has_proc):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: has_proc)
    with scratch_path() as path:
        Path(path).write_bytes(b"shared")
        assert Path(path).read_bytes() == b"shared"
        assert any(tmp_path.iterdir()) != has_proc
    assert not any(tmp_path.iterdir())


def test_the_ascend_images_own_pins_suit_our_dependencies():
    pins = dict(re.findall(r"([\w-]+)==([\w.]+)", (ROOT / "docker/install-ascend.sh").read_text()))
    ours = re.findall(r"^([\w-]+)==", (ROOT / "docker/requirements.txt").read_text(), re.MULTILINE)
    needs = [Requirement(line) for name in ours for line in metadata.requires(name) or ()]
    needs = [need for need in needs if need.name in pins and (not need.marker or need.marker.evaluate({"extra": ""}))]
    assert needs
    assert [str(need) for need in needs if pins[need.name] not in need.specifier] == []


def test_no_advice_uses_an_option_that_torchrun_2_9_lacks():
    commands = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/platforms.md").read_text(), re.DOTALL)
    for text in [*commands, (ROOT / "examples/slurm.sbatch").read_text()]:
        assert not re.search("--signals.to.handle|--shutdown.timeout", text)
