"""Two torchrun nodes, both on loopback."""

import socket
import sys

import pytest
from commands import Command
from conftest import STATEFUL, Run, clients_of
from sweeping import SMALL, mishaps

from simulator.cli.main import main


def on_two_nodes(folder, first, second):
    """Returns each node's exit status, and all that they wrote to stderr. The second node has two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(number, overrides):
        program = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={number + 1}"]
        program += [f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "launch"]
        return Command(program, overrides, folder, {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"})

    with node(0, first) as one, node(1, second) as two:
        return [one.finish(), two.finish()], one.err + two.err


@pytest.mark.slow
def test_two_nodes_give_the_bits_of_one_process(run, npz, tmp_path):
    """Each has the data at a path of its own."""
    arrays, common = clients_of([5, 9, 4, 7] * 3), f"{STATEFUL} rounds=3 pack_size=2 checkpoint.every=1"
    statuses, errors = on_two_nodes(tmp_path, *(f"{npz(**arrays)} {common} run_dir=nodes" for _ in range(2)))
    assert statuses == [0, 0], errors
    assert Run(tmp_path / "nodes").summary["world_size"] == 3
    assert Run(tmp_path / "nodes").outcome == run(npz(**arrays), common).outcome


@pytest.mark.slow
def test_the_nodes_share_one_secret(npz, tmp_path):
    overrides = f"{npz(**clients_of([5, 9, 4, 7] * 3))} rounds=2 pack_size=2 clients_per_round=8 run_dir=nodes "
    overrides += "privacy=gaussian privacy.noise_multiplier=1"
    statuses, errors = on_two_nodes(tmp_path, overrides, overrides)
    assert statuses == [0, 0], errors
    assert main(["repeat", str(tmp_path / "nodes"), "nprocs=1", f"run_dir={tmp_path}/alone"]) == 0
    assert Run(tmp_path / "nodes").outcome == Run(tmp_path / "alone").outcome


@pytest.mark.slow
def test_a_sweep_deals_its_jobs_over_the_nodes(shared_run, tmp_path):
    overrides = f"-m {SMALL} {mishaps('none', 'raise')} seed=0,1 run_dir=all"
    statuses, errors = on_two_nodes(tmp_path, overrides, overrides)
    assert all(statuses)
    assert errors.count("ZeroDivisionError: the callback's own fault") == 2, errors
    for seed in (0, 1):
        found = Run(tmp_path / f"all/callbacks.m.how=none,seed={seed}")
        assert found.summary["world_size"] == 1
        assert found.outcome == shared_run(SMALL, f"seed={seed}").outcome
    assert {file.read_text() for file in tmp_path.glob("all/*/node")} == {"0", "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "more", "message"),
    [
        (0, "local.lr=0.1", "the same config, but local.lr is 0.05 on rank 0 and 0.1 on rank 1"),
        (1, "", "the same data and model, but hash of the"),
    ],
    ids=["config", "data"],
)
def test_nodes_that_differ_are_refused(npz, tmp_path, seed, more, message):
    first, second = (f"{npz(**clients_of([5, 9], seed=each))} run_dir=nodes" for each in (0, seed))
    statuses, errors = on_two_nodes(tmp_path, first, f"{second} {more}")
    assert all(statuses)
    assert errors.count(message) == 1
    assert not (tmp_path / "nodes").exists()
