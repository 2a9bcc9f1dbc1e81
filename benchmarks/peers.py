"""fedstack beside pfl, from the same data and the same first weights.

Where there is a GPU, gpu.py runs instead, with the same arguments.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import arithmetic
import gpu
import measuring
import numpy as np
import torch
from workloads import WORKLOADS, Assignment

from simulator.runtime.devices import cores

WIDTHS = (14, 11, 11, 24, 12, 10, 10, 8)


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload = WORKLOADS[name]
    data = folder / f"{workload.data.__name__}.npz"
    if not data.exists():
        np.savez(data, **workload.data())
    weights = measuring.save_first_weights(workload.network, folder)
    assignment = Assignment(workload.network, str(data), weights, workload.cohort, workload.rounds, **workload.settings)
    ranks = min(cores(), workload.cohort)
    commands = {
        "fedstack": measuring.ours(assignment, f"nprocs={ranks}", *options.set),
        "pfl": measuring.under_torchrun(options.pfl_python, "rival_pfl.py", ranks, assignment),
    }
    if options.hand_loop and workload.settings.keys() <= {"batch"}:
        commands["hand loop"] = measuring.under_torchrun(sys.executable, "rival_loop.py", ranks, assignment)
    results = measuring.race(commands, workload.turn, workload.turns)
    for who, result in results.items():
        seconds = statistics.median(result.seconds)
        figures = f"{result.first_round - seconds:.1f}", f"{result.peak:.0f}", f"{result.accuracy:.3f}"
        figures += (f"{arithmetic.flops_a_round(assignment) / seconds / ranks / arithmetic.peak_of_a_core():.0%}",)
        measuring.row(WIDTHS, name, who, f"{seconds:.4f}", measuring.ratio(results["pfl"], result), *figures)


def main() -> None:
    usual = [name for name in WORKLOADS if name != "cifar"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl-python", required=True, help="the Python of an environment that has pfl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for fedstack")
    parser.add_argument("--hand-loop", action="store_true", help="also time plain FedAvg written by hand")
    options = parser.parse_args()
    options.pfl_python = str(Path(options.pfl_python).absolute())
    print(f"torch {torch.__version__} on {cores()} CPU cores")
    measuring.row(
        WIDTHS, "workload", "who", "s a round", "times pfl (quartiles)", "start-up s", "peak MB", "accuracy", "of peak"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    sys.exit(gpu.main() if torch.cuda.is_available() else main())
