"""Running a contender as a user would, and measuring it from outside."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
from workloads import BATCH, LR

HERE = Path(__file__).resolve().parent
WARM_UP_ROUNDS = 2


@dataclass
class Measurement:
    first_round: float = float("nan")
    """Seconds from the command until its first round has ended."""
    memory: list[tuple[int, float]] = field(default_factory=list)
    """Rounds done, and the MB of all its processes with shared pages counted once (PSS). Only if asked for."""
    ends: list[float] = field(default_factory=list)
    accuracy: float = float("nan")
    output: str = ""

    @property
    def seconds(self) -> float:
        """The median round, from one round's end to the next."""
        return float(np.median(np.diff(self.ends[WARM_UP_ROUNDS - 1 :])))

    @property
    def peak(self) -> float:
        return max(megabytes for _, megabytes in self.memory)


def watch(command: list[str], memory: bool = False) -> Measurement:
    """Reading memory takes CPU time, so the times of such a run are not used."""
    result = Measurement()
    with tempfile.NamedTemporaryFile() as log:
        started = time.perf_counter()
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=HERE, env=environment)
        while memory or np.isnan(result.first_round):
            running, output = process.poll() is None, Path(log.name).read_text()
            if np.isnan(result.first_round) and "round 1/" in output:
                result.first_round = time.perf_counter() - started
            if not running:
                break
            if memory:
                with contextlib.suppress(psutil.Error):
                    used = sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)])
                    result.memory.append((output.count("\nround "), used / 1e6))
            time.sleep(0.05 if memory else 0.02)
        failed = process.wait()
        result.output = Path(log.name).read_text()
    if failed:
        sys.exit(f"{' '.join(command)} failed:\n{result.output[-4000:]}")
    return result


def fedstack(overrides: list[str], memory: bool = False) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"local.batch_size={BATCH}", f"local.lr={LR}", "eval.every=0", f"run_dir={folder}", *overrides]
        result = watch([sys.executable, "-m", "launch", *settings], memory)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    # The last round also evaluates.
    result.ends, result.accuracy = [row["elapsed"] for row in rows[:-1]], rows[-1]["test/accuracy"]
    return result


def own_model(network: str, data: Path) -> list[str]:
    return ["model=custom", f"model._target_=networks.{network}", "data=npz", f"data.path={data}", "partition=natural"]


def rival(python: str, script: str, ranks: int, arguments: list[str], memory: bool = False) -> Measurement:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = watch([python, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", script, *arguments], memory)
    reported = json.loads(next(line for line in result.output.splitlines() if line.startswith("result "))[7:])
    result.ends, result.accuracy = reported["ends"], reported["accuracy"]
    return result
