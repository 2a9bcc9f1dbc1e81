"""Seconds that `fedstack report --out` takes over 1,000 runs of 100 rounds, from the start of its process to the end.

python benchmarks/report.py [--seeds 5] [--rounds 100] [--keep DIR]

Each of 5 methods is trained once. Its folder is then copied for 5 splits, 8 learning rates and all the seeds, with
those settings in its config and noise on its scores.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

import simulator

METHODS = ["fedavg", "fedprox", "scaffold", "fednova", "feddyn"]
ALPHAS, RATES = [0.05, 0.1, 0.5, 1.0, 10.0], [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
TRAINING = "partition=dirichlet partition.clients=20 clients_per_round=4 data.val_fraction=0.1 nprocs=1"
REPORTS = {"every setting": "", "tuned and paired": "--select val/accuracy --last 5 --baseline fedavg"}


def write_runs(root: Path, seeds: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    for method in METHODS:
        with contextlib.redirect_stdout(io.StringIO()):
            real = simulator.run(f"{TRAINING} algorithm={method} rounds={rounds} run_dir={root / 'real' / method}")
        config = yaml.safe_load((real.run_dir / "config.yaml").read_text())
        for alpha, rate, seed in itertools.product(ALPHAS, RATES, range(seeds)):
            path = root / "runs" / f"{method},{alpha},{rate},{seed}"
            shutil.copytree(real.run_dir, path, copy_function=os.link)
            config["partition"]["alpha"], config["local"]["lr"], config["seed"] = alpha, rate, seed
            rows = [
                {key: value * rng.uniform(0.9, 1) if "accuracy" in key else value for key, value in row.items()}
                for row in real.metrics
            ]
            files = {"config.yaml": yaml.safe_dump(config, sort_keys=False)}
            files["summary.json"] = json.dumps(real.summary | rows[-1], indent=2)
            files["metrics.jsonl"] = "".join(f"{json.dumps(row)}\n" for row in rows)
            for name, text in files.items():
                (path / name).unlink()
                (path / name).write_text(text)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which a later call reads again")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = (asked.keep or Path(scratch)) / "runs"
        if not runs.exists():
            write_runs(runs.parent, asked.seeds, asked.rounds)
        for name, options in REPORTS.items():
            command = [sys.executable, "-m", "launch", "report", runs, "--out", Path(scratch, name), *options.split()]
            start, used = time.perf_counter(), cpu_seconds()
            subprocess.run(command, check=True, capture_output=True)
            wall, cpu = time.perf_counter() - start, cpu_seconds() - used
            print(f"{len(list(runs.iterdir())):,} runs, {name}: {wall:.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
