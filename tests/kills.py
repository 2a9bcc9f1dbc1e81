"""Kill a run at random moments, resume it on changing numbers of processes, and compare it with one left alone.

python tests/kills.py --kills 100

The kills are shared among the methods that keep state, with a run for each.
"""

import argparse
import collections
import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil
from commands import LAUNCH, Command, torchrun
from conftest import STATEFUL, Run, custom

COMMON = (
    f"{custom('NormedWithDropout')} +model.inputs=64 +model.classes=10 partition=dirichlet partition.clients=40 "
    "clients_per_round=12 pack_size=3 local.epochs=2 local.batch_size=16 local.lr=0.02 state_memory=0.02 "
    "schedule=cosine schedule.rounds=2000 checkpoint.every=2 eval.every=3 resume=auto"
)
# The methods and parts that keep state, on the clients or on the server.
METHODS = {
    "custom": f"{STATEFUL} server.momentum=0.5 system.stragglers=0.3",
    "scaffold": "algorithm=scaffold server=adam server.lr=0.01 system.stragglers=0.3",
    "fedbuff": "algorithm=fedbuff algorithm.buffer=5 system.speed_spread=1 compression=topk",
    "moon": "algorithm=moon server=yogi server.lr=0.01",
    "ditto": "algorithm=ditto",
    "feddyn": "algorithm=feddyn",
    "fedpac": "algorithm=fedpac",
    "fedrep": "algorithm=fedrep algorithm.head_epochs=1",
    "fedbn": "algorithm=fedbn compression=topk",
    "fedper": "algorithm=fedper precision=fp16",
}
MOMENTS = ["in a write", "in a round", "starting", "in a round", "in a write"]


def kill_once(rng, folder, overrides, moment):
    """Returns what was killed, and what that left behind."""
    nprocs, under_torchrun = rng.choice([1, 2, 3]), rng.random() < 0.2
    program = torchrun(nprocs) if under_torchrun else LAUNCH
    run = folder / "killed"

    def half_written():
        return any(True for pattern in (".round-*", "shared/.*") for _ in (run / "checkpoints").glob(pattern))

    with Command(program, f"{overrides} nprocs={nprocs} run_dir={run}", folder) as command:
        if moment == "starting":
            time.sleep(rng.uniform(0.5, 3))
        else:
            command.wait_for(lambda: command.out.count("\nround ") >= 3 or command.process.poll() is not None)
        assert command.process.poll() is None, f"it ended by itself:\n{command.out[-500:]}\n{command.err}"
        launcher = psutil.Process(command.process.pid)
        victim = rng.choice([launcher, *command.workers()])
        if moment == "in a round":
            time.sleep(rng.uniform(0, 0.1))
        while moment == "in a write" and not half_written() and command.process.poll() is None:
            pass
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
        assert command.finish() != 0, "it had finished: give it more rounds"
    whom = "a worker" if victim is not launcher else "torchrun" if under_torchrun else "the launcher"
    return f"{whom} {moment}" + ", leaving a part" * half_written()


def survives(kills, seed, folder, moments=MOMENTS, method="custom"):
    """Returns the tally of kills, or raises AssertionError."""
    rng, overrides = random.Random(f"{seed} {method}"), f"{COMMON} {METHODS[method]}"
    endless = f"{overrides} rounds=2000"
    tally = collections.Counter(kill_once(rng, folder, endless, moments[n % len(moments)]) for n in range(kills))
    rounds = (folder / "killed/metrics.jsonl").read_text().count("\n") + 10
    for name, nprocs in (("killed", 2), ("alone", 1)):
        with Command(LAUNCH, f"{overrides} rounds={rounds} nprocs={nprocs} run_dir={name}", folder) as command:
            assert command.finish() == 0, command.err
    killed, alone = Run(folder / "killed"), Run(folder / "alone")
    assert killed.outcome == alone.outcome
    assert "resuming after round" in killed.log
    assert "damaged" not in killed.log
    assert list(killed.path.rglob("*.partial")) == []
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    total = collections.Counter()
    for place, method in enumerate(options.methods[: options.kills]):
        share = len(range(place, options.kills, len(options.methods)))
        with tempfile.TemporaryDirectory() as temporary:
            total += survives(share, options.seed, Path(temporary), method=method)
        print(f"{method}: the same bytes after {share} of the kills", flush=True)
    for kind, count in sorted(total.items()):
        print(f"{count:4} x {kind}")
    print(f"after {total.total()} kills, the models and the metrics are those of runs left alone")
