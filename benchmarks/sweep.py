"""Seconds for a sweep of 24 small jobs, from the command to its end: side by side, and in turn in two ways.

python benchmarks/sweep.py [--rounds 30] [--repeats 3]

The ways take turns, and a ratio compares sweeps of the same repeat. All three must write the same bytes.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import Failed, row, run_alone

SWEEP = "-m +experiment=fedprox algorithm.mu=0,0.01,0.1,1 local.lr=0.03,0.1 seed=0,1,2 device=cpu"
WAYS = {"side by side": [], "in turn, on one rank": ["nprocs=1"], "in turn, on all cores": ["sweep.parallel=1"]}
WIDTHS = (24, 10, 10, 0)


def results(folder: Path) -> dict[str, object]:
    """Of all jobs: the models, the clients' scores, and the metrics but for their times."""
    found: dict[str, object] = {}
    for job in sorted(folder.iterdir()):
        lines = map(json.loads, (job / "metrics.jsonl").read_text().splitlines())
        metrics = [
            {key: each for key, each in line.items() if not key.startswith(("elapsed", "time/"))} for line in lines
        ]
        found[job.name] = metrics, (job / "model.safetensors").read_bytes(), (job / "clients.csv").read_bytes()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    command = [sys.executable, "-m", "launch", *SWEEP.split(), f"rounds={options.rounds}"]
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    ranks, first = {}, None
    for _ in range(options.repeats):
        for way, overrides in WAYS.items():
            with tempfile.TemporaryDirectory() as folder:
                sweep, started = Path(folder, "sweep"), time.perf_counter()
                run_alone([*command, *overrides], sweep)
                seconds[way].append(time.perf_counter() - started)
                ranks[way] = max(json.loads(file.read_text())["world_size"] for file in sweep.glob("*/summary.json"))
                found = results(sweep)
            if found != (first := first or found):
                raise Failed(f"the jobs' results differ {way}")
    print(f"{len(found)} jobs of {options.rounds} rounds, with the same bytes in every way")
    row(WIDTHS, "way", "ranks", "seconds", "side by side takes: median (range)")
    for way, own in seconds.items():
        shares = [ours / theirs for ours, theirs in zip(seconds["side by side"], own, strict=True)]
        share = f"{statistics.median(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})"
        row(WIDTHS, way, str(ranks[way]), f"{statistics.median(own):.1f}", share)


if __name__ == "__main__":
    main()
