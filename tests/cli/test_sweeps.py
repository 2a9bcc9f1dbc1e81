"""Jobs side by side."""

import contextlib
import os
import pty
import random
import signal
import threading
import time
from pathlib import Path

import pytest
from commands import LAUNCH, Command
from conftest import STATEFUL, Run, config_of, contents, custom
from sweeping import SMALL, jobs_in, mishaps

from simulator.cli.launchers import OnOneRank, Spawning
from simulator.cli.main import main
from simulator.cli.sweeps import checking, display, sweep
from simulator.errors import RunError
from simulator.job import job
from simulator.job.prepare import prepare
from simulator.job.sources import Sources
from simulator.runtime.devices import Devices
from simulator.runtime.spawn import LocalRanks

RANDOM = custom("NormedWithDropout +model.classes=2")


@pytest.fixture(autouse=True)
def two_cores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "cores", lambda: 2)


def fedstack(*overrides):
    return main(["-m", *" ".join(overrides).split()])


def test_each_job_has_the_bytes_of_the_run_alone_and_the_data_is_read_once(shared_run, capsys):
    (reads := Path("reads")).touch()
    assert fedstack(SMALL, RANDOM, "algorithm=scaffold,fedper seed=0,1 run_dir=by/${algorithm.name}") == 0
    assert reads.read_text().split() == [str(os.getpid())]
    out = capsys.readouterr().out
    assert "running 4 jobs, 2 side by side" in out
    assert "[4 of 4 jobs done, 0 running, 0 failed]\n4 of 4 jobs finished; results are in by\n" in out
    assert len(jobs_in(Path("by"))) == 4
    for name, seed in [("scaffold", 0), ("scaffold", 1), ("fedper", 0), ("fedper", 1)]:
        found = Run(Path(f"by/{name}/algorithm={name},seed={seed}"))
        alone = shared_run(SMALL, RANDOM, f"algorithm={name} seed={seed}")
        assert found.outcome == alone.outcome
        assert found.config == alone.config | {"nprocs": "auto", "run_dir": str(found.path)}
        assert "round 3/3" in found.log


def test_jobs_that_fail_or_die_stop_no_others_and_go_on_later(shared_run, capsys):
    command = SMALL, mishaps("raise", "SIGKILL", "none"), "sweep.parallel=2 run_dir=all resume=auto"
    raised, died, spared = runs = [Run(Path(f"all/callbacks.m.how={how}")) for how in ("raise", "SIGKILL", "none")]
    assert fedstack(*command) == 1
    out, err = capsys.readouterr()
    assert "[1 of 3 jobs done, 0 running, 2 failed]" in out
    assert "failed: callbacks.m.how=raise\nfailed: callbacks.m.how=SIGKILL\n1 of 3 jobs finished" in out
    assert "ZeroDivisionError: the callback's own fault" in err
    assert "job callbacks.m.how=SIGKILL: its process was killed by SIGKILL" in err
    assert [each.summary["status"] for each in runs] == ["failed", "failed", "finished"]
    assert "SIGKILL" in died.summary["error"]

    before = contents(spared.path)
    assert fedstack(*command) == 0
    assert "resuming after round 2" in raised.log
    assert contents(spared.path) == before
    assert [each.outcome for each in runs] == [shared_run(SMALL).outcome] * 3


def test_a_signal_to_one_job_stops_the_sweep_and_says_how_to_carry_on(shared_run, capsys):
    command = SMALL, mishaps("SIGTERM"), "seed=0,1,2"
    assert fedstack(*command) == 128 + signal.SIGTERM
    (folder,) = Path("runs").iterdir()
    assert f"to carry on, repeat the command with run_dir={folder} resume=auto" in capsys.readouterr().err
    assert {Run(folder / name).summary["status"] for name in jobs_in(folder)} == {"interrupted"}
    assert "seed=2" not in jobs_in(folder)
    assert fedstack(SMALL, mishaps("none"), f"seed=0,1,2 run_dir={folder} resume=auto") == 0
    assert Run(folder / "seed=0").outcome == shared_run(SMALL).outcome


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sweep.parallel=0", "must be auto or from 1 to 1,024"),
        ("sweep.parallel=1,2", "must be the same for all jobs"),
        ("clients_per_round=2,99", "job clients_per_round=99: "),
    ],
)
def test_a_bad_sweep_starts_no_job(overrides, message, capsys):
    assert fedstack(SMALL, overrides) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def needs(overrides):
    return checking.check(Spawning(LocalRanks()), {"a": config_of(f"{SMALL} {overrides}")}, Sources(), id)["a"]


def test_auto_follows_the_cores_the_memory_and_nprocs(monkeypatch):
    def count(overrides, jobs=9):
        return sweep._side_by_side("auto", [needs(overrides)] * jobs)

    monkeypatch.setattr(job, "cores", lambda: 4)
    assert [count(""), count("", jobs=3), count("threads=2"), count("nprocs=1")] == [4, 3, 2, 1]
    # One long job fills all four cores, and two of them side by side would leave two idle.
    assert [count("rounds=999 local.epochs=999 pack_size=1", jobs) for jobs in (2, 4)] == [1, 4]
    monkeypatch.setattr(job, "host_memory", lambda: 2.5 * job.PROCESS_BYTES)
    assert count("") == 2


def test_a_job_keeps_ranks_that_were_asked_for_or_that_change_its_bits(monkeypatch):
    monkeypatch.setattr(job.Job, "processes", lambda _: 2)
    cases = "", "nprocs=2", "algorithm=centralized"
    assert [needs(overrides).keeps_ranks for overrides in cases] == [False, True, True]


def test_places_go_round_the_devices(monkeypatch):
    monkeypatch.setattr(Devices, "find", lambda *_: Devices("cpu", (5, 2)))
    placed = [OnOneRank(place).prepare(config_of(SMALL), prepare) for place in range(3)]
    assert [(each.devices.ids, ranks) for each, ranks in placed] == [((5,), 1), ((2,), 1), ((5,), 1)]


def test_the_time_left_counts_parts_of_jobs_and_not_those_done_before(monkeypatch):
    monkeypatch.setattr(display.time, "monotonic", lambda: 100)
    shown = display.Display(jobs=10, done=4, is_shown=False)
    assert shown.tally() == "4 of 10 jobs done, 0 running, 0 failed"
    shown.end("a", None)
    shown.end("b", RunError())
    shown.advance("c", 0.5)
    monkeypatch.setattr(display.time, "monotonic", lambda: 150)  # 20 s a job, and 3.5 are left.
    assert shown.tally() == "5 of 10 jobs done, 1 running, 1 failed; about 0:01:10 left"


def test_a_terminal_gets_one_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w", encoding="utf-8") as terminal:
        text = bytearray()

        def watch():
            """A terminal that nobody reads fills up, and then blocks the sweep."""
            while b"results are in" not in text:
                text.extend(screen.read(2**16))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        with contextlib.redirect_stdout(terminal):
            assert fedstack(SMALL, "seed=0,1") == 0
        watcher.join(60)
    assert all(part in text.decode() for part in ("━", "2 of 2 jobs done", "finished: seed=1"))


def kill_and_restart(folder, run, victims, seed):
    """Each start is killed once the jobs have done a random number of rounds more."""
    rng, rounds, seeds, root = random.Random(seed), 12, range(3 * len(victims)), folder / "all"
    common = f"{SMALL} {RANDOM} {STATEFUL} server.momentum=0.5 rounds={rounds} checkpoint.every=3"
    overrides = f"{common} seed=range({len(seeds)}) sweep.parallel=2 run_dir={root} resume=auto"
    finished = {}

    def rounds_done():
        return sum(file.read_bytes().count(b"\n") for file in root.glob("*/metrics.jsonl"))

    for victim in victims:
        enough = rounds_done() + rng.randint(1, 2 * rounds)
        with Command(LAUNCH, f"-m {overrides}", folder) as command:
            command.wait_for(lambda enough=enough: rounds_done() >= enough or command.process.poll() is not None)
            time.sleep(rng.uniform(0, 0.02))
            if victim == "a job and then the command":
                rng.choice(command.workers()).kill()
                time.sleep(rng.uniform(0, 0.1))
            (os.killpg if victim == "all" else os.kill)(command.process.pid, signal.SIGKILL)
            assert command.finish() == -signal.SIGKILL, command.err
        for path in (file.parent for file in root.glob("*/report.html")):
            if Run(path).summary["status"] == "finished":
                finished.setdefault(path, contents(path))
    assert fedstack(overrides) == 0
    assert jobs_in(root) == sorted(f"seed={each}" for each in seeds)
    assert finished
    assert {path: contents(path) for path in finished} == finished
    for each in seeds:
        assert Run(root / f"seed={each}").outcome == run(common, f"seed={each}").outcome


@pytest.mark.slow
def test_a_sweep_that_is_killed_at_random_ends_with_the_same_results_and_each_job_once(run, tmp_path):
    kill_and_restart(tmp_path, run, ["all", "the command", "a job and then the command"], seed=0)
